"""Free sizes: which axes have them, what may be done with them, and the conditions on them."""

import io
import itertools
import math
import sys

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from burnish._export.inspection import describe
from export.values import BATCHES, close, floats
from ops.compare import raises


def _rows(xp, x):
    return xp.arange(x.shape[0]).astype(x.dtype)[:, None]


FORMULAS = {
    "mean": lambda xp, x: x.mean(axis=0),
    "mean of many": lambda xp, x: xp.broadcast_to(x[..., None], (*x.shape, 12345)).mean(),
    "reciprocal": lambda xp, x: x * (0.3 / x.shape[0]),
    "root": lambda xp, x: x * x.shape[0] ** -0.5 + (x.shape[0] + 2) ** 0.5,
    "affine": lambda xp, x: x * (0.25 * x.shape[0] + 0.1),
    "pairs": lambda xp, x: ((x @ x.T).reshape(-1), (x @ x.T).mean(), xp.eye(len(x))),
    "positions": lambda xp, x: x + _rows(xp, x),
    "last and reversed": lambda xp, x: (x[-1], x[::-1], x[1:]),
    "doubled": lambda xp, x: xp.concat([x, x[:1], -x]),
    "count as an array": lambda xp, x: x / xp.asarray(len(x), dtype=xp.float32),
    "every other": lambda xp, x: (x[::2], x[1::3]),
    "the first few": lambda xp, x: (x[:5], x[-5:], x[:1024].sum(axis=0) / 32),
    "floor and remainder": lambda xp, x: x * (len(x) // 3) + len(x) % 5 + math.ceil(len(x) / 4),
    "math": lambda xp, x: x.reshape(math.prod(x.shape)) / math.sqrt(len(x)),
    "type": lambda xp, x: x * (2 if type(len(x)) is int else 3),
    "NumPy's scalars": lambda xp, x: x * (len(x) * np.int64(3)) / np.sqrt(len(x)),
    "empty in the example": lambda xp, x: (x[4:] * 2, xp.exp(x[4:]).sum(axis=0)),
    "sorted": lambda xp, x: xp.cumsum(xp.sort(x, axis=0), axis=0),
    "only one": lambda xp, x: x + 1 if len(x) == 1 else x - x.mean(axis=0),
    "transform": lambda xp, x: xp.fft.fft(x, axis=0),
    "singular values": lambda xp, x: xp.linalg.svdvals(x.reshape(-1, 1, 3)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_the_batch_size_is_free_wherever_it_is_used(exported, name):
    formula = FORMULAS[name]
    program = exported(lambda x: formula(bn, x), floats(4, 3))
    for batch in (*BATCHES, 1500):
        x = floats(batch, 3)
        got, expected = program(x), formula(np, x.astype(np.float64))
        for pair in zip(bn.tree.leaves(got), bn.tree.leaves(expected), strict=True):
            close(*pair, tolerance=1e-4)


FIXING = {
    "rows": lambda x: sum(row for row in x),
    "range": lambda x: bn.stack([x[i] for i in range(len(x))]),
    "float": lambda x: x / float(len(x)),
    "int": lambda x: x.reshape(int(x.shape[0]), -1),
    "ufunc": lambda x: x * float(np.log(len(x))),
    "product": lambda x: x.reshape(np.prod(x.shape)),
    "array": lambda x: x + np.arange(len(x), dtype=np.float32)[:, None],
    "text": lambda x: x * {"4": 2}.get(str(len(x)), 1),
    "repr": lambda x: x * len(repr(len(x))),
    "text of a shape": lambda x: x * len(f"{x.shape}"),
    "printed text": lambda x: print(x.shape, file=(f := io.StringIO())) or x * len(f.getvalue()),
    "fixed shape": lambda x: x + bn.ones((4, 3)),
    "equality": lambda x: x if len(x) == 4 else -x,
}


@pytest.mark.parametrize("name", FIXING)
def test_a_batch_size_that_cannot_be_free_is_refused_with_its_line(exported, name):
    function = FIXING[name]
    line = f'{__file__}:{function.__code__.co_firstlineno} (`"{name}": lambda x'
    with raises(bn.TraceError, "export", ["batch = 4", line, "dynamic_batch=False"]):
        exported(function, floats(4, 3))
    program, x = exported(function, floats(4, 3), dynamic_batch=False), floats(4, 3)
    close(program(x), function(bn.asarray(x)))
    with raises(bn.ShapeError, "program", ["(4, 3)", "(5, 3)"]):
        program(floats(5, 3))


def test_a_printed_shape_shows_its_formula_and_stays_free(exported, capsys):
    original = print
    program = exported(lambda x: print("got", x[1:].shape) or x * 2, floats(4, 3))
    assert "got (batch - 1, 3)" in capsys.readouterr().out
    assert print is original
    close(program(x := floats(11, 3)), x * 2)


def test_the_line_is_the_innermost_of_the_users_that_fixed_a_size(exported):
    def length(x):
        return x.shape[1]

    class Scaled(nn.Module):
        def forward(self, x):
            y = x / len(x)
            y = y / float(length(x))
            return y + 1

    model, tracer = nn.Sequential(nn.ReLU(), Scaled()), sys.gettrace()
    with raises(bn.TraceError, "export", ["only for n = 3,", "(`y = y / float(length(x))`)"]):
        exported(lambda x: model(x), floats(4, 3), dynamic_axes={"x": {1: "n"}})
    assert sys.gettrace() is tracer
    with raises(bn.TraceError, "export", ["only for n = 3, since it needs"]):
        exported(nn.Linear(3, 2), floats(4, 3), input_names="x", dynamic_axes={"x": {1: "n"}})


def test_the_users_own_error_comes_out_with_the_sizes_that_were_tried(exported):
    def function(x):
        # A failed `assert` would run pytest's code, and the guards would walk its whole session.
        if len(x) != 1:
            raise AssertionError("mine")
        return x

    with pytest.raises(AssertionError, match=r"(?s)mine.*batch = 2.*dynamic_batch=False"):
        exported(function, floats(1, 3))


def test_a_size_of_one_cannot_change_what_is_returned(exported):
    program = exported(lambda x: {"one" if len(x) == 1 else "many": x}, floats(4))
    assert list(program(floats(2))) == ["many"]
    with raises(bn.ShapeError, "program", ["batch != 1"]):
        program(floats(1))


def test_a_batch_of_one_is_refused_if_the_function_refuses_it(exported):
    norm = nn.BatchNorm1d(3)
    program = exported(lambda x: norm(x), floats(4, 3))
    with raises(bn.ShapeError, "program", ["batch = 1", "batch != 1"]):
        program(floats(1, 3))
    x = floats(6, 3)
    program(x)
    close(program.state_dict()["running_var"], 0.9 + 0.1 * x.var(axis=0, ddof=1))


def test_a_bare_squeeze_keeps_the_batch_axis(exported):
    program, x = exported(lambda x: x[:, :1].squeeze(), floats(4, 3)), floats(1, 3)
    close(program(x), x[:, 0])


def test_only_some_inputs_have_a_batch(exported):
    def function(x, table, scale):
        return x @ table * scale

    program = exported(function, (floats(2, 3), floats(3, 4), np.array(1, np.float32)))
    assert [port.shape for port in program.inputs.values()] == [(None, 3), (3, 4), ()]
    with raises(bn.TraceError, "export", ["x @ table", "give dynamic_batch the names"]):
        exported(function, (floats(3, 3), floats(3, 4), 2))
    with pytest.raises(bn.ArgumentError, match="give that as dynamic_axes"):
        exported(function, (floats(3, 3), floats(3, 4), 2), dynamic_batch={"x": [0, 1]})
    program = exported(function, (floats(3, 3), floats(3, 4), 2), dynamic_batch=["x"])
    x, table = floats(5, 3), floats(3, 4)
    close(program(x, table), x @ table * 2)


@pytest.mark.parametrize(
    ("axes", "shape"),
    [
        ([1], "(batch, x.shape[1], 4)"),
        (1, "(batch, x.shape[1], 4)"),
        ((0, -2), "(batch, x.shape[1], 4)"),
        ({np.int64(1)}, "(batch, x.shape[1], 4)"),
        ({1: "Länge"}, "(batch, Länge, 4)"),
        ({0: "rows", -2: "length"}, "(rows, length, 4)"),
    ],
)
def test_each_form_of_dynamic_axes(exported, axes, shape):
    program = exported(lambda x: x.mean(axis=1), floats(2, 3, 4), dynamic_axes={"x": axes})
    assert program.inputs["x"].shape == (None, None, 4)
    x = floats(5, 4100, 4)
    close(program(x), x.mean(axis=1))
    with raises(bn.ShapeError, "program", [shape, "(2, 3, 5)"]):
        program(floats(2, 3, 5))


def test_only_the_named_axes_are_free_without_dynamic_batch(exported):
    options = {"dynamic_batch": False, "dynamic_axes": {"pair.1": {1: "batch"}}}
    program = exported(lambda pair: pair[0] @ pair[1], ([floats(2, 2), floats(2, 3)],), **options)
    assert [port.shape for port in program.inputs.values()] == [(2, 2), (2, None)]
    a, b = floats(2, 2), floats(2, 9)
    close(program(a, b), a @ b)


@pytest.mark.parametrize(
    ("function", "names", "entry"),
    [
        (lambda x: -x, None, "output"),
        (lambda x: (-x,), None, "output_0"),
        (lambda x: {"scores": -x}, None, "scores"),
        (lambda x: -x, ["logits"], "logits"),
    ],
)
def test_entries_for_outputs_are_allowed_as_in_pytorch(exported, function, names, entry):
    axes = {"x": {0: "n", 1: "m"}, entry: {0: "n", 1: "m"}}
    program = exported(function, floats(2, 3), output_names=names, dynamic_axes=axes)
    assert program.outputs == {entry: (bn.float32, (None, None))}


@pytest.mark.parametrize(
    ("axes", "error", "mentions"),
    [
        ([1], TypeError, "a dict from inputs to axes, got list"),
        ({"z": [1]}, bn.ArgumentError, "['z']; the inputs are ['x', 'y']"),
        ({"output_mask": [1]}, bn.ArgumentError, "the outputs ['output']"),
        ({0: [1]}, bn.ArgumentError, "names [0]"),
        ({"x": [2]}, bn.ShapeError, "axis 2 of 'x', which has 2 axes"),
        ({"x": [-3]}, bn.ShapeError, "axis -3"),
        ({"x": "length"}, TypeError, "must hold axes, got 'length'"),
        ({"x": [True]}, TypeError, "got True"),
        ({"x": {"length": 1}}, TypeError, "got 'length'"),
        ({"x": {1: ""}}, bn.ArgumentError, "printable name"),
        ({"x": {1: "a\n"}}, bn.ArgumentError, "printable name"),
        ({"x": {1: None}}, bn.ArgumentError, "got None"),
        ({"x": {1: "n"}, "y": {1: "n"}}, bn.ShapeError, "{'x[1]': 3, 'y[1]': 0}"),
        ({"y": [1]}, bn.ShapeError, "at least 1"),
        ({"x": {1: "batch"}}, bn.ShapeError, "dynamic_batch=False"),
    ],
)
def test_bad_dynamic_axes_say_why(tmp_path, axes, error, mentions):
    with pytest.raises(error) as caught:
        bn.export(
            lambda x, y: x, (floats(2, 3), floats(2, 0)), tmp_path / "m.burnish", dynamic_axes=axes
        )
    assert mentions in str(caught.value) and not list(tmp_path.iterdir())


def test_one_name_is_one_size_and_two_are_independent(exported):
    def function(a, b):
        return bn.concat([a, b], axis=1)

    examples, a, b = (floats(2, 3), floats(2, 3)), floats(4, 5), floats(4, 6)
    shared = exported(function, examples, dynamic_axes={"a": {1: "n"}, "b": {1: "n"}})
    close(shared(a, -a), np.hstack([a, -a]))
    with raises(bn.ShapeError, "program", ['"a"', "n of 5", '"b"', "6"]):
        shared(a, b)
    close(exported(function, examples, dynamic_axes={"a": 1, "b": 1})(a, b), np.hstack([a, b]))


def test_sizes_that_the_function_matches_have_to_be_equal(exported):
    axes = {"a": {1: "n"}, "b": {1: "m"}}
    program = exported(lambda a, b: a @ b.T, (floats(2, 3), floats(2, 3)), dynamic_axes=axes)
    for n in (1, 6):
        a, b = floats(4, n), floats(4, n)
        close(program(a, b), a @ b.T)
    with raises(bn.ShapeError, "program", ["n = 5, m = 6", " == "]):
        program(floats(4, 5), floats(4, 6))


@pytest.mark.parametrize(
    ("function", "condition", "good", "bad"),
    [
        (lambda x: x * 2 if len(x) > 100 else x * 3, "batch <= 100", 100, 101),
        (lambda x: x.sum(axis=len(x) % 2), "batch % 2 == 0", 6, 7),
        (lambda x: x.reshape(-1, 2, 3), "3 * batch % 6 == 0", 6, 7),
        (lambda x: x[2], "batch > 2", 3, 2),
        (lambda x: x + bn.ones((8, 3))[: len(x)], "batch <= 8", 8, 9),
        (lambda x: bn.zeros(6 - len(x)), "batch", 6, 7),
    ],
)
def test_an_input_that_breaks_a_condition_is_refused_with_it(
    exported, function, condition, good, bad
):
    program, x = exported(function, floats(4, 3)), floats(good, 3)
    close(program(x), function(bn.asarray(x)))
    with raises(bn.ShapeError, "program", [f"batch = {bad}", condition]) as caught:
        program(floats(bad, 3))
    assert caught.value.details["condition"] in program.conditions[0]


def test_conditions_are_listed_for_each_case(exported):
    assert exported(nn.Linear(3, 2), floats(4, 3)).conditions == [[]]
    program = exported(lambda x: x if len(x) > 1 else -x, floats(4, 3))
    assert program.conditions == [["batch > 1"], ["batch == 1"]]


def test_a_refused_call_leaves_the_state_as_it_was(exported):
    total = bn.zeros(())
    program = exported(lambda x: total.assign(total + x[2]), floats(4))
    with raises(bn.ShapeError, "program"):
        program([1, 1])
    program([1, 1, 5])
    assert [x.item() for x in program.state_dict().values()] == [5]


@pytest.mark.parametrize("example", [(1, 1, 1), (2, 1, 3), (3, 3, 3)])
def test_any_free_sizes_may_be_one(exported, example):
    def function(xp, x):
        centred = x - x.mean(axis=1, keepdims=True) if x.shape[1] > 1 else x
        return centred + x[:1, :, :1], x[:, 1:].sum(axis=1), xp.concat([x[..., :-1], x], axis=2)

    program = exported(lambda x: function(bn, x), floats(*example), dynamic_axes={"x": [1, 2]})
    for shape in itertools.product([1, 4], repeat=3):
        x = floats(*shape)
        for pair in zip(program(x), function(np, x), strict=True):
            close(*pair)


def test_the_example_is_accepted_however_many_of_its_sizes_are_one(exported):
    x = floats(1, 2, 1, 2, 2)
    program = exported(lambda x: x * x.shape.count(1), x, dynamic_axes={"x": range(5)})
    close(program(x), x * 2)


def test_height_and_width_are_free_through_convolution_and_pooling(exported):
    model, peer = (
        m.Sequential(
            m.Conv2d(2, 3, 3, 2), m.MaxPool2d(2, ceil_mode=True), m.ConvTranspose2d(3, 1, 2, 2)
        )
        for m in (nn, torch.nn)
    )
    model.load_state_dict({name: x.numpy() for name, x in peer.state_dict().items()})
    axes = {"x": {2: "height", 3: "width"}}
    program = exported(model, floats(2, 2, 9, 9), input_names="x", dynamic_axes=axes)
    for shape in [(1, 2, 3, 4), (3, 2, 12, 31)]:
        x = floats(*shape)
        close(program(x), peer(torch.from_numpy(x)).detach())
    with raises(bn.ShapeError, "program", ["height = 2", "condition height"]):
        program(floats(1, 2, 2, 9))


def test_a_size_that_overflows_raises(exported):
    program = exported(lambda x: bn.ones(len(x) ** 5, bn.bool)[:2], floats(2))
    assert program(floats(3)).tolist() == [True, True]
    with raises(bn.ShapeError, "program", ["batch = 100000"]):
        program(floats(100_000))


def test_inspect_gives_sizes_and_conditions(tmp_path):
    def function(x):
        return nn.functional.softmax(bn.concat([x, x], axis=1), 1) * x[:, 2:3].T.T + x[0, 2]

    path = str(tmp_path / "m.burnish")
    bn.export(function, floats(2, 4), path, dynamic_axes={"x": {1: "length"}})
    lines = describe(path, tensors=False).splitlines()
    assert lines[1] == "free sizes: batch, length"
    assert lines[2].startswith("conditions: ") and "length > 2" in lines[2]
    assert lines[4:7] == [
        "  'x': float32(batch, length)",
        "outputs:",
        "  'output': float32(batch, 2 * length)",
    ]
    assert "1 softmax" in lines[7] and "slice" not in lines[7]
