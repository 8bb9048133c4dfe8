"""Functions that are traced once and cannot run again: those of `export`, loops and branches."""

import functools
import random

import numpy as np
import pytest

import burnish as bn
from burnish import nn, optim


def exported(f, x, path="f.burnish"):
    bn.export(f, x, path)
    return bn.load_program(path)(x)


TRACERS = {
    "scan": lambda f, x: bn.scan(lambda carry, _: (f(carry), None), x, length=1)[0],
    "cond": lambda f, x: bn.cond(True, f, bn.negative, x),
    "else": lambda f, x: bn.cond(False, bn.negative, f, x),
    "while_loop": lambda f, x: bn.while_loop(lambda c: c[0] < 1, lambda c: (1, f(c[1])), (0, x))[1],
    "jit": lambda f, x: bn.jit(lambda x: bn.cond(True, f, bn.negative, x))(x),
    "export": exported,
}


@pytest.fixture(params=TRACERS)
def traced(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda f: TRACERS[request.param](f, bn.ones(2)).tolist()


@pytest.mark.parametrize("draw", [random.random, np.random.rand, np.random.default_rng().normal])
def test_host_randomness_raises(traced, draw):
    with pytest.raises(bn.TraceError, match=r"draws from .*bn\.random"):
        traced(lambda x: x * draw())


def test_an_advanced_iterator_raises(traced):
    scales = iter([1, 2, 3])
    with pytest.raises(bn.TraceError, match="advances the variable scales"):
        traced(lambda x: x * next(scales))


def test_a_changed_value_raises_and_is_put_back(traced):
    class Slotted:
        __slots__ = ("last",)

    model, slotted, last, history, table = nn.Module(), Slotted(), None, [], {}

    def f(x):
        nonlocal last
        model.last = slotted.last = Slotted.shared = last = table["x"] = x + 1
        history.append(last)
        return x

    with pytest.raises(bn.TraceError, match="it changes the"):
        traced(f)
    assert (last, history, table) == (None, [], {})
    assert not (hasattr(model, "last") or hasattr(slotted, "last") or hasattr(Slotted, "shared"))


def test_a_condition_that_counts_raises():
    calls = []
    with pytest.raises(bn.TraceError, match=r"while_loop: .* an item of the variable calls"):
        bn.while_loop(lambda n: calls.append(1) or n < 3, lambda n: n + 1, 0)


def test_printing_seeded_draws_and_large_arrays_are_fine(traced, capsys):
    table = np.arange(1 << 17, dtype=np.float32)

    def f(x):
        print("traced")
        return x * table[3] + int(np.random.default_rng(0).integers(9))

    assert traced(f) == [3 + np.random.default_rng(0).integers(9)] * 2
    assert "traced" in capsys.readouterr().out


def test_a_cached_property_keeps_no_traced_tensor(traced):
    class Scaled(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter(bn.ones(()))

        @functools.cached_property
        def scale(self):
            return self.weight * 3

    model = Scaled()
    assert traced(lambda x: x * model.scale) == [3, 3] and model.scale.item() == 3


def test_a_body_may_change_the_containers_that_it_is_passed():
    def turn(state, _):
        state["n"] = state["n"] + 1
        return state, None

    assert bn.scan(turn, {"n": 0}, length=3)[0]["n"].item() == 3


def test_an_optimizer_may_make_its_slots_in_a_loop():
    layer = nn.Linear(1, 1, bias=False).freeze()
    opt = optim.SGD(layer, 0.5, momentum=0.5)
    layer.unfreeze().weight.assign(0)

    def turn(carry, _):
        return carry, opt.update(bn.grad(lambda m: m(bn.ones(1)).sum())(layer))

    bn.scan(turn, 0, length=2)
    turn(0, None)
    assert layer.weight.item() == -0.5 * (1 + 1.5 + 1.75)


def test_a_compiled_function_sees_what_its_loops_body_reads():
    config = {"scale": 1}

    def turn(carry, _):
        return carry * SCALE[0] * config["scale"], None

    f = bn.jit(lambda x: bn.scan(turn, x, length=2)[0])
    assert f(bn.ones(())).item() == 1
    config["scale"] = 2
    assert f(bn.ones(())).item() == 4
    SCALE[0] = 3
    assert f(bn.ones(())).item() == 36
    SCALE[0] = 1


SCALE = [1]


def test_export_numbers_the_models_that_it_uses_in_their_order(tmp_path):
    first, second, unused = nn.Linear(2, 3), nn.Linear(3, 1), nn.Linear(1, 1)

    def shapes(f):
        bn.export(f, bn.ones((1, 2)), tmp_path / "f.burnish")
        state = bn.load_program(tmp_path / "f.burnish").state_dict()
        return {name: x.shape for name, x in state.items() if name.endswith("bias")}

    assert shapes(lambda x: second(first(x))) == {"model_0.bias": (3,), "model_1.bias": (1,)}
    assert shapes(lambda x: first(x) if x.ndim else unused(x)) == {"bias": (3,)}


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(100_000),
        lambda: np.zeros(300_000)[::3],
        lambda: np.zeros(2, object),
        lambda: bytearray(4),
    ],
)
def test_a_write_to_host_memory_of_any_size_raises(traced, make):
    memory = make()

    def count(x):
        memory[-1] += 1
        return x

    assert traced(lambda x: x + float(memory[-1])) == [1, 1]
    with pytest.raises(bn.TraceError, match=r"changes .*the variable memory"):
        traced(count)
