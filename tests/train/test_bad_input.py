"""What can be known to be wrong is refused before the first step, and a NaN loses nothing."""

import numpy as np
import pandas as pd
import pytest
import torch

import burnish as bn
from burnish import nn, optim
from burnish.train import _batches, _loop

from .common import At, Crash, bits, classes, fit, mlp, stateful
from .test_fit import Rows

X, Y = classes()


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


BAD_DATA = [
    ((X, Y[:-1]), bn.ShapeError, r"equally long, got \[50, 49\]"),
    ((X[:0], Y[:0]), bn.ShapeError, "empty"),
    (bn.data.Loader((X, Y), 64, drop_last=True), bn.ShapeError, "empty; with drop_last"),
    ((pd.DataFrame(X).assign(town="Oslo"), Y), bn.DTypeError, "column 'town'"),
    ((X.astype(str), Y), bn.DTypeError, "must hold real numbers"),
    ((X, changed(Y, 47, 3)), bn.IndexOutOfRange, "from 0 to 2.* row 47 of .* has 3"),
    ((X, changed(Y, 47, -1)), bn.IndexOutOfRange, "row 47 of .* has -1"),
    (bn.data.Loader((X, bn.asarray(changed(Y, 47, 3))), 8), bn.IndexOutOfRange, "row 47"),
    ((X, Y * 1.0), bn.DTypeError, "integer labels"),
    ((X, np.stack([Y, Y], 1)), bn.ShapeError, r"outputs of shape \(8, 3\) and targets of shape"),
    (bn.data.Loader(X, collate_fn=lambda rows: None), bn.ArgumentError, "got a NoneType"),
    (X, bn.ArgumentError, "inputs and a target, got one array"),
    ((X,), bn.ArgumentError, "inputs and a target, got a tuple of 1"),
]


@pytest.mark.parametrize(("data", "error", "message"), BAD_DATA)
@pytest.mark.parametrize("where", ["data", "validation", "evaluate"])
def test_bad_data_is_refused_before_the_first_step(data, error, message, where):
    model, opt = stateful()
    before = bits(model, opt)
    with pytest.raises(error, match=message) as caught:
        if where == "evaluate":
            bn.train.evaluate(model, data, loss="cross_entropy", batch_size=8)
        else:
            fit(model, optimizer=opt, shuffle=False, **{where: data})
    assert caught.value.op == ("evaluate" if where == "evaluate" else "fit")
    assert where != "validation" or "validation" in str(caught.value)
    assert bits(model, opt) == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss": "hinge"}, bn.ArgumentError, "one of 'cross_entropy'.* got 'hinge'"),
        ({"loss": nn.MSELoss}, TypeError, "got the class MSELoss"),
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, bn.ArgumentError, "a mean"),
        ({"loss": "mse"}, bn.ShapeError, "element by element"),
        ({"loss": lambda a, b: 1.0}, bn.DTypeError, "must return a tensor, got float"),
        ({"metrics": ["auc"]}, bn.ArgumentError, "'accuracy'.* got 'auc'"),
        ({"metrics": ["mae"]}, bn.ShapeError, "element by element"),
        ({"metrics": [lambda a, b: a, lambda a, b: b]}, bn.ArgumentError, "'<lambda>' is taken"),
        ({"metrics": {"loss": "f1"}}, bn.ArgumentError, "'loss' is taken"),
        ({"optimizer": "adam"}, TypeError, r"optim.Adam\(model\)"),
        ({"optimizer": optim.SGD(mlp())}, bn.ArgumentError, "none of this model's parameters"),
        ({"epochs": -1}, bn.ArgumentError, "epochs must be at least 0"),
        ({"epochs": 1.5}, TypeError, "epochs must be an int"),
        ({"batch_size": 0}, bn.ArgumentError, "batch_size must be at least 1"),
        ({"accumulate": 0}, bn.ArgumentError, "accumulate must be at least 1"),
        ({"clip_norm": 0}, bn.ArgumentError, "clip_norm must be above 0"),
        ({"clip_value": -1}, bn.ArgumentError, "clip_value"),
        ({"autocast": bn.int8}, bn.BurnishError, "float16"),
        ({"seed": 2**64}, bn.ArgumentError, "seed"),
        ({"checkpoint": True}, TypeError, "checkpoint must be a path"),
        ({"checkpoint": __file__}, bn.FileError, "expected a folder"),
        ({"checkpoint": f"{__file__}/a/b"}, bn.FileError, "cannot write"),
        ({"checkpoint_every": 5}, bn.ArgumentError, "needs a folder"),
        ({"callbacks": [bn.train.EarlyStopping]}, TypeError, "got the class EarlyStopping"),
        ({"resume": True}, bn.ArgumentError, "'same' or 'changed'"),
        ({"class_axis": 2}, bn.ShapeError, "class_axis=2 is no axis"),
        ({"threshold": np.nan}, bn.ArgumentError, "threshold must be finite"),
        ({"validation": 0.2}, TypeError, "validation must be arrays"),
        ({"data": iter([(X, Y)])}, TypeError, "only once"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    model = mlp()
    before = bits(model)
    with pytest.raises(error, match=f"^fit: .*{message}"):
        fit(model, **options)
    assert bits(model) == before


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(bn.ArgumentError, match="frozen"):
        fit(mlp().freeze())
    model = mlp()
    with pytest.raises(bn.ArgumentError, match=r"make each an nn\.Parameter"):
        fit(model, optimizer=optim.SGD([model, bn.ones(1)]))
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        bn.train.predict(bn.tanh, X)


@pytest.mark.parametrize(
    ("loss", "message"),
    [("binary_cross_entropy_with_logits", "from 0 to 1"), ("cross_entropy", "has one output")],
)
def test_labels_that_one_output_cannot_give_are_refused(loss, message):
    with pytest.raises(bn.IndexOutOfRange, match=message):
        fit(mlp(outputs=1), (X, Y % 2 + 1), loss=loss)


def test_a_bad_label_in_a_dataset_raises_and_is_never_saved(device, tmp_path):
    data = Rows(X, changed(Y, 20, 3))
    with pytest.raises(bn.IndexOutOfRange):
        fit(mlp(), data, shuffle=False, checkpoint=tmp_path, checkpoint_every=1)
    assert bn.load(tmp_path / "checkpoint.safetensors")["step"] == 2


def test_a_bad_label_that_only_a_metric_sees_raises():
    with pytest.raises(bn.ArgumentError, match="met 1 targets"):
        data = Rows(X, changed(Y, 20, 3))
        bn.train.evaluate(mlp(), data, loss=lambda a, b: a.mean(), metrics=["accuracy"])


def test_a_last_batch_that_the_model_refuses_is_found_before_the_first():
    model, opt = stateful()
    before = bits(model, opt)
    with pytest.raises(bn.ShapeError, match="ends with a batch of 1"):
        fit(model, optimizer=opt, batch_size=7)
    assert bits(model, opt) == before


def test_predict_refuses_outputs_that_would_not_line_up_with_the_rows():
    for options in ({"shuffle": True}, {"drop_last": True}):
        with pytest.raises(bn.ArgumentError, match="line up"):
            bn.train.predict(mlp(), bn.data.Loader(X, **options))
    with pytest.raises(bn.ShapeError, match=r"32 rows .* got shape \(128,\)"):
        bn.train.predict(nn.Flatten(0), X)
    with pytest.raises(bn.ShapeError, match="cannot join"):
        bn.train.predict(nn.Identity(), iter([X, X[:, :2]]))
    for empty in (X[:0], iter([])):
        with pytest.raises(bn.ShapeError, match=r"^predict: .*empty"):
            bn.train.predict(mlp(), empty)


def torch_loader(**options):
    return torch.utils.data.DataLoader(torch.arange(6.0), **options)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(6.0))


@pytest.mark.parametrize(
    "loader",
    [
        torch_loader(shuffle=True),
        torch_loader(batch_size=4, drop_last=True),
        torch_loader(sampler=[0, 2, 1, 3, 4, 5]),
        torch_loader(batch_sampler=[[0, 5], [1, 2, 3, 4]]),
        torch_loader(sampler=torch.utils.data.WeightedRandomSampler([1.0] * 6, 1)),
        torch_loader(num_workers=1, in_order=False),
        torch.utils.data.DataLoader(Stream(), num_workers=2),
    ],
)
def test_predict_refuses_a_pytorch_loader_that_reorders_or_drops_rows(loader):
    with pytest.raises(bn.ArgumentError, match="line up"):
        bn.train.predict(nn.Identity(), loader)


def test_predict_takes_a_pytorch_loader_that_keeps_the_order():
    loaders = [torch_loader(batch_size=4), torch_loader(batch_size=3, drop_last=True)]
    loaders += [torch_loader(batch_sampler=[[0], [1, 2, 3, 4, 5]])]
    for loader in (*loaders, torch.utils.data.DataLoader(Stream(), 4)):
        assert bn.train.predict(nn.Identity(), loader).tolist() == [0, 1, 2, 3, 4, 5]


def test_the_users_exception_arrives_unchanged():
    error = bn.ShapeError("mine", "no")

    def loss(output, target):
        raise error

    with pytest.raises(bn.ShapeError, match=r"^mine: no$") as caught:
        fit(mlp(), loss=loss)
    assert caught.value is error


class Spoiled(Rows):
    """A dataset in which one row turns to NaN after the first epoch."""

    is_spoiled = False

    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return (x * np.nan if row == 20 and self.is_spoiled else x), y


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_nan_names_its_step_and_keeps_the_model_and_checkpoint(
    device, accumulate, tmp_path, monkeypatch
):
    monkeypatch.setattr(_loop, "LOOK_SECONDS", np.inf)
    data, (model, opt), good = Spoiled(X, Y), stateful(), []
    callbacks = [
        lambda run, logs: setattr(data, "is_spoiled", True),
        At(9, lambda run: good.append(bits(model, opt))),
    ]
    options = {"optimizer": opt, "shuffle": False, "accumulate": accumulate, "checkpoint": tmp_path}
    message = r"loss became NaN or infinite at step 10 \(batch 3 of epoch 2\).* holds step 7"
    with pytest.raises(bn.train.Diverged, match=message) as caught:
        fit(model, data, callbacks=callbacks, **options)
    assert isinstance(caught.value, FloatingPointError) and caught.value.op == "fit"
    assert len(caught.value.details["history"]["loss"]) == 1
    assert [bits(model, opt)] == good

    data.is_spoiled = False
    resumed = fit(model, data, **options)
    unbroken, opt = stateful()
    assert fit(unbroken, data, **options | {"optimizer": opt, "checkpoint": None}) == resumed
    assert bits(unbroken) == bits(model)


def test_a_nan_stops_a_long_epoch_and_points_to_the_row(monkeypatch):
    monkeypatch.setattr(_loop, "LOOK_SECONDS", 0)
    monkeypatch.setattr(_batches, "_ELEMENTS_AT_ONCE", 12)
    with pytest.raises(bn.train.Diverged, match=r"step 3 .*data\[0\] .* row 20, column 1"):
        fit(mlp(), (changed(X, (20, 1), np.nan), Y), shuffle=False, callbacks=[At(4)])


@pytest.mark.parametrize(("autocast", "step"), [(None, 1), (bn.float16, 33)])
def test_a_nan_gradient_of_a_finite_loss_is_never_applied(autocast, step):
    model = mlp()
    before = bits(model)
    with pytest.raises(bn.train.Diverged, match=f"gradient became NaN or infinite at step {step} "):
        fit(model, loss=lambda output, target: bn.sqrt(output * 0), autocast=autocast, epochs=9)
    assert bits(model) == before


def test_weights_that_the_update_spoils_are_never_saved(tmp_path):
    model = nn.Linear(4, 3)
    opt = optim.Adam(model, eps=0)
    with pytest.raises(bn.train.Diverged, match="a weight became NaN at step 1"):
        fit(model, (X * 0, Y), optimizer=opt, batch_size=50, checkpoint=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_crash_in_the_first_epoch_does_not_claim_the_folder(tmp_path):
    with pytest.raises(Crash):
        fit(mlp(), callbacks=[At(1)], checkpoint=tmp_path)
    assert len(fit(mlp(outputs=5), checkpoint=tmp_path)["loss"]) == 2
