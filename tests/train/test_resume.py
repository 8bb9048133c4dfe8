"""A run that is resumed ends with the bits of one that never stopped."""

import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn, optim
from burnish.train import Callback, EarlyStopping, ReduceOnPlateau, _loop

from .common import At, Crash, bits, classes, fit, mlp, stateful
from .test_fit import Rows

pytestmark = pytest.mark.usefixtures("interruptible")

FILE = "checkpoint.safetensors"
FORMATS = Path(__file__).parents[1] / "formats"


def run(folder, *callbacks, seed_of_model=0, data=classes, held_out=classes, **options):
    """Train with every kind of state, from new objects, and return all that the run leaves."""
    model, opt = stateful(seed_of_model)
    callbacks = [ReduceOnPlateau(patience=1, min_delta=0.1), EarlyStopping(patience=9), *callbacks]
    options = {"epochs": 4, "metrics": ["f1"], "checkpoint": folder} | options
    history = fit(
        model, data(), optimizer=opt, validation=held_out(), callbacks=callbacks, **options
    )
    return dict(history), bits(model, opt)


def test_more_epochs_carry_on_and_no_more_change_nothing(device, tmp_path):
    unbroken = run(None)
    assert len(run(tmp_path, epochs=2)[0]["loss"]) == 2
    assert run(tmp_path, seed_of_model=1) == unbroken
    assert run(tmp_path, At(29), seed_of_model=2) == unbroken
    assert os.listdir(tmp_path) == [FILE]


class Noisy(Rows):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + bn.random.normal(4, scale=0.1, device="cpu").numpy(), y


SETUPS = {
    "plain": {},
    "seeded": {"seed": 3},
    "accumulating": {"accumulate": 3},
    "float16": {"autocast": bn.float16, "accumulate": 2, "clip_norm": 1},
    "uncompiled": {"compile": False},
    "augmented": {
        "data": lambda: bn.data.Loader(Noisy(*classes()), 8, shuffle=True, num_workers=2),
        "held_out": lambda: bn.data.Loader(Noisy(*classes()), 8, shuffle=True, seed=0),
    },
}


@pytest.mark.parametrize("setup", SETUPS)
def test_crashes_within_epochs_and_groups(setup, tmp_path):
    options = SETUPS[setup]
    # Step 7 is the last of an epoch.
    for seed, step in enumerate((3, 8, 12, 27)):
        with pytest.raises(Crash):
            run(tmp_path, At(step), seed_of_model=seed, checkpoint_every=1, **options)
        assert bn.load(tmp_path / FILE)["step"] == step - 1
    assert run(tmp_path, seed_of_model=9, **options) == run(None, **options)


def test_the_same_objects_can_resume(tmp_path):
    (model, opt), loader = stateful(), bn.data.Loader(classes(), 8, shuffle=True)
    options = {"optimizer": opt, "checkpoint": tmp_path, "checkpoint_every": 5}
    with pytest.raises(Crash):
        fit(model, loader, callbacks=[At(13)], **options)
    history = fit(model, loader, **options)
    unbroken, their_opt = stateful()
    assert fit(unbroken, optimizer=their_opt) == history
    assert bits(model, opt) == bits(unbroken, their_opt)


def test_a_long_epoch_is_saved_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(_loop, "SAVE_SECONDS", 0)
    with pytest.raises(Crash):
        run(tmp_path, At(5))
    assert bn.load(tmp_path / FILE)["step"] == 4


def test_another_librarys_loader_resumes_from_the_last_whole_epoch(tmp_path):
    options = {"data": lambda: torch.utils.data.DataLoader(Rows(*classes()), 8)}
    with pytest.raises(Crash):
        run(tmp_path, At(12), checkpoint_every=1, **options)
    assert bn.load(tmp_path / FILE)["step"] == 7
    assert run(tmp_path, seed_of_model=1, **options) == run(None, **options)


def test_a_stopped_run_stays_stopped(tmp_path):
    def stop():
        return At(10, lambda run: run.stop())

    expected = run(None, stop())
    with pytest.raises(Crash):
        crash = type("Late", (Callback,), {"on_epoch_end": lambda _, run, logs: fail(run)})
        run(tmp_path, stop(), crash(), checkpoint_every=1)
    assert run(tmp_path, seed_of_model=1) == run(tmp_path, seed_of_model=2) == expected


def fail(run):
    if run.epoch == 2:
        raise Crash


def test_what_callbacks_and_losses_and_generators_hold_is_resumed(tmp_path):
    class Thaw(Callback):
        total = 0

        def on_epoch_start(self, run):
            self.total += run.epoch
            if run.epoch == 2:
                run.model.body.unfreeze()
                run.optimizer.lr = 0.01

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state_dict):
            self.total = state_dict["total"]

    class Jittery(nn.Module):
        def __init__(self):
            self.body, self.head = stateful()[0].freeze(), nn.Linear(3, 3)
            self.noise = bn.random.Generator(5)

        def forward(self, x):
            return self.head(self.body(x + self.noise.normal(x.shape)))

    class Tempered(nn.Module):
        def __init__(self):
            self.heat = nn.Parameter(bn.ones(()))

        def forward(self, output, target):
            return nn.functional.cross_entropy(output * self.heat, target)

    def train(folder, *more):
        model, loss, thaw = Jittery(), Tempered(), Thaw()
        options = {"optimizer": optim.Adam([model, loss]), "callbacks": [thaw, *more], "epochs": 3}
        options |= {"checkpoint": folder, "checkpoint_every": folder and 1}
        fit(model, loss=loss, validation=classes(), **options)
        assert loss.heat != 1
        return bits(model, loss), thaw.total

    for step in (10, 17):
        with pytest.raises(Crash):
            train(tmp_path, At(step))
    assert train(tmp_path) == train(None)


def test_a_losss_tensors_and_annealed_values_are_resumed(tmp_path):
    class Centered(nn.Module):
        def __init__(self):
            self.register_buffer("center", bn.random.normal(3))
            self.total, self.heat, self.noise = bn.zeros(()), 1.0, bn.random.Generator(1)

        def forward(self, output, target):
            self.center.assign(0.9 * self.center + 0.1 * bn.stop_gradient(output).mean(0))
            self.total.assign(self.total + self.noise.uniform(()))
            return nn.functional.cross_entropy((output - self.center) * self.heat, target)

    def train(folder, *more, seed=0):
        (model, opt), inner = stateful(seed), Centered()

        def anneal(run, logs):
            inner.heat, model[3].p = inner.heat / 2, model[3].p / 2

        options = {"optimizer": opt, "epochs": 3, "callbacks": [anneal, *more]}
        fit(model, loss=lambda a, b: 2 * inner(a, b), checkpoint=folder, **options)
        return bits(model, inner), inner.total.item(), inner.heat

    for seed, step in enumerate((9, 16)):
        with pytest.raises(Crash):
            train(tmp_path, At(step), seed=seed)
    assert train(tmp_path, seed=2) == train(None)


def test_what_a_layer_rebinds_is_resumed_without_touching_what_it_began_as(tmp_path):
    class Leaky(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.rest = self.level = bn.ones(())
            self.calls, self.longest, self.table = 0, 0, None

        def forward(self, x):
            if len(x) > self.longest:
                self.longest, self.table = len(x), bn.arange(float(len(x)))[:, None] / 10
            self.calls += 1
            self.level = (self.level + self.rest * bn.stop_gradient(x).mean()) / 2
            return super().forward(x * self.level + self.table[: len(x)]) / (1 + self.calls % 3)

    def train(folder, *callbacks):
        bn.random.seed(0)
        fit(model := Leaky(), epochs=3, checkpoint=folder, callbacks=callbacks)
        return bits(model), model.calls, model.rest.item()

    for step in (9, 16):
        with pytest.raises(Crash):
            train(tmp_path, At(step))
    assert train(tmp_path) == train(None)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_forked_workers_draw_anew_in_each_epoch_and_alike_after_a_resume(tmp_path):
    class Drawing(Rows):
        def __getitem__(self, row):
            return bn.random.normal(1).numpy(), 0.0

    def losses(folder, *callbacks):
        model, options = nn.Linear(1, 1, bias=False), {"multiprocessing_context": "fork"}
        model.weight.assign(1)
        loader = torch.utils.data.DataLoader(Drawing(range(2)), num_workers=1, **options)
        options = {"optimizer": optim.SGD(model, lr=0), "loss": "l1", "epochs": 2, "seed": 0}
        return fit(model, loader, checkpoint=folder, callbacks=callbacks, **options)["loss"]

    with pytest.raises(Crash):
        losses(tmp_path, At(3))
    assert (found := losses(tmp_path)) == losses(None) and found[0] != found[1]


def test_the_generators_of_python_numpy_and_pytorch_are_resumed(tmp_path):
    class Jittered(Rows):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + random.random() * np.random.normal(size=4), y

    def seeded(folder, *more):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(Jittered(*classes()), 8, shuffle=True)
        return run(folder, *more, data=lambda: loader)

    with pytest.raises(Crash):
        seeded(tmp_path, At(16))
    assert seeded(tmp_path) == seeded(None)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, "random"),
        (np.random.default_rng, "random"),
        (np.random.RandomState, "random"),
        (bn.random.Generator, None),
    ],
)
def test_generators_that_the_data_holds_are_resumed(make, draw, tmp_path):
    class Jittered(Rows):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + (getattr(self.rng, draw)() if draw else self.rng.uniform(()).item()), y

    def loader():
        dataset = Jittered(*classes())
        dataset.rng, order = make(1), torch.Generator().manual_seed(2)
        return torch.utils.data.DataLoader(dataset, 8, shuffle=True, generator=order)

    with pytest.raises(Crash):
        run(tmp_path, At(16), data=loader)
    assert run(tmp_path, data=loader) == run(None, data=loader)


def test_what_the_script_unfreezes_between_two_calls_is_trained(tmp_path):
    model = mlp()
    opt, before = optim.Adam(model), bits(model[0].freeze())
    fit(model, optimizer=opt, epochs=1, checkpoint=tmp_path)
    assert bits(model[0].unfreeze()) == before
    fit(model, optimizer=opt, epochs=2, checkpoint=tmp_path)
    assert bits(model[0]) != before


def ctrl_c(run=None):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("step", [1, 7, 11, 28])
def test_ctrl_c_saves_the_step_that_it_came_in(step, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, At(step, ctrl_c), At(step + 1), accumulate=3)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert bn.load(tmp_path / FILE)["step"] == step
    assert run(tmp_path, seed_of_model=1, accumulate=3) == run(None, accumulate=3)


@pytest.mark.parametrize(("where", "step"), [("data", 9), ("held_out", 14)])
def test_ctrl_c_does_not_wait_for_a_dataset_that_hangs(where, step, tmp_path):
    armed = []

    class Hanging(Noisy):
        def __getitem__(self, row):
            sample = super().__getitem__(row)
            if armed:
                armed.clear()
                ctrl_c()
                time.sleep(60)
                raise Crash
            return sample

    options = {where: lambda: Hanging(*classes())}
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, At(9, armed.append), **options)
    assert bn.load(tmp_path / FILE)["step"] == step
    assert run(tmp_path, seed_of_model=1, **options) == run(None, **options)


@pytest.mark.slow
def test_ctrl_c_within_a_long_compiled_loop_saves_the_step_before(tmp_path):
    turns = bn.zeros((), bn.int64)

    def slow(output, target):
        return bn.while_loop(lambda n: n < turns, lambda n: n + 1, bn.zeros((), bn.int64))

    def hang(run):
        turns.assign(2**60)
        threading.Timer(0.5, ctrl_c).start()

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, At(9, hang), metrics=[slow])
    assert bn.load(tmp_path / FILE)["step"] == 9
    turns.assign(0)
    assert run(tmp_path, seed_of_model=1, metrics=[slow]) == run(None, metrics=[slow])


def test_a_second_ctrl_c_stops_at_once_and_keeps_the_last_checkpoint(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, At(9, ctrl_c), At(9, ctrl_c), At(9))
    assert bn.load(tmp_path / FILE)["step"] == 7
    assert run(tmp_path, seed_of_model=1) == run(None)


TERMINATED = """
import os, signal, sys
from train.common import At, fit, stateful

def terminate(run):
    if not (worker := os.fork()):
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    print(os.waitpid(worker, 0)[1])
    for _ in range(2):
        signal.raise_signal(signal.SIGTERM)

model, opt = stateful()
try:
    fit(model, optimizer=opt, callbacks=[At(9, terminate), At(10)], checkpoint=sys.argv[1])
except KeyboardInterrupt:
    pass
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_sigterm_saves_the_step_and_ends_the_process_and_a_forked_worker_at_once(tmp_path):
    command = [sys.executable, "-c", TERMINATED, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "15\n"), done.stderr
    assert os.listdir(tmp_path) == [FILE] and bn.load(tmp_path / FILE)["step"] == 9
    results = []
    for folder in (tmp_path, None):
        model, opt = stateful()
        results.append((fit(model, optimizer=opt, checkpoint=folder), bits(model, opt)))
    assert results[0] == results[1] and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_the_users_own_handler_stays_in_charge(tmp_path):
    seen = []
    previous = signal.signal(signal.SIGINT, lambda *_: seen.append(1))
    try:
        assert run(tmp_path, At(9, ctrl_c)) == run(None) and seen == [1]
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_run_on_another_thread(tmp_path):
    results = []
    thread = threading.Thread(target=lambda: results.append(run(tmp_path)))
    thread.start()
    thread.join()
    assert results == [run(None)]


def test_another_models_checkpoint_lists_the_differences_and_changes_nothing(tmp_path):
    with pytest.raises(Crash):
        fit(mlp(), callbacks=[At(4)], checkpoint=tmp_path, checkpoint_every=1, accumulate=2)
    saved = (tmp_path / FILE).read_bytes()
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.ReLU(), nn.Linear(8, 5), nn.PReLU())
    opt = optim.Adam(model)
    before = bits(model, opt)
    with pytest.raises(bn.FormatError, match=r"^fit: .* is of another run: '0\.bias'") as caught:
        fit(model, optimizer=opt, batch_size=10, checkpoint=tmp_path)
    assert caught.value.details["differences"] == [
        "'0.bias' is float32(8,) there and absent here",
        "'2.weight' is float32(3, 8) there and float32(5, 8) here",
        "'2.bias' is float32(3,) there and float32(5,) here",
        "'3.weight' is absent there and float32(1,) here",
        "1 batches await an update there, and accumulate is too small",
        "layer '1' is Tanh there and ReLU here",
        "layer '3' is absent there and PReLU here",
        "the optimizer is SGD there and Adam here",
        "the data cannot resume within an epoch, since batch_size was 8 and is 10",
    ]
    assert bits(model, opt) == before and (tmp_path / FILE).read_bytes() == saved


def test_the_batch_size_and_metrics_may_change_between_epochs(tmp_path):
    fit(mlp(), epochs=1, metrics=["recall"], checkpoint=tmp_path)
    history = fit(mlp(), batch_size=10, metrics=["f1"], checkpoint=tmp_path)
    assert np.isnan([history["recall"], history["f1"]]).tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "cannot resume"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"), "checksum"),
        (lambda path: path.write_bytes(b""), "cannot resume"),
        (lambda path: bn.save(path, mlp()), "not a checkpoint of fit"),
        (lambda path: bn.save(path, bn.load(path) | {"step": None}), "no valid 'step'"),
        (lambda path: bn.save(path, {"version": 4}), "upgrade Burnish"),
    ],
)
def test_a_file_that_cannot_be_resumed_is_never_overwritten(spoil, message, tmp_path):
    fit(mlp(), epochs=1, checkpoint=tmp_path)
    spoil(tmp_path / FILE)
    spoiled = (tmp_path / FILE).read_bytes()
    with pytest.raises(bn.FormatError, match=f"^fit: .*{message}"):
        fit(mlp(), checkpoint=tmp_path)
    assert (tmp_path / FILE).read_bytes() == spoiled


def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = At(9, lambda run: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1])))
    try:
        with pytest.raises(bn.FileError, match=f"^fit: .*{FILE}"):
            run(tmp_path, fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == [FILE] and bn.load(tmp_path / FILE)["step"] == 7
    assert run(tmp_path, seed_of_model=1) == run(None)


def version_1_run(folder, *callbacks):
    """Nothing here is random, since streams may change between releases."""
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].load_state_dict({"weight": [[1.0, -0.5], [0.25, 2.0]], "bias": [0.0, 0.0]})
    model[0].bias._trainable = False
    x = np.sin(np.arange(40.0) ** 2).reshape(20, 2)
    data, stop = (x, x.argmin(1)), EarlyStopping()
    history = fit(
        model,
        data,
        optimizer=optim.Adam(model, lr=optim.cosine(0.1, 12)),
        epochs=3,
        batch_size=4,
        accumulate=2,
        shuffle=False,
        validation=data,
        metrics=["accuracy", "f1"],
        callbacks=[stop, *callbacks],
        checkpoint=folder,
        checkpoint_every=folder and 1,
    )
    return [*history.values(), *(value.tolist() for value in model.state_dict().values())]


@pytest.mark.parametrize("version", [1, 3])
def test_a_stored_file_resumes(version, tmp_path):
    """Each is of `version_1_run`, after step 8: within an epoch, and within a group."""
    shutil.copy(FORMATS / f"checkpoint-v{version}.safetensors", tmp_path / FILE)
    assert bn.load(tmp_path / FILE)["version"] == version
    resumed = version_1_run(tmp_path, At(8))
    assert bn.tree.leaves(resumed) == pytest.approx(bn.tree.leaves(version_1_run(None)), rel=1e-4)
