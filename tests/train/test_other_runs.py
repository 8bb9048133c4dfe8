"""A checkpoint belongs to one run. Another is refused, and told what it has changed."""

import functools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import tqdm

import burnish as bn
from burnish import nn, optim
from burnish.nn import functional as F
from burnish.train import EarlyStopping, _store

from .common import At, Crash, bits, classes, fit, mlp
from .test_bad_input import changed
from .test_fit import Rows

FILE = "checkpoint.safetensors"
X, Y = classes()


def train(folder, *, model=mlp, opt=None, **options):
    """Return a new model after `fit`, and its history."""
    net = model()
    return net, fit(
        net, optimizer=(opt or sgd())(net), checkpoint=folder, **{"epochs": 1} | options
    )


def scaled(factor):
    return lambda output, target: factor * F.cross_entropy(output, target)


def teacher_of(value):
    teacher = nn.Linear(3, 3, bias=False)
    teacher.load_state_dict({"weight": value * np.eye(3)})
    return teacher


def taught(value):
    teacher = teacher_of(value)
    return lambda output, target: F.cross_entropy(teacher(output), target)


def configured(**entries):
    config = SimpleNamespace(**entries)
    return lambda output, target: config.factor * F.cross_entropy(output, target)


class Scaled(nn.Linear):
    def __init__(self, factor, note=""):
        super().__init__(4, 3)
        self.factor, self.note = factor, note

    def forward(self, x):
        return self.factor * super().forward(x)


class Augmented(Rows):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + np.random.default_rng().normal(size=4), y


class Listed:
    """Files and their labels, with a cache."""

    def __init__(self, folder, y):
        self.files = [(f"{folder}/{row}.png", label) for row, label in enumerate(y)]
        self.cache = [None] * len(y)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, row):
        self.cache[row] = X[row]
        return self.cache[row], self.files[row][1]


class Passes:
    def __init__(self, x, y, shuffles=False):
        self.x, self.y, self.shuffles = x, y, shuffles

    def __iter__(self):
        rows = np.random.default_rng().permutation(50) if self.shuffles else np.arange(50)
        yield self.x[rows], self.y[rows]


def part(seed):
    return bn.data.split(Augmented(X, Y * 0), seed=seed)[0]


def by_pytorch(x, y):
    return torch.utils.data.DataLoader(Rows(x, y), 8, shuffle=True)


def of_tensors(y):
    whole = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y))
    return torch.utils.data.DataLoader(torch.utils.data.Subset(whole, range(40)), 8)


def collated(factor):
    def collate(samples):
        x, y = map(np.array, zip(*samples, strict=True))
        return factor * x, y

    return bn.data.Loader(Rows(X, Y), 8, collate_fn=collate)


def with_forward(forward):
    return lambda: type("Net", (nn.Linear,), {"forward": forward})(4, 3)


def named(name):
    model = mlp()
    model.name = name
    return model


class Files:
    """A stream that begins with its first file for so many passes, and then with its second."""

    def __init__(self, passes):
        self.passes = passes

    def __iter__(self):
        self.passes -= 1
        yield (X[:25], Y[:25]) if self.passes >= 0 else (X[25:], Y[25:])


def dropping(p):
    return lambda: nn.Sequential(nn.Dropout(p), nn.Linear(4, 3))


def sgd(**settings):
    return functools.partial(optim.SGD, **{"lr": 0.1} | settings)


def falling(steps):
    return sgd(lr=lambda step: 0.1 - 0.1 * step / steps)


def weighted(*weights):
    return nn.CrossEntropyLoss(np.array(weights, np.float32))


# An argument, its first value, its second, and what the error says.
OTHERS = [
    ("data", (X, Y), (X[:40], Y[:40]), "data is 50 rows .* there and 40 rows"),
    ("data", (X, Y), (changed(X, (33, 2), 0), Y), r"data\[0\] is \(50, 4\) with checksum"),
    ("data", (X, Y), (X, changed(Y, 49, (Y[49] + 1) % 3)), r"data\[1\]"),
    ("data", Rows(X, Y), Rows(-X, Y), r"a sample of data\[0\]"),
    ("data", Augmented(X, Y), Augmented(X, 2 - Y), r"a sample of data\[1\]"),
    ("data", part(0), part(1), "the choice of rows for data"),
    ("data", by_pytorch(X, Y), by_pytorch(X + 1, Y), r"a sample of data\[0\]"),
    (
        "data",
        of_tensors(Y),
        of_tensors(changed(Y, 13, (Y[13] + 1) % 3)),
        r"data\.dataset\.tensors\.1",
    ),
    ("data", Rows(X, Y), Rows(changed(X, (13, 2), 0), Y), r"the whole of data\.arrays"),
    ("data", Listed("/a", Y), Listed("/a", changed(Y, 13, (Y[13] + 1) % 3)), r"data\.files"),
    ("data", collated(1), collated(2), r"a collated batch of 8 of data\[0\]"),
    ("data", Passes(X, Y), Passes(X, 2 - Y), r"the first batch of data\[1\]"),
    ("validation", Passes(X, Y), Passes(-X, Y), r"the first batch of validation\[0\]"),
    ("validation", classes(seed=1), classes(seed=2), r"validation\[0\]"),
    ("loss", "cross_entropy", "nll", "the loss is cross_entropy there and nll_loss here"),
    ("loss", "cross_entropy", nn.CrossEntropyLoss(label_smoothing=0.1), "smoothing is 0 there"),
    ("loss", weighted(1, 1, 2), weighted(1, 2, 1), r"loss\.weight"),
    ("loss", lambda a, b: (a**2).mean(), lambda a, b: abs(a).mean(), "the code of loss"),
    ("loss", taught(1), taught(2), r"loss\.teacher\.weight"),
    ("loss", scaled(1), scaled(2), r"loss\.factor is 1 there and 2 here"),
    ("loss", configured(factor=1), configured(factor=3), r"loss\.config\.factor is 1 there"),
    ("model", dropping(0.1), dropping(0.2), r"model\.0\.p is 0\.1 there and 0\.2 here"),
    ("model", lambda: Scaled(1), lambda: Scaled(2), r"model\.factor is 1 there and 2 here"),
    (
        "model",
        with_forward(lambda self, x: x @ self.weight.T + self.bias),
        with_forward(lambda self, x: x @ self.weight.T - self.bias),
        r"the code of Net\.forward",
    ),
    ("opt", sgd(), sgd(lr=0.5), r"lr is 0\.1 there and 0\.5 here"),
    ("opt", sgd(), sgd(momentum=0.9), r"momentum is 0 there and 0\.9 here"),
    ("opt", sgd(), sgd(weight_decay=0.1), "weight_decay is 0 there"),
    ("opt", sgd(), sgd(groups=[{"params": ["0.bias"], "lr_scale": 2}]), "the group of '0.bias'"),
    ("opt", sgd(), optim.Adam, "the optimizer is SGD there and Adam here"),
    ("opt", sgd(lr=optim.cosine(0.1, 7)), sgd(lr=optim.cosine(0.1, 70)), "steps=7,.*steps=70"),
    ("opt", falling(20), falling(90), r"the schedule\.steps is 20 there"),
    ("clip_norm", None, 1.0, "clip_norm is None there and 1.0 here"),
    ("seed", 1, 2, "seed is 1 there and 2 here"),
    ("shuffle", True, False, "shuffle is True there"),
    ("batch_size", 8, 10, "batch_size is 8 there and 10 here"),
]


@pytest.mark.parametrize(("name", "first", "second", "message"), OTHERS)
def test_another_run_is_refused_unless_the_change_is_meant(name, first, second, message, tmp_path):
    model, history = train(tmp_path, **{name: first})
    saved = (tmp_path / FILE).read_bytes()
    assert bits(train(tmp_path, **{name: first})[0]) == bits(model)
    with pytest.raises(bn.FormatError, match=f"another run: .*{message}.*resume='changed'"):
        train(tmp_path, **{name: second})
    assert (tmp_path / FILE).read_bytes() == saved

    starts = []
    note = type(
        "Start", (bn.train.Callback,), {"on_start": lambda _, run: starts.append(bits(run.model))}
    )
    later = train(tmp_path, **{name: second}, epochs=2, resume="changed", callbacks=note())[1]
    assert starts == [bits(model)] and later["loss"][:-1] == history["loss"]
    assert train(tmp_path, **{name: second}, epochs=2)[1] == later


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("data", (X, Y), bn.data.Loader((X.astype(np.float32), bn.asarray(Y)), 8, shuffle=True)),
        ("data", Passes(X, Y, shuffles=True), Passes(X, Y, shuffles=True)),
        ("loss", "cross_entropy", nn.CrossEntropyLoss()),
        ("loss", configured(factor=1, epochs=1), configured(factor=1.0, epochs=2)),
        ("model", lambda: Scaled(1, "Monday"), lambda: Scaled(1, "Tuesday")),
        ("model", lambda: named("Monday"), lambda: named("Tuesday")),
        ("data", Files(0), Files(5)),
        ("data", Listed("/scratch/job1", Y), Listed("/scratch/job 2", Y)),
        ("data", *[Listed("/a", Y)] * 2),
    ],
)
def test_what_changes_no_number_is_the_same_run(name, first, second, tmp_path):
    assert bits(train(tmp_path, **{name: first})[0]) == bits(train(tmp_path, **{name: second})[0])


def test_a_progress_bar_that_the_loss_reads_is_no_setting(tmp_path):
    def loss(output, target):
        return output.mean() + 0 * bar.total

    for total in (1, 2):
        bar = tqdm.tqdm(total=total, disable=True)
        assert len(train(tmp_path, loss=loss, epochs=total)[1]["loss"]) == total


def test_the_same_script_is_the_same_run_in_another_process(tmp_path):
    script = """
import sys
from train.common import fit, stateful
def loss(output, target, kind="a"):
    return output.mean() * (kind in {"a", "b", "c", "d"})
print(fit(stateful()[0], loss=loss, checkpoint=sys.argv[1])["loss"])
"""
    command, tests = [sys.executable, "-c", script, tmp_path], Path(__file__).parents[1]
    first, second = (
        subprocess.check_output(command, cwd=tests, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


def test_a_split_with_no_seed_is_named_as_the_cause(tmp_path):
    with pytest.raises(bn.FormatError, match="A split needs a seed"):
        for _ in range(2):
            data, held_out = bn.data.split((X, Y))
            train(tmp_path, data=data, validation=held_out)


def test_a_changed_schedule_carries_on_from_the_saved_step(tmp_path):
    train(tmp_path, opt=sgd(lr=optim.cosine(0.1, 7)))
    longer = optim.cosine(0.1, 70)
    history = train(tmp_path, opt=sgd(lr=longer, momentum=0.9), epochs=2, resume="changed")[1]
    assert history["lr"] == pytest.approx([0, longer(14)])


def test_other_data_gets_a_whole_pass_and_no_best_weights_of_the_old(tmp_path):
    options = {"epochs": 3, "validation": (X, Y), "checkpoint_every": 1}
    with pytest.raises(Crash):
        train(tmp_path, callbacks=[EarlyStopping(), At(18)], **options)
    other, stop = (X[:24], 2 - Y[:24]), EarlyStopping()
    train(
        tmp_path, data=other, resume="changed", callbacks=[stop], **options | {"validation": other}
    )
    assert (stop.best_epoch, bn.load(tmp_path / FILE)["step"]) == (3, 17 + 3)


@pytest.mark.parametrize("kind", ["floats", "pixels", "tensor", "list"])
def test_one_value_in_much_data_is_noticed(kind, tmp_path):
    def run(value):
        x, y = np.zeros((601, 4000), np.uint8 if kind == "pixels" else np.float32), np.zeros(601)
        x[599, 3999] = value
        data = (bn.asarray(x) if kind == "tensor" else x), y
        data = list(zip(*data, strict=True)) if kind == "list" else data
        model = with_forward(lambda self, x: x[:, :4].astype(bn.float32) @ self.weight[0])
        train(tmp_path, model=model, data=data, loss="mse", batch_size=601)

    run(0), run(0)
    with pytest.raises(bn.FormatError, match=r"another run: .*data"):
        run(1)


def on_backbone(weights=None, *, seed=None, scale=1):
    def build():
        if seed is not None:
            bn.random.seed(seed)
        model = mlp()
        if weights is not None:
            model[0].load_state_dict(weights)
        model[0].weight.assign(scale * model[0].weight)
        model[0].freeze()
        return model

    return build


@pytest.mark.parametrize("how", ["loaded", "seeded"])
def test_another_frozen_backbone_is_refused(how, tmp_path):
    first, second = on_backbone(seed=0), on_backbone(seed=0, scale=2)
    if how == "loaded":
        first, second = (on_backbone(nn.Linear(4, 8).state_dict()) for _ in range(2))
    train(tmp_path, model=first)
    model, _ = train(tmp_path, model=first, epochs=2)
    with pytest.raises(bn.FormatError, match=r"untrained weights '0\.weight'"):
        train(tmp_path, model=second, epochs=3)
    assert bits(train(tmp_path, model=second, epochs=2, resume="changed")[0]) == bits(model)


def test_another_teacher_in_a_loss_module_is_refused(tmp_path):
    class Taught(nn.Sequential):
        def forward(self, output, target):
            return F.cross_entropy(self[0](output), target)

    for epochs in (1, 2):
        train(tmp_path, loss=Taught(teacher_of(1)), epochs=epochs)
    with pytest.raises(bn.FormatError, match=r"untrained weights 'loss\.0\.weight'"):
        train(tmp_path, loss=Taught(teacher_of(2)), epochs=3)


def test_a_moving_teacher_and_the_numbers_of_a_dataset_are_resumed(tmp_path):
    class Harder(Rows):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x * self.scale + self.epoch, y

        def set_epoch(self, epoch):
            self.epoch = epoch

    def run(folder, epochs):
        def advance(run, logs):
            teacher.weight.assign(0.9 * teacher.weight)
            data.set_epoch(run.epoch)
            data.scale /= 2

        def loss(output, target):
            return F.cross_entropy(teacher(output), target)

        bn.random.seed(0)
        teacher, data = teacher_of(1), Harder(X, Y)
        data.epoch, data.scale = 0, 1.0
        return bits(train(folder, data=data, loss=loss, callbacks=[advance], epochs=epochs)[0])

    run(tmp_path, 1), run(tmp_path, 2)
    assert run(tmp_path, 3) == run(None, 3)


def test_another_published_backbone_is_refused(tmp_path):
    def build(name):
        backbone = bn.quantize(bn.models.load(tmp_path / name), "q8_0").freeze()
        return nn.Sequential(backbone, nn.Flatten(), nn.Linear(32, 3))

    for name in "ab":
        sizes = {"vocab_size": 8, "n_embd": 32, "n_head": 2, "n_layer": 1}
        bn.models.save(tmp_path / name, bn.models.GPT2(sizes))
    options = {"data": (np.ones((8, 4), int), Y[:8]), "compile": False}
    for epochs in (1, 2):
        train(tmp_path, model=lambda: build("a"), epochs=epochs, **options)
    with pytest.raises(bn.FormatError, match="untrained weights"):
        train(tmp_path, model=lambda: build("b"), epochs=3, **options)


def test_frozen_weights_that_are_random_or_were_once_trained_are_resumed(tmp_path):
    first, second = (train(tmp_path / "random", model=on_backbone())[0] for _ in range(2))
    assert bits(first) == bits(second)

    build = on_backbone(nn.Linear(4, 8).state_dict())
    thaw = [At(2, lambda run: run.model[0].unfreeze()), At(4, lambda run: run.model[0].freeze())]
    opt = lambda model: optim.SGD(model.parameters(), lr=0.1)  # noqa: E731
    first, _ = train(tmp_path, model=build, callbacks=thaw, opt=opt)
    for epochs in (2, 3):
        later, _ = train(tmp_path, model=build, epochs=epochs, opt=opt)
    assert bits(later[0]) == bits(first[0]) != bits(build()[0])


def test_an_array_beyond_memory_is_told_by_a_bounded_sample(tmp_path):
    def endless(value):
        return np.broadcast_to(np.float32(value), (10**10, 4)), np.broadcast_to(0, 10**10)

    options = {"shuffle": False, "checkpoint_every": 1, "loss": lambda a, b: a.mean()}
    with pytest.raises(Crash):
        train(tmp_path, data=endless(1), callbacks=At(2), **options)
    with pytest.raises(bn.FormatError, match=r"data\[0\] is \(10000000000, 4\)"):
        train(tmp_path, data=endless(2), **options)


def test_no_long_text_that_a_loss_holds_reaches_the_file(tmp_path):
    secret = "a token that is not to be shared"
    train(tmp_path, loss=lambda a, b: a.mean() * len(secret))
    assert b"token" not in (tmp_path / FILE).read_bytes()


def test_a_second_run_at_once_is_refused_and_the_first_carries_on(tmp_path):
    def intrude(run):
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(train, tmp_path).exception())

    errors = []
    train(tmp_path, callbacks=At(1, intrude))
    assert isinstance(errors[0], bn.FileError) and "another run is using" in str(errors[0])
    assert os.listdir(tmp_path) == [FILE] and len(train(tmp_path, epochs=2)[1]["loss"]) == 2


HOLDING = """
import os, sys
from train.common import At, fit, mlp

def wait(run):
    if os.fork():
        print(flush=True)
    sys.stdin.read()
    os._exit(0)

fit(mlp(), checkpoint=sys.argv[1], callbacks=At(1, wait))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_another_process_holds_the_folder_until_it_is_killed_even_if_its_worker_lives(tmp_path):
    command, pipes = (
        [sys.executable, "-c", HOLDING, tmp_path],
        dict.fromkeys(["stdin", "stdout"], -1),
    )
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(bn.FileError, match="another run is using"):
            train(tmp_path)
        other.send_signal(signal.SIGKILL)
        other.wait()
        assert not os.listdir(tmp_path)
        train(tmp_path)


def test_where_locks_do_not_reach_a_run_still_never_overwrites_anothers(tmp_path, monkeypatch):
    monkeypatch.setattr(_store, "folder_lock", lambda path: open(os.devnull))  # noqa: SIM115
    with pytest.raises(bn.FileError, match="another run is using"):
        train(tmp_path, callbacks=At(1, lambda run: train(tmp_path, epochs=3)))
    assert bn.load(tmp_path / FILE)["epoch"] == 3


def test_the_number_of_a_shard_is_not_resumed_without_its_rows(tmp_path):
    class Sharded(Rows):
        def __init__(self):
            super().__init__(X, Y)
            self.open = SimpleNamespace(shard=-1)

        def __getitem__(self, row):
            if self.open.shard != row // 25:
                self.open.shard = row // 25
                self.open.rows = X[row // 25 * 25 :]
            return self.open.rows[row % 25], Y[row]

    def run(folder, epochs):
        bn.random.seed(0)
        return bits(train(folder, data=Sharded(), epochs=epochs)[0])

    for epochs in range(1, 6):
        resumed = run(tmp_path, epochs)
    assert resumed == run(None, 5)
