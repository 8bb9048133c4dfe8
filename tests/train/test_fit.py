"""`fit` makes the updates that a loop in PyTorch makes, from every form of data."""

import functools
import gc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim
from burnish.train import _loop, _step

from .common import At, Crash, bits, classes, fit, mlp, stateful

F = torch.nn.functional


def twins(build=mlp):
    bn.random.seed(0)
    ours, theirs = build(nn), build(torch.nn)
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in ours.state_dict().items()})
    return ours, theirs


def torch_fit(model, data, size, loss=F.cross_entropy, clip=lambda parameters: None):
    """Two epochs of SGD in order. Returns each batch's loss and size, by epoch."""
    x, y = (torch.tensor(a, dtype=torch.float32 if a.dtype == float else None) for a in data)
    opt, epochs = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):
        epochs.append([])
        for inputs, target in zip(x.split(size), y.split(size), strict=True):
            opt.zero_grad()
            value = loss(model(inputs), target)
            value.backward()
            clip(model.parameters())
            opt.step()
            epochs[-1].append((value.item(), len(target)))
    return epochs


def assert_same_weights(ours, theirs):
    for name, value in theirs.state_dict().items():
        assert_allclose(ours.state_dict()[name].numpy(), value, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("compile", [True, False])
def test_weights_and_losses_follow_pytorch_with_a_short_last_batch(device, compile):
    ours, theirs = twins()
    history = fit(ours, shuffle=False, compile=compile)
    epochs = torch_fit(theirs, classes(), 8)
    assert_same_weights(ours, theirs)
    assert_allclose(history["loss"], [sum(a * n for a, n in e) / 50 for e in epochs], rtol=1e-5)


def test_batch_norm_follows_pytorch_and_validation_leaves_it_alone():
    ours, theirs = twins(lambda n: n.Sequential(n.Linear(4, 3, bias=False), n.BatchNorm1d(3)))
    x, y = classes(21, seed=1)
    history = fit(ours, batch_size=10, shuffle=False, validation=(x, y))
    torch_fit(theirs, classes(), 10)
    assert_same_weights(ours, theirs)
    expected = F.cross_entropy(theirs.eval()(torch.tensor(x).float()), torch.tensor(y))
    assert history["val_loss"][-1] == pytest.approx(expected.item(), rel=1e-4)


def test_accumulation_equals_large_batches_with_a_short_last_group(device):
    ours, theirs = twins()
    # The groups have 32 rows, and then 8 + 8 + 2.
    fit(ours, shuffle=False, accumulate=4, clip_norm=0.2)
    clip = functools.partial(torch.nn.utils.clip_grad_norm_, max_norm=0.2)
    torch_fit(theirs, classes(), 32, clip=clip)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("form", ["module", "partial"])
def test_accumulation_weights_batches_by_their_counted_labels(form):
    x, y = classes()
    y[8:16] = y[20:23] = -1
    options = {"ignore_index": -1, "label_smoothing": 0.1}
    weight = np.array([0.2, 1.0, 5.0], np.float32)
    make = functools.partial(functools.partial, nn.functional.cross_entropy)
    loss = (nn.CrossEntropyLoss if form == "module" else make)(weight=weight, **options)
    ours, theirs = twins()
    fit(ours, (x, y), loss=loss, shuffle=False, accumulate=4)
    torch_fit(theirs, (x, y), 32, torch.nn.CrossEntropyLoss(torch.tensor(weight), **options))
    assert_same_weights(ours, theirs)


def test_a_batch_with_only_ignored_labels_is_passed_over():
    x, y = classes(24)
    y[8:16] = -100
    runs = []
    for data in ((x, y), (x[y >= 0], y[y >= 0])):
        model = twins()[0]
        opt = optim.Adam(model)
        runs.append((fit(model, data, optimizer=opt, shuffle=False), bits(model, opt)))
    assert runs[0] == runs[1]


def test_clipping_by_value_follows_pytorch():
    ours, theirs = twins()
    fit(ours, shuffle=False, clip_value=0.02)
    clip = functools.partial(torch.nn.utils.clip_grad_value_, clip_value=0.02)
    torch_fit(theirs, classes(), 8, clip=clip)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("loss", ["mse", "mse_loss", nn.MSELoss(), lambda a, b: (a - b) ** 2])
def test_a_trailing_axis_of_one_is_reconciled_and_never_broadcast(loss):
    x, y = classes()
    ours, theirs = twins(functools.partial(mlp, outputs=1))
    fit(ours, (x, y), loss=loss, shuffle=False)
    torch_fit(theirs, (x, y[:, None] * 1.0), 8, F.mse_loss)
    assert_same_weights(ours, theirs)


def test_a_language_model_has_its_classes_last(device):
    tokens = np.random.default_rng(0).integers(7, size=(20, 6))
    x, y = tokens[:, :-1], tokens[:, 1:].copy()
    y[::3, 2:] = -100
    ours, theirs = twins(lambda n: n.Sequential(n.Embedding(7, 4), n.Linear(4, 7)))
    fit(ours, (x, y), batch_size=5, accumulate=2, shuffle=False)
    torch_fit(theirs, (x, y), 10, lambda logits, y: F.cross_entropy(logits.swapaxes(1, 2), y))
    assert_same_weights(ours, theirs)


class Rows:
    def __init__(self, *arrays):
        self.arrays = arrays

    def __len__(self):
        return len(self.arrays[0])

    def __getitem__(self, row):
        return tuple(array[row] for array in self.arrays)


FORMS = {
    "tensors": lambda x, y: (bn.asarray(x), bn.asarray(y)),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "narrow labels": lambda x, y: (x.astype(np.float32), y.astype(np.uint8)),
    "pandas": lambda x, y: (pd.DataFrame(x, index=range(50, 0, -1)), pd.Series(y)),
    "a frame of labels": lambda x, y: (pd.DataFrame(x), pd.DataFrame(y)),
    "categories": lambda x, y: (x, pd.Series(np.array(["a", "b", "c"])[y], dtype="category")),
    "polars": lambda x, y: (pl.DataFrame(x), pl.Series(y)),
    "dataset": Rows,
    "samples": lambda x, y: list(zip(x, y, strict=True)),
    "loader": lambda x, y: bn.data.Loader(Rows(x, y), 8, num_workers=2),
    "PyTorch's loader": lambda x, y: torch.utils.data.DataLoader(Rows(x, y), 8),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_run(form):
    runs = []
    for data in (classes(), FORMS[form](*classes())):
        model = twins()[0]
        history = fit(model, data, shuffle=False, validation=data, metrics=["accuracy"])
        runs.append((dict(history), bits(model)))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("library", [pd, pl])
def test_a_frame_of_integers_holds_quantities_unless_the_model_embeds(library):
    x, y = classes()
    counts = (abs(x) * 2).astype(int)
    ours, theirs = twins()
    fit(ours, (library.DataFrame(counts), library.DataFrame(y)), shuffle=False)
    torch_fit(theirs, (counts * 1.0, y), 8)
    assert_same_weights(ours, theirs)
    embedding = nn.Embedding(9, 2)
    for model, inputs in ((ours, counts.astype(np.float32)), (embedding, counts)):
        found = bn.train.predict(model, library.DataFrame(counts))
        assert_allclose(found.numpy(), model(inputs).numpy(), atol=1e-6)


class Halves(nn.Sequential):
    def forward(self, left, right):
        return super().forward(bn.concat([left, right], axis=1))


@pytest.mark.parametrize(
    "nest",
    [
        lambda a, b, y: (a, b, y),
        lambda a, b, y: ((a, b), y),
        lambda a, b, y: ({"right": b, "left": a}, y),
        lambda a, b, y: [((p, q), r) for p, q, r in zip(a, b, y, strict=True)],
    ],
)
def test_several_inputs_are_the_arguments_of_the_model(nest):
    x, y = classes()
    ours, theirs = twins()
    fit(Halves(*ours), nest(x[:, :1], x[:, 1:], y), shuffle=False)
    torch_fit(theirs, (x, y), 8)
    assert_same_weights(ours, theirs)


def test_several_outputs_and_targets_reach_the_users_loss():
    class Heads(nn.Sequential):
        def forward(self, x):
            output = super().forward(x)
            return {"first": output[:, 0], "rest": output[:, 1:]}

    def loss(output, target):
        return (output["first"] - target[0]) ** 2 + ((output["rest"] - target[1]) ** 2).sum(1)

    x, _ = classes()
    ours, theirs = twins()
    fit(Heads(*ours), (x, (x[:, 0], x[:, 1:3])), loss=loss, shuffle=False)
    torch_fit(theirs, (x, x[:, :3]), 8, lambda a, b: 3 * F.mse_loss(a, b))
    assert_same_weights(ours, theirs)


def test_a_float64_model_gets_every_digit_of_its_data():
    model = nn.Linear(1, 1, bias=False).to(bn.float64)
    model.weight.assign(1)
    loader = bn.data.Loader((np.full((4, 1), 1 + 1e-10), np.ones(4)))
    assert fit(model, loader, loss="l1", epochs=1)["loss"] == [pytest.approx(1e-10, rel=1e-5)]
    assert next(iter(loader))[0].dtype == bn.float32


def test_the_data_goes_to_the_models_device(gpu):
    ours, theirs = twins()
    with bn.use_device("cpu"):
        x, y = map(bn.asarray, classes())
        fit(ours, (x, y), shuffle=False)
        assert bn.train.predict(ours, x).device == gpu
    torch_fit(theirs, classes(), 8)
    assert_same_weights(ours, theirs)


def test_only_what_the_optimizer_holds_and_is_not_frozen_moves():
    model, _ = stateful()
    model[1].freeze()
    before = [bits(layer) for layer in model]
    fit(model, optimizer=optim.AdamW([model[1], model[4]], lr=0.1), accumulate=2)
    assert [i for i, layer in enumerate(model) if bits(layer) != before[i]] == [4]


def test_a_seed_fixes_order_and_dropout_and_leaves_the_global_stream_alone():
    def run(seed, draws):
        model, opt = stateful()
        bn.random.uniform(draws)
        before = bn.random.get_state().tolist()
        fit(model, optimizer=opt, seed=seed)
        assert bn.random.get_state().tolist() == before
        return bits(model)

    assert run(1, 10) == run(1, 99) != run(2, 10)


@pytest.mark.parametrize("crashes", [False, True])
def test_modes_are_set_and_put_back(crashes):
    model, opt = stateful()
    model.eval()[1].train()
    seen = []
    callbacks = [At(1, lambda run: seen.extend(m.training for m in model.modules()))]
    if crashes:
        with pytest.raises(Crash):
            fit(model, optimizer=opt, callbacks=[*callbacks, At(3)])
    else:
        fit(model, optimizer=opt, callbacks=callbacks, validation=classes())
    assert seen == [True] * 6
    assert [m.training for m in model.modules()] == [False, False, True, False, False, False]


def test_the_step_soon_runs_no_python_and_is_never_read(monkeypatch, capsys):
    reads = []

    class Noting(nn.Sequential):
        def forward(self, x):
            print(len(x), self.training)
            return super().forward(x)

    for name in ("item", "tolist", "__int__", "__float__", "__bool__", "__array__", "numpy"):
        real = getattr(bn.Tensor, name)
        monkeypatch.setattr(bn.Tensor, name, lambda *a, real=real: reads.append(1) or real(*a))
    monkeypatch.setattr(_loop, "LOOK_SECONDS", np.inf)
    counts = []
    callbacks = [At(step, lambda run: counts.append(len(reads))) for step in (1, 7, 8)]
    options = {"epochs": 3, "validation": classes(16), "metrics": ["f1"], "accumulate": 2}
    printed = []
    callbacks.append(lambda run, logs: printed.append(set(capsys.readouterr().out.splitlines())))
    fit(Noting(*mlp()), callbacks=callbacks, **options)
    assert printed == [{"2 True", "8 False", "8 True"}, set(), set()]
    assert counts[0] == counts[1] < counts[2]


def test_python_state_advances_once_for_each_batch_compiled_or_not():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    def loss(output, target):
        nonlocal count
        count += 1
        return output.mean() * 0 + count

    for compile in (True, False):
        model, count = Counting(4, 3), 0
        history = fit(model, loss=loss, epochs=1, validation=classes(8), compile=compile)
        assert (model.calls, history["val_loss"]) == (8, [8])


def test_with_jit_turned_off_nothing_is_traced(monkeypatch):
    monkeypatch.setenv("BURNISH_JIT", "0")
    seen = []
    fit(mlp(), loss=lambda a, b: seen.append(b.tolist()) or a.mean(), epochs=1, shuffle=False)
    assert np.concatenate(seen).tolist() == classes()[1].tolist()


def test_memory_is_flat_over_the_epochs_and_is_given_back(device):
    model, opt = stateful()
    used = []

    def note(run, logs):
        bn.synchronize()
        used.append(bn.memory_stats()["in_use"])

    gc.collect()
    gc.disable()
    try:
        for _ in range(2):
            fit(model, optimizer=opt, epochs=6, validation=classes(), callbacks=[note])
    finally:
        gc.enable()
    assert max(used[3:]) <= used[2]


def tiny_gradients(**options):
    """Return how far one step moves a weight whose gradient is below what float16 holds."""
    model = nn.Linear(1, 1, bias=False)
    model.weight.assign(1)
    data, opt = (np.ones((1, 1)), np.zeros(1)), optim.SGD(model, lr=1e8)
    fit(model, data, loss=lambda a, b: 1e-9 * (a - b), optimizer=opt, epochs=1, **options)
    return 1 - model.weight.item()


def test_loss_scaling_keeps_gradients_that_float16_would_lose():
    assert tiny_gradients(autocast=bn.float16) == pytest.approx(0.1, rel=2e-3)
    assert tiny_gradients(autocast="float16", accumulate=2) == pytest.approx(0.1, rel=2e-3)
    assert tiny_gradients(autocast=bn.float16, clip_norm=1e-6) == pytest.approx(0.1, rel=2e-3)
    with bn.autocast(bn.float16):
        assert tiny_gradients() == pytest.approx(0.1, rel=2e-3)


def test_the_loss_scale_skips_and_grows_as_pytorchs(device, monkeypatch, tmp_path):
    monkeypatch.setattr(_step.LossScale, "PATIENCE", 3)
    x, y = np.ones((20, 1)), np.arange(20.0) % 5 * 3
    ours, theirs = twins(lambda n: n.Linear(1, 1))
    opt = optim.SGD(ours, lr=0.1)
    options = {"batch_size": 1, "epochs": 1, "shuffle": False, "checkpoint": tmp_path}
    fit(ours, (x, y), loss="mse", optimizer=opt, autocast=bn.float16, **options)

    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    their_opt = torch.optim.SGD(theirs.parameters(), lr=0.1)
    for target in y:
        their_opt.zero_grad()
        with torch.autocast("cpu", torch.float16):
            output = theirs(torch.ones(1, 1))
        scaler.scale((output.float().sum() - target) ** 2).backward()
        scaler.step(their_opt)
        scaler.update()
    saved = bn.load(tmp_path / "checkpoint.safetensors")["sums"]["loss_scale"]
    assert saved["value"].item() == scaler.get_scale()
    assert 0 < opt.state_dict()["step"] < 20
    assert ours.weight.item() == pytest.approx(theirs.weight.item(), rel=5e-3)


@pytest.mark.parametrize("dtype", [bn.float16, bn.bfloat16])
def test_half_precision_learns_as_float32_does(dtype):
    full, mixed, half = (twins()[0] for _ in range(3))
    options = {"epochs": 8, "seed": 0, "validation": classes()}
    expected = fit(full, **options)["val_loss"][-1]
    for history in (fit(mixed, autocast=dtype, **options), fit(half.to(dtype), **options)):
        assert 0 < abs(history["val_loss"][-1] - expected) < 0.05
    assert (mixed[0].weight.dtype, half[0].weight.dtype) == (bn.float32, dtype)
