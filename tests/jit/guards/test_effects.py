"""Effects, and state that no guard can see, leave a call unproved."""

import cProfile
import datetime
import functools
import gc
import importlib
import inspect
import io
import itertools
import os
import pstats
import random
import statistics
import sys
import threading
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish._guards import Watch
from jit.guards.proofs import proved, watched

CALLS = 0


class Counter:
    made = 0

    def __init__(self):
        self.count = 0
        Counter.made += 1


def bump_global():
    global CALLS
    CALLS += 1


def bump_variable():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump


def bump_attribute(counter):
    counter.count += 1


def forever():
    while True:
        yield 1


CERTAIN = {
    "the global CALLS": lambda: bump_global,
    "the variable count": bump_variable,
    "the attribute Counter.count": lambda: partial(bump_attribute, Counter()),
    "the attribute Counter.made": lambda: Counter,
    "the attribute Counter.x": lambda: partial(setattr, Counter(), "x", 1),
    "the attribute Dropout.training": lambda: nn.Sequential(nn.Dropout())[0].eval,
    "an item of the function": lambda: partial([].append, 1),
    "an item of the variable array": lambda array=None: (
        array := np.ones(2),
        lambda: array.fill(2),
    )[1],
    "draws from random": lambda: lambda: random.gauss(0, 1),
    "from random": lambda: random.Random(0).random,
    "draws from numpy.random": lambda: lambda: np.random.rand(),
    "it draws from numpy.random": lambda: lambda: getattr(np.random, "RAND".lower())(),
    "from numpy.random": lambda: np.random.default_rng(0).normal,
    "numpy.random": lambda: np.random.RandomState(0).rand,
    "operating system's randomness": lambda: lambda: np.random.default_rng().random(),
    "system's randomness": lambda: lambda: bn.random.Generator().normal(1),
    "the operating system's": lambda: lambda: random.Random().random(),
    "randomness": lambda: uuid.uuid4,
}
ITERATORS = {
    "list": lambda: iter([1, 2]),
    "count": itertools.count,
    "zip": lambda: enumerate(zip(range(3), "abc", strict=True)),
    "generator": forever,
    "map": lambda: map(abs, forever()),
    "cycle": lambda: itertools.islice(itertools.cycle([1]), 2, None),
    "loader": lambda: iter(bn.data.Loader(np.arange(3.0), 1)),
}


@pytest.mark.parametrize("words", CERTAIN)
def test_a_certain_effect(words):
    watch = watched(CERTAIN[words]())
    assert words in watch.impure and watch.unproved == watch.impure


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "draw",
    [
        lambda _: np.random.sample(),
        lambda _: np.random.ranf(),
        lambda matlib: matlib.rand(1).item(),
        lambda _: statistics.NormalDist().samples(1)[0],
    ],
)
def test_a_library_draws_from_a_global_generator(draw):
    matlib = importlib.import_module("numpy.matlib")
    f = bn.jit(lambda: bn.asarray(draw(matlib), bn.float64))
    assert len({f().item() for _ in range(5)}) == 5


def test_each_call_seeds_numpy():
    f = bn.jit(lambda: np.random.seed(3))
    for _ in range(4):
        f(), f()
        assert np.random.rand() == np.random.RandomState(3).rand()


@pytest.mark.parametrize("kind", ITERATORS)
def test_an_iterator_is_advanced(kind):
    items = ITERATORS[kind]()
    assert watched(lambda: items).impure is None
    assert watched(lambda: next(items)).impure is not None


class Lazy:
    @functools.cached_property
    def table(self):
        return [1]


def reseeded():
    np.random.seed(0)
    return np.random.rand()


def on_a_thread():
    thread = threading.Thread(target=int)
    thread.start()
    thread.join()


def holding(value, use):
    return lambda: use(value)


UNKNOWN = {
    "clock": lambda: time.perf_counter(),
    "clock behind a partial": partial(time.time),
    "date": lambda: datetime.datetime.now(),
    "numpy's date": lambda: np.datetime64("now"),
    "process": lambda: os.getpid(),
    "file": lambda: os.path.exists("absent"),
    "open": lambda: open(os.devnull).close(),
    "numpy's file": lambda: np.save(io.BytesIO(), [1]),
    "array to a file": lambda: np.ones(1).tofile(os.devnull),
    "id": lambda: id([]),
    "id of a variable": lambda: (lambda fresh: id(fresh))([]),
    "eval": lambda: eval("1"),
    "globals": lambda: globals()["CALLS"],
    "a function's globals": lambda: bump_global.__globals__["CALLS"],
    "stack": lambda: inspect.currentframe(),
    "frames": lambda: sys._getframe().f_back,
    "imported by name": lambda: importlib.import_module("math"),
    "cache": functools.lru_cache(lambda: [1]),
    "weak dict": holding(weakref.WeakKeyDictionary(), len),
    "buffer": holding(bytearray(1), len),
    "large array": holding(np.zeros(1 << 16), len),
    "many arrays": holding([np.zeros(1 << 12) for _ in range(9)], len),
    "array of objects": holding(np.array([[], None], object), len),
    "hidden function": holding(np.frompyfunc(abs, 1, 1), lambda f: f(1)),
    "lock": holding(threading.Lock(), lambda lock: lock.locked()),
    "generator's state": holding(random.Random(0), lambda rng: rng.getstate()),
    "thread": on_a_thread,
    "any attribute of a module": lambda: getattr(time, "TIME".lower())(),
    "memory": lambda: bn.memory_stats(),
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_the_unknown_is_unproved(kind):
    assert watched(UNKNOWN[kind]).unproved is not None


@pytest.mark.parametrize("kind", [kind for kind in UNKNOWN if kind != "thread"])
def test_the_unknown_is_no_certain_effect(kind):
    assert watched(UNKNOWN[kind]).impure is None


def test_a_draw_from_pytorch():
    torch = pytest.importorskip("torch")
    assert watched(lambda: torch.rand(1)).impure == "it draws from torch"
    assert watched(lambda: torch.ones(1)).impure is None


def test_a_draw_that_ends_where_it_began_is_unproved():
    reseeded()
    assert "state" in watched(reseeded).unproved


def test_a_cached_property_is_proved_once_it_is_filled():
    lazy = Lazy()
    watch = watched(f := lambda: lazy.table)
    assert watch.unproved and not watch.impure
    proved(f)


def test_files_that_burnish_reads_and_writes(tmp_path):
    path = str(tmp_path / "x.safetensors")
    assert watched(lambda: bn.save(path, {"x": bn.ones(1)})).unproved
    assert watched(lambda: bn.load(path)).unproved


def test_nested_watches_each_see_their_part():
    outer_counter, inner_counter = Counter(), Counter()

    def outer():
        with Watch(inner := lambda: inner_counter.count, []) as watch:
            inner()
        bump_attribute(outer_counter)
        return watch

    with Watch(outer, []) as around:
        within = outer()
    assert within.unproved is None and "Counter.count" in around.impure
    assert around.reached(inner_counter) and not within.reached(outer_counter)


def test_watches_on_several_threads_are_apart():
    def work(index):
        counter = Counter()
        f = partial(bump_attribute, counter) if index % 2 else lambda: counter.count
        return watched(f).unproved is not None

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == [False, True] * 20
    assert gc.isenabled()


def test_finalizers_are_not_taken_for_the_function():
    class Garbage:
        def __del__(self):
            bump_global()

    def f():
        return [[[]] for _ in range(5000)]

    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    proved(f)


def test_an_error_leaves_no_hook_behind():
    with pytest.raises(ZeroDivisionError):
        watched(lambda: 1 / 0)
    assert sys.getprofile() is None and gc.isenabled()


def test_a_function_that_removes_the_hook_is_unproved():
    with Watch(int, []) as watch:
        sys.setprofile(None)
    assert "profiler" in watch.unproved


def test_another_hook_still_sees_every_call():
    names = []
    sys.setprofile(hook := lambda frame, *_: names.append(frame.f_code.co_name))
    try:
        watch = watched(bump_global)
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    assert "bump_global" in names and watch.impure


def test_cprofile_goes_on_after_a_watch():
    with cProfile.Profile() as profile:
        watch = watched(bump_global)
        bump_variable()
    assert (
        watch.impure and "bump_variable" in pstats.Stats(profile).get_stats_profile().func_profiles
    )
