"""Train for a long time, and watch the memory: `python bench/endurance.py --minutes 60`.

Each round makes new models, so that what is kept for a dead one shows too. It exits with 1 if the
second half of the run takes notably more memory than the first.
"""

import argparse
import gc
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import burnish as bn
from burnish import nn, optim
from models import Cnn, Gpt, Mlp

# Allocators' own slack moves the total by a few MiB.
ALLOWED_MIB = 10
REPORTS = 12


def resident_mib() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def loss_fn(model: nn.Module, x: bn.Tensor, y: bn.Tensor) -> bn.Tensor:
    return nn.functional.cross_entropy(model(x), y)


def train(model: nn.Module, x: np.ndarray, y: np.ndarray, steps: int, *, compiled: bool) -> int:
    opt = optim.AdamW(model, lr=optim.cosine(1e-3, steps=steps))

    def step(x: np.ndarray, y: np.ndarray) -> bn.Tensor:
        loss, grads = bn.value_and_grad(loss_fn)(model, x, y)
        opt.update(optim.clip_by_global_norm(grads, 1.0))
        return loss

    run = bn.jit(step) if compiled else step
    for _ in range(steps):
        run(x, y).item()
    return steps


def one_round(rng: np.random.Generator, lasting: nn.Module, folder: str) -> int:
    """Train in each way that a user might, and return the number of steps."""
    batch = int(rng.integers(2, 40))
    rows, labels = rng.standard_normal((512, 32), np.float32), rng.integers(10, size=512)
    images = rng.standard_normal((batch, 1, 12, 12), np.float32)
    tokens = rng.integers(50, size=(batch, 16))

    steps = train(
        Cnn(12, (1, 8), (3,), 32, 10).build(nn), images, labels[:batch], 300, compiled=True
    )
    steps += train(Gpt(2, 2, 16, 50, 16).build(nn), tokens, tokens.ravel(), 50, compiled=True)
    steps += train(Mlp((32, 64, 10)).build(nn), rows[:batch], labels[:batch], 100, compiled=False)
    with tempfile.TemporaryDirectory(dir=folder) as run:
        options = {"loss": "cross_entropy", "optimizer": optim.Adam(lasting), "verbose": False}
        data = rows, labels
        bn.train.fit(lasting, data, epochs=10, validation=data, checkpoint=run, **options)
    bn.export(lasting, rows[:2], f"{folder}/model.burnish")
    bn.load_program(f"{folder}/model.burnish")(rows[:batch])
    return steps + 10 * len(rows) // 32


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--threads", type=int, default=bn.get_num_threads())
    arguments = parser.parse_args()
    bn.set_num_threads(arguments.threads)
    rng, start, steps, sizes = np.random.default_rng(0), time.monotonic(), 0, []
    lasting = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 10))
    print(
        "| Minutes | Steps | Resident, MiB | Tensors, MiB | Python objects |\n" + "|---" * 5 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for report in range(1, REPORTS + 1):
            while (
                minutes := (time.monotonic() - start) / 60
            ) < arguments.minutes * report / REPORTS:
                steps += one_round(rng, lasting, folder)
            gc.collect()
            sizes.append(resident_mib())
            tensors, objects = bn.memory_stats()["in_use"] / 2**20, len(gc.get_objects())
            print(
                f"| {minutes:.0f} | {steps:,} | {sizes[-1]:.0f} | {tensors:.2f} | {objects:,} |",
                flush=True,
            )
    return int(max(sizes[REPORTS // 2 :]) > max(sizes[: REPORTS // 2]) + ALLOWED_MIB)


if __name__ == "__main__":
    sys.exit(main())
