"""Train the network of mnist.py in several processes, with a checkpoint if one is named.

    mpirun -n 2 python examples/distributed_mnist.py [--epochs N] [--checkpoint FOLDER]

Needs the packages `mpi4py` and `mlxtend`, and an MPI such as the package `mpich`. Without `mpirun`
there is one process. mnist.py says where the data is from.
"""

import argparse

from mnist import load_digits, make_model

import burnish as bn
from burnish import optim

GLOBAL_BATCH = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--checkpoint", help="a folder to save in and resume from")
    args = parser.parse_args()

    bn.distributed.init()
    ranks = bn.distributed.world_size()
    # Every rank loads the same rows, and `fit` shares them out.
    train, held_out = load_digits(seed=0)
    bn.random.seed(0)
    model = make_model()

    # With the global batch fixed, any number of ranks that divides it learns the same.
    batch_size = max(GLOBAL_BATCH // ranks, 1)
    steps = args.epochs * -(-len(train[0]) // (batch_size * ranks))
    history = bn.train.fit(
        model,
        train,
        loss="cross_entropy",
        optimizer=optim.AdamW(model, lr=optim.cosine(4e-3, steps, warmup_steps=steps // 10)),
        epochs=args.epochs,
        batch_size=batch_size,
        validation=held_out,
        metrics=["accuracy"],
        checkpoint=args.checkpoint,
    )
    if bn.distributed.rank() == 0:
        print(f"Ranks: {ranks}. Held-out accuracy: {history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    main()
