"""A loop of your own: train on digits that have been nudged, each step, to mislead the model.

    python examples/custom_loop.py

The step takes two gradients, one by the images and one by the weights, which `fit` cannot do. Needs
the package `scikit-learn`, which ships these 8x8 digits by Ethem Alpaydin and Cenk Kaynak.
"""

from sklearn.datasets import load_digits

import burnish as bn
from burnish import nn, optim

EPOCHS = 30
# How far each pixel may be moved, on a scale from 0 to 1.
NUDGE = 0.1


def loss_fn(model, images, labels):
    return nn.functional.cross_entropy(model(images), labels)


def nudged(model, images, labels, size):
    """Move every pixel in the direction that raises the loss."""
    gradient = bn.grad(loss_fn, argnums=1)(model, images, labels)
    return bn.clip(images + size * bn.sign(gradient), 0, 1)


def train(data, size):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    loader = bn.data.Loader(data, batch_size=32, shuffle=True)
    opt = optim.AdamW(model, lr=optim.cosine(1e-2, EPOCHS * len(loader)))

    @bn.jit
    def step(images, labels):
        harder = nudged(model, images, labels, size)
        loss, grads = bn.value_and_grad(loss_fn)(model, harder, labels)
        opt.update(optim.clip_by_global_norm(grads, 1.0))
        return loss * len(labels)

    for epoch in range(1, EPOCHS + 1):
        # The sum stays on the device, so only printing waits for it.
        total = sum(step(images, labels) for images, labels in loader)
        if epoch % 10 == 0:
            print(f"Epoch {epoch}: loss {total.item() / len(data[1]):.3f}")
    return model


def accuracy(model, images, labels):
    scores = bn.train.evaluate(model, (images, labels), loss="cross_entropy", metrics=["accuracy"])
    return scores["accuracy"]


def main():
    bn.random.seed(0)
    pixels, labels = load_digits(return_X_y=True)
    data, (images, labels) = bn.data.split((pixels / 16, labels), stratify=labels)
    images = bn.asarray(images, bn.float32)
    for name, size in (("plain", 0.0), ("nudged", NUDGE)):
        model = train(data, size)
        clean = accuracy(model, images, labels)
        hard = accuracy(model, nudged(model, images, labels, NUDGE), labels)
        print(
            f"Trained on {name} digits: {clean:.1%} right on plain ones, {hard:.1%} on nudged ones"
        )


if __name__ == "__main__":
    main()
