"""A GPU finds a bad index after the call has returned, and still ends up where the CPU does."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import burnish as bn
from burnish import _core, nn, optim
from burnish.nn import functional as F

pytestmark = pytest.mark.usefixtures("gpu")

GOOD, BAD = [0, 2, 1, 2], [0, 2, 7, 1]


def training():
    """Weights, an optimizer's slots and count, and batch-norm statistics."""
    with bn.use_device("cpu"):
        bn.random.seed(0)
        model = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))
    model.to(bn.default_device())
    opt = optim.Adam(model, lr=optim.cosine(0.05, 40))
    x = bn.asarray(np.random.default_rng(0).normal(size=(4, 5)), "float32")

    def step(labels):
        loss, grads = bn.value_and_grad(lambda m: F.cross_entropy(m(x), labels))(model)
        opt.update(grads)
        return loss

    return step, lambda: [model.state_dict(), opt.state_dict()]


def of_tensors(body):
    """Makes a case from `body(rows, a, b)`, which assigns to `a` and `b`."""

    def case():
        a, b = bn.arange(6.0).reshape(3, 2) + 1, bn.arange(6.0).reshape(3, 2) * 2
        return lambda rows: body(rows, a, b), lambda: [a.copy(), b.copy()]

    case.__name__ = body.__name__
    return case


def mixed(x):
    """Enough kernels to be worth a graph."""
    for _ in range(4):
        x = x @ bn.asarray([[0.0, 1.0], [1.0, 0.0]])
    return x


@of_tensors
def cache(rows, a, b):
    a[rows] = mixed(b)[:1] + 1
    b.assign(b + 1)


@of_tensors
def cache_before_the_lookup(rows, a, b):
    a[bn.clip(rows[1:3], 0, 1)] = mixed(b)[:1] + 1
    b.assign(b + a[rows].mean())


@of_tensors
def slice_before_the_lookup(rows, a, b):
    a[1] = mixed(b)[0] + 1
    b.assign(b + a[rows].mean())


@of_tensors
def swapped(rows, a, b):
    old = a.copy()
    a.assign(b)
    b.assign(old)
    return mixed(old)[rows]


@of_tensors
def set_from_the_argument(rows, a, b):
    a.assign(bn.broadcast_to(rows[:3, None], (3, 2)).astype("float32"))
    return mixed(b)[rows]


@of_tensors
def scaled_and_scattered(rows, a, b):
    a.assign(a * 0.5)
    a[rows] = mixed(b)[:1]
    a[0] += 1


@of_tensors
def with_a_scan(rows, a, b):
    b.assign(b + 1)
    total, _ = bn.scan(lambda total, row: (total + b[row], None), bn.zeros(2), rows)
    a.assign(mixed(a) + total)


@of_tensors
def before_a_scan(rows, a, b):
    b.assign(b + b[rows].mean())
    a.assign(bn.scan(lambda total, row: (total + row, total), a[0], b)[1])


@of_tensors
def assigned_in_a_scan(rows, a, b):
    def turn(_, row):
        a.assign(a + b[row])
        return None, None

    bn.scan(turn, None, rows)


@of_tensors
def negative_power(rows, a, b):
    b.assign(b + 1)
    a.assign(mixed(a) + (rows ** (2 - rows)).sum())


CASES = [
    *(training, cache, cache_before_the_lookup, slice_before_the_lookup, swapped),
    *(set_from_the_argument, scaled_and_scattered, negative_power),
    *(with_a_scan, before_a_scan, assigned_in_a_scan),
]


def elements(tree):
    return [x.numpy() for x in bn.tree.leaves(tree) if isinstance(x, bn.Tensor)]


def assert_same(found, expected, **tolerances):
    for ours, theirs in zip(elements(found), expected, strict=True):
        assert_allclose(ours, theirs, **({"rtol": 0} | tolerances))


@pytest.mark.parametrize("case", CASES)
def test_a_compiled_step_changes_nothing(case):
    error = bn.ArgumentError if case is negative_power else bn.IndexOutOfRange
    with bn.use_device("cpu"):
        plain, plain_state = case()
    step, state = case()
    step = bn.jit(step)

    # The bad step is the first, a later single launch, or a replay.
    for holds_snapshot, steps in [(False, 0), (False, 1), (True, 0), (False, 6), (True, 5)]:
        for _ in range(steps):
            step(bn.asarray(GOOD))
            with bn.use_device("cpu"):
                plain(bn.asarray(GOOD))
        before, snapshot = elements(state()), holds_snapshot and state()
        with pytest.raises(error):
            for rows in (BAD, GOOD, GOOD):
                step(bn.asarray(rows))
            bn.synchronize()
        assert_same(state(), before)
        if holds_snapshot:
            assert_same(snapshot, before)
        assert_same(state(), elements(plain_state()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", [training, cache])
@pytest.mark.parametrize("keeps_snapshots", [False, True])
def test_a_replayed_graph_changes_nothing(case, keeps_snapshots, gpu):
    if gpu.kind == "metal":
        pytest.skip("Metal has no graphs")
    step, state = case()
    step, kept = bn.jit(step), []

    def call(rows):
        kept.append(keeps_snapshots and state())
        step(bn.asarray(rows))

    for _ in range(8):
        call(GOOD)
    before, replays = elements(state()), _core.counters()["replays"]
    call(BAD)
    step(bn.asarray(GOOD))
    assert _core.counters()["replays"] == replays + 2
    with pytest.raises(bn.IndexOutOfRange):
        bn.synchronize()
    assert_same(state(), before)


@pytest.mark.parametrize(
    "new",
    [lambda x: x, lambda x: 0, bn.ones_like, lambda x: bn.asarray([5, 6, 7, 8]), bn.flip],
    ids=["argument", "number", "fill", "constant", "view"],
)
def test_state_that_takes_a_value_which_no_kernel_computes(new):
    table, last = bn.arange(3.0), bn.arange(4) + 10

    @bn.jit
    def step(rows):
        last.assign(new(rows))
        return table[rows]

    with pytest.raises(bn.IndexOutOfRange):
        step(bn.asarray(BAD)).tolist()
    assert last.tolist() == [10, 11, 12, 13]


def test_state_that_begins_as_a_fill():
    table, total, count = bn.arange(3.0), bn.zeros(4), bn.zeros((), "int64")

    @bn.jit
    def step(rows):
        total.assign(total + table[rows])
        count.assign(count + 1)

    step(bn.asarray(BAD))
    with pytest.raises(bn.IndexOutOfRange):
        bn.synchronize()
    assert (total.tolist(), count.item()) == ([0] * 4, 0)


def test_state_on_the_cpu_in_the_same_step():
    table, count = bn.arange(3.0), bn.asarray([1], device="cpu")

    @bn.jit
    def step(rows):
        count.assign(count + 1)
        table.assign(table + table[rows].sum())

    with pytest.raises(bn.IndexOutOfRange):
        step(bn.asarray(BAD))
        bn.synchronize()
    assert (table.tolist(), count.tolist()) == ([0, 1, 2], [1])
    step(bn.asarray(GOOD))
    assert (table.tolist(), count.tolist()) == ([5, 6, 7], [2])


def test_an_eager_update_changes_nothing():
    step, state = training()
    step(bn.asarray(GOOD))
    # Eager code has moved the batch-norm statistics by then, on the CPU too.
    kept = lambda: [state()[0]["1.weight"], state()[1]]  # noqa: E731
    before = elements(kept())
    with pytest.raises(bn.IndexOutOfRange):
        step(bn.asarray(BAD))
        bn.synchronize()
    assert_same(kept(), before)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, rows: x.assign(x[rows]),
        lambda x, rows: x.__iadd__(x[rows]),
        lambda x, rows: x.__setitem__(np.s_[:], x[rows]),
        lambda x, rows: x.__setitem__(rows, 9),
        lambda x, rows: x.__setitem__((rows % 4,), x[rows]),
    ],
    ids=["assign", "+=", "slice", "bad target", "bad source"],
)
@pytest.mark.parametrize("is_shared", [False, True])
def test_an_eager_write_raises_before_it_writes(write, is_shared):
    x = bn.arange(4.0) + 1
    _snapshot = is_shared and x.copy()
    with pytest.raises(bn.IndexOutOfRange, match="7"):
        write(x, bn.asarray(BAD))
    assert x.tolist() == [1, 2, 3, 4]


@pytest.fixture
def elsewhere():
    """Calls a function on one other thread."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda f: pool.submit(f).result()


def test_another_thread_neither_gets_the_error_nor_takes_it_away(elsewhere):
    table, total = bn.arange(3.0), bn.zeros(4)
    add = bn.jit(lambda rows: total.assign(total + table[rows]))
    picked = table[bn.asarray(BAD)]

    def innocent():
        assert (table * 2).tolist() == [0, 2, 4]
        add(bn.asarray(GOOD))
        bn.synchronize()

    elsewhere(innocent)
    with pytest.raises(bn.IndexOutOfRange):
        picked.tolist()
    assert total.tolist() == GOOD
    bn.synchronize()


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("use", [lambda x: x.tolist(), lambda x: (x + 1).tolist()])
def test_a_thread_that_uses_a_spoiled_result_gets_the_error_too(elsewhere, use, is_first):
    derived = bn.arange(3.0)[bn.asarray(BAD)] * 2
    turns = [lambda: elsewhere(lambda: use(derived)), bn.synchronize]
    for turn in turns if is_first else reversed(turns):
        with pytest.raises(bn.IndexOutOfRange, match="index 7"):
            turn()
    for turn in turns:
        turn()


def test_a_result_that_owes_nothing_to_the_bad_index_is_not_spoiled(elsewhere):
    table = bn.arange(3.0)
    table[bn.asarray(BAD)]
    doubled = table * 2
    with pytest.raises(bn.IndexOutOfRange):
        bn.synchronize()
    assert elsewhere(doubled.tolist) == [0, 2, 4]


def test_threads_that_look_up_at_once_each_get_their_own_errors():
    table = bn.arange(3.0)

    def work(thread):
        for turn in range(12):
            bad = 10 + thread if (thread + turn) % 3 == 0 else None
            try:
                assert table[bn.asarray([1, bad or 2])].tolist() == [1, 2]
                assert bad is None
            except bn.IndexOutOfRange as error:
                assert error.details["index"] == bad

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_batcher_fails_only_the_bad_example():
    model = nn.Embedding(3, 2)
    with bn.serve.Batcher(model, max_batch_size=4) as batcher:
        futures = [batcher.submit(np.array(row)) for row in BAD + GOOD]
    for row, future in zip(BAD + GOOD, futures, strict=True):
        if row == 7:
            with pytest.raises(bn.IndexOutOfRange):
                future.result()
        else:
            assert_array_equal(future.result().numpy(), model.weight.numpy()[row])
