"""`jit` and the Python objects around it: what it guards, and what it keeps alive."""

import collections
import dataclasses
import gc
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn, optim
from counted import Counted


class Plain:
    pass


class Callable:
    def __call__(self):
        pass


class Slotted:
    __slots__ = ("factor",)


class AlwaysEqual:
    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


@pytest.mark.parametrize("kind", [Plain, Callable, Slotted, AlwaysEqual, SimpleNamespace])
@pytest.mark.parametrize("wrap", [float, np.float32, lambda x: np.array([x], np.float32)])
def test_a_changed_setting_is_seen_in_an_argument_and_in_a_module(kind, wrap):
    settings, model = kind(), nn.Module()
    model.config = SimpleNamespace(inner=settings)
    by_argument = bn.jit(lambda x, settings: x * settings.factor)
    by_module = bn.jit(lambda x: x * model.config.inner.factor)
    for factor in (2, 3):
        settings.factor = wrap(factor)
        assert by_argument(bn.ones(1), settings).item() == by_module(bn.ones(1)).item() == factor


@dataclasses.dataclass(eq=False)
class Task:
    classes: int = 2


@pytest.mark.parametrize("kind", [Task, dict, list])
def test_equal_containers_are_told_apart(kind):
    first, second = kind(), kind()
    f = bn.jit(lambda task: bn.asarray((task is first) + 2 * (task is second)))
    for task, expected in [(kind(), 0), (first, 1), (second, 2), (kind(), 0)]:
        assert [f(task).item() for _ in range(3)] == [expected] * 3


class Row(collections.namedtuple("Row", "x")):
    pass


@dataclasses.dataclass
class Partly:
    __slots__ = ("factor", "x")
    x: object


@pytest.mark.parametrize("kind", [collections.OrderedDict, Row, Partly])
def test_a_container_keeps_the_attributes_that_it_is_given(kind):
    def made(factor):
        container = kind(x=bn.ones(1))
        container.factor = factor
        return container

    read, make = bn.jit(lambda given: bn.asarray(given.factor)), bn.jit(made)
    for factor in (2, 2, 2, 3):
        assert read(made(factor)).item() == make(factor).factor == factor


def test_a_small_array_changed_in_place_is_seen():
    model = nn.Module()
    model.mask = np.ones(2, np.float32)
    f = bn.jit(lambda x: x * model.mask)
    f(bn.ones(2))
    model.mask[0] = 0
    assert f(bn.ones(2)).tolist() == [0, 1]


def test_a_logger_among_the_attributes_does_not_disturb():
    model = nn.Module()
    model.log, model.shift = logging.getLogger("burnish-test"), 1
    f = Counted(lambda x: x + model.shift)
    for other in "abc":
        logging.getLogger(f"burnish-test.{other}").isEnabledFor(logging.INFO)
        assert f(bn.ones(())).item() == 2
    assert f.runs == 1


def test_another_library_s_array_is_read_on_every_call():
    model = nn.Module()
    f = bn.jit(lambda: bn.asarray(model.table) + 1)
    for n in (1, 3):
        model.table = torch.full((2,), n)
        assert f().tolist() == [n + 1] * 2
        model.table += 1
        assert f().tolist() == [n + 2] * 2


def test_a_mode_set_inside_is_set_on_every_call():
    model = nn.Dropout()
    predict = bn.jit(lambda x: model.eval()(x))
    for _ in range(3):
        model.train()
        assert predict(bn.ones(2)).tolist() == [1, 1]
        assert not model.training


@pytest.mark.parametrize("kind", [nn.Module, Plain])
def test_a_python_counter_moves_as_it_does_eagerly(kind):
    counter, total = kind(), bn.zeros(())
    counter.n = 0

    @bn.jit
    def every_other(counter):
        counter.n = (counter.n + 1) % 2
        total.assign(total + counter.n)

    for _ in range(12):
        every_other(counter)
    assert total.item() == 6


def test_a_compiled_submodule_stays_in_the_model():
    model = nn.Module()
    model.block = bn.jit(nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0)))
    assert list(model.parameters()) == ["block.0.weight", "block.0.bias"]
    assert not model.block(bn.ones(2)).any()
    assert model.eval().block(bn.ones(2)).all()


def test_a_dataclass_keeps_what_post_init_set():
    @dataclasses.dataclass
    class Config:
        width: int
        scale = 1.0

        def __post_init__(self):
            self.scale = 1 / self.width

    assert bn.jit(lambda x, config: x * config.scale)(bn.ones(()), Config(2)).item() == 0.5


def test_a_keyword_may_be_called_self():
    assert bn.jit(lambda self: self + 1)(self=bn.ones(())).item() == 2


class TestGradsAcrossTheBoundary:
    @pytest.fixture
    def leaves(self):
        return [bn.asarray(1.0, requires_grad=True) for _ in range(2)]

    def test_leaving(self, leaves):
        f = bn.jit(lambda p, q: (2 * p + 3 * q).backward())
        for p, q in (leaves, leaves[::-1], leaves):
            grads = f(p, q)
            assert (grads[p].item(), grads[q].item()) == (2, 3)

    @pytest.mark.parametrize("passed", [True, False])
    def test_entering(self, leaves, passed):
        a, b = leaves
        grads = (2 * a + 3 * b).backward()
        f = bn.jit(lambda w, given: (given or grads)[w] + 0)
        assert [f(w, grads if passed else None).item() for w in (a, b, a)] == [2, 3, 2]

    def test_one_that_stays_inside_serves_any_leaf(self, leaves):
        f = Counted(lambda w: (4 * w).backward()[w])
        assert ([f(w).item() for w in leaves], f.runs) == ([4, 4], 1)


def test_a_copy_of_borrowed_memory_is_a_copy():
    array, state = np.ones(3, np.float32), bn.zeros(3)
    f = bn.jit(lambda x: (state.assign(x * 1), x.copy())[1])
    result = f(bn.asarray(array, copy=False))
    array[:] = 7
    assert result.tolist() == state.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "holder", [lambda x: SimpleNamespace(x=x), lambda x: SimpleNamespace(x=nn.Parameter(x))]
)
def test_a_trace_for_a_dead_argument_lets_its_tensors_go(holder):
    f = bn.jit(lambda batch: batch.x.sum())
    gc.collect()
    before = bn.memory_stats()["in_use"]
    for n in range(5):
        assert f(holder(bn.full(1 << 16, float(n)))).item() == n << 16
    assert bn.memory_stats()["in_use"] <= before


def test_an_optimizer_s_schedule_object_is_guarded():
    class Rate:
        def __call__(self, step):
            return self.value

    rate, w = Rate(), bn.zeros(1)
    opt = optim.SGD([w], lr=rate)
    step = bn.jit(lambda: opt.update([bn.ones(1)]))
    for rate.value in (1.0, 0.25):
        step()
    assert w.item() == -1.25
