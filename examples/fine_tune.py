"""Learn the digits 0 to 4, then reuse that network for 5 to 9 from twenty examples of each.

    python examples/fine_tune.py

First only a new head is trained, on the frozen body. Then the body's last layer joins in, at a
tenth of the rate. Needs the package `scikit-learn`, which ships these 8x8 digits by Ethem Alpaydin
and Cenk Kaynak.
"""

from sklearn.datasets import load_digits

import burnish as bn
from burnish import nn, optim

SCORING = {"loss": "cross_entropy", "metrics": ["accuracy"]}


def load_tasks():
    """Return the old task's data, and the new task's for training and for testing."""
    digits = load_digits()
    images, labels = digits.images[:, None] / 16, digits.target
    old, new = (
        (images[labels < 5], labels[labels < 5]),
        (images[labels > 4], labels[labels > 4] - 5),
    )
    return old, *bn.data.split(new, (100, len(new[1]) - 100), stratify=new[1], seed=0)


def pretrain(data):
    """Return a trained body. In your own work, it would come from `bn.load`."""
    body = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
    )
    model = nn.Sequential(body, nn.Linear(512, 5))
    bn.train.fit(model, data, optimizer=optim.Adam(model), epochs=5, verbose=False, **SCORING)
    return body


def fine_tune(body, train, test):
    # Freezing also stops batch norm's running statistics.
    model = nn.Sequential(body.freeze(), nn.Linear(512, 5))
    opt = optim.AdamW(model, lr=1e-2, groups=[{"params": body, "lr_scale": 0.1}])

    def stage(name):
        bn.train.fit(model, train, optimizer=opt, epochs=15, verbose=False, **SCORING)
        scores = bn.train.evaluate(model, test, **SCORING)
        print(f"{name}: {scores['accuracy']:.1%} of held-out digits")

    stage("A new head")
    body[3].unfreeze()
    stage("With the last layer too")


def main():
    bn.random.seed(0)
    old, train, test = load_tasks()
    fine_tune(pretrain(old), train, test)


if __name__ == "__main__":
    main()
