"""A training script that kills itself: `python killable.py FOLDER STEP WHEN DELAY`.

WHEN says what the delay, in seconds, is counted from. It is the first of these at or after STEP:
`step`, the end of a step; `write`, a save having begun to write; `rename`, a save having been
written. With no STEP it runs to the end.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import burnish as bn
from burnish import _core, nn, optim, train

STEPS = 120


class Killer(train.Callback):
    def __init__(self, step, when, delay):
        self.step, self.when, self.delay = int(step), when, float(delay)

    def on_step_end(self, run, loss):
        if run.step < self.step:
            return
        self.step = STEPS + 1
        if self.when == "step":
            threading.Timer(self.delay, kill).start()
        elif self.when == "write":
            _core.write_safetensors = self.half_written(_core.write_safetensors)
        else:
            os.replace = kill

    def half_written(self, write):
        def write_and_die(path, *arguments):
            write(path, *arguments)
            os.truncate(path, os.path.getsize(path) // 2)
            kill()

        return write_and_die

    def on_end(self, run):
        time.sleep(60)


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def main(folder, *moment):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(250, 8))
    y = (x[:, :3] + rng.normal(size=(250, 3))).argmax(1)
    bn.random.seed(0)
    layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 3)
    model = nn.Sequential(*layers)
    opt = optim.AdamW(model, lr=optim.cosine(0.02, STEPS // 2, warmup_steps=5))
    history = train.fit(
        model,
        (x[:190], y[:190]),
        loss="cross_entropy",
        optimizer=opt,
        epochs=STEPS // 12,
        batch_size=16,
        accumulate=2,
        validation=(x[190:], y[190:]),
        metrics=["accuracy"],
        callbacks=[
            train.ReduceOnPlateau(factor=0.7, patience=1, min_delta=0.01),
            train.EarlyStopping(patience=99),
            train.KeepBest(folder / "best.safetensors"),
            train.CSVLog(folder / "log.csv"),
            *([Killer(*moment)] if moment else []),
        ],
        checkpoint=folder,
        checkpoint_every=5,
    )
    result = {"model": model, "optimizer": opt, "history": dict(history)}
    bn.save(folder / "result.safetensors", result | {"random": bn.random.get_state()})


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
