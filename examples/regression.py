"""Predict the progress of diabetes from a table, stopping when more training no longer helps.

    python examples/regression.py

Needs the packages `scikit-learn` and `pandas`. The data is the 442 patients of Efron, Hastie,
Johnstone and Tibshirani, as scikit-learn ships them.
"""

from sklearn.datasets import load_diabetes

import burnish as bn
from burnish import nn, optim


class Regressor(nn.Module):
    """It keeps the training data's statistics, so it takes and gives numbers in their own units."""

    def __init__(self, features, target):
        for name, data in (("x", features), ("y", target)):
            stats = bn.data.stats(data)
            self.register_buffer(f"{name}_mean", stats["mean"].astype(bn.float32))
            self.register_buffer(f"{name}_std", stats["std"].astype(bn.float32))
        width = features.shape[1]
        self.layers = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, x):
        return self.layers((x - self.x_mean) / self.x_std) * self.y_std + self.y_mean


def load_parts():
    """Return (features, target) for training, validation and testing."""
    table = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    return bn.data.split(table, (0.6, 0.2, 0.2), seed=0)


def main():
    bn.random.seed(0)
    train, validation, test = load_parts()
    model = Regressor(*train)
    stop = bn.train.EarlyStopping(patience=10)
    bn.train.fit(
        model,
        train,
        loss="mse",
        optimizer=optim.AdamW(model, lr=2e-3),
        epochs=200,
        validation=validation,
        metrics=["rmse"],
        callbacks=[stop],
    )
    scores = bn.train.evaluate(model, test, loss="mse", metrics=["rmse", "mae"])
    print(f"Kept the weights of epoch {stop.best_epoch}")
    print(f"On held-out patients: RMSE {scores['rmse']:.1f}, MAE {scores['mae']:.1f}")
    return model


if __name__ == "__main__":
    main()
