"""Weights that stay packed: no result depends on it, and every write is seen."""

import concurrent.futures
import multiprocessing
import sys

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from cpu.common import thread_count
from ops.arrays import BFLOAT16, FLOAT32, FLOAT64, cast, ordinary, rng_for, whole
from ops.compare import assert_equal, noting, raises
from ops.modes import eagerly, jit

F = nn.functional
ENTRIES = whole(-3, 3)
# More reads than it takes for the packed form to be kept, and then used.
READS = 8

# The function, and the shapes of its input and its weight.
PRODUCTS = {
    "ragged": (bn.matmul, (67, 131), (131, 75)),
    "linear": (F.linear, (67, 131), (75, 131)),
    "few rows": (F.linear, (11, 131), (275, 131)),
    "deep": (F.linear, (41, 1301), (37, 1301)),
    "in slices": (bn.matmul, (19, 9001), (9001, 21)),
    "wide": (F.linear, (71, 33), (1101, 33)),
    "batched": (lambda x, w: x @ w.mT, (3, 2, 41, 35), (3, 2, 37, 35)),
    "broadcast": (lambda x, w: x @ w.mT, (3, 2, 41, 35), (3, 1, 37, 35)),
    "reversed": (lambda x, w: x @ w[::-1, ::-2], (41, 35), (35, 91)),
    "strided convolution": (lambda x, w: F.conv2d(x, w, stride=2), (2, 19, 15, 17), (37, 19, 3, 3)),
    "grouped": (lambda x, w: F.conv2d(x, w, groups=3), (2, 27, 9, 11), (57, 9, 3, 3)),
    "phases": (lambda x, w: F.conv_transpose2d(x, w, stride=3), (2, 19, 7, 9), (19, 21, 4, 5)),
    "winograd": (F.conv2d, (2, 35, 15, 17), (37, 35, 3, 3)),
    "winograd both ways": (
        lambda x, w: F.conv_transpose2d(F.conv2d(x, w), w),
        (2, 32, 18, 18),
        (32, 32, 3, 3),
    ),
    "winograd in groups": (F.conv2d, (1, 259, 10, 14), (261, 259, 3, 3)),
}


def kept_bytes():
    """What is reserved beside the tensors, which `empty_cache` would also free."""
    stats = bn.memory_stats()
    return stats["reserved"] - stats["in_use"]


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_call_gives_the_bits_of_the_first(name, dtype):
    function, *shapes = PRODUCTS[name]
    arrays = [ordinary(rng_for(name, shape), shape, dtype) for shape in shapes]
    for call in function, jit(function):
        x, weight = map(bn.asarray, arrays)
        first = call(x, weight).numpy()
        for count in [2] * 5 + [1, 3, 2]:
            with thread_count(count), noting(count):
                assert_equal(call(x, weight), first)
        weight *= -2
        assert_equal(call(x, weight), first * (4 if name == "winograd both ways" else -2), dtype)


def test_views_of_one_buffer_have_forms_of_their_own():
    rng = rng_for("views")
    x, array = ENTRIES(rng, (41, 48), FLOAT32), ENTRIES(rng, (2, 96, 96), FLOAT32)
    base = bn.asarray(array)
    views = [
        lambda w: w[0, :48, :48],
        lambda w: w[1, :48, :48],
        lambda w: w[0, 1:49, :48],
        lambda w: w[0, :48, :48].T,
        lambda w: w[0, :48, :47],
        lambda w: w[0, ::2, :48],
        lambda w: w[0, :48, ::2],
        lambda w: w[:, :48, :48],
        *(lambda w, at=at: w[1, at : at + 48].T[:48] for at in range(12)),
    ]
    compiled = [jit(lambda x, w, view=view: x @ view(w)) for view in views]
    for _ in range(3):
        for at, view in enumerate(views):
            with noting(at):
                assert_equal(x @ view(base), x @ view(array))
                assert_equal(eagerly(compiled[at], x, base), x @ view(array))


def layer_step(optimizer, layer, x):
    optimizer.update(bn.grad(lambda layer: layer(x).sum())(layer))


def put_rows(layer):
    layer.weight[[3, 30]] = 5


def put_element(layer):
    layer.weight[7, 9] = 5


def put_by_mask(layer):
    layer.weight[layer.weight > 2] = -3


def add_in_place(layer):
    layer.weight += 1


def in_a_loop(layer):
    bn.scan(lambda _, by: (0, layer.weight.assign(layer.weight + by)), 0, bn.ones(3))


def in_a_branch(layer):
    def write():
        layer.weight.assign(layer.weight + 1)

    bn.jit(lambda flag: bn.cond(flag, write, lambda: None))(bn.asarray(True))


ONES = np.ones((1, 35), FLOAT32)
WRITES = {
    "rows": put_rows,
    "an element": put_element,
    "a mask": put_by_mask,
    "+=": add_in_place,
    "assign": lambda layer: layer.weight.assign(layer.weight[::-1] + 1),
    "assign an array": lambda layer: layer.weight.assign(layer.weight.numpy() + 1),
    "put": lambda layer: bn.put(layer.weight, [3, 300], [5.0, 6.0]),
    "load_state_dict": lambda layer: layer.load_state_dict({"weight": layer.weight.numpy() + 1}),
    "an optimizer": lambda layer: layer_step(bn.optim.SGD(layer, lr=1.0), layer, ONES),
    "a compiled optimizer": lambda layer: bn.jit(layer_step)(
        bn.optim.SGD(layer, lr=1.0, momentum=0.5), layer, ONES
    ),
    "compiled rows": lambda layer: bn.jit(put_rows)(layer),
    "compiled +=": lambda layer: bn.jit(add_in_place)(layer),
    "a loop": in_a_loop,
    "a branch": in_a_branch,
}


class Reader:
    """A layer, whose products are compared with those of NumPy by what its weight holds now."""

    def __init__(self, weight=None):
        rng = rng_for("reader")
        self.x, self.layer = ENTRIES(rng, (67, 35), FLOAT32), nn.Linear(35, 37, bias=False)
        self.layer.weight.assign(ENTRIES(rng, (37, 35), FLOAT32))
        self.weight = self.layer.weight if weight is None else weight
        self.compiled = bn.jit(lambda x: F.linear(x, self.weight))

    def read(self):
        expected = self.x @ np.array(self.weight.tolist(), FLOAT32).T
        for _ in range(READS // 2):
            assert_equal(F.linear(self.x, self.weight), expected)
            assert_equal(self.compiled(self.x), expected)
        return expected


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen(write):
    reader = Reader()
    before = reader.read()
    WRITES[write](reader.layer)
    assert not np.array_equal(reader.read(), before)


def test_a_step_that_fails_after_it_has_written_and_read_a_weight():
    reader = Reader()

    @bn.jit
    def step(x, rows):
        reader.weight[[1, 2]] = reader.weight[[3, 4]] + 1
        total = sum(F.linear(x + at, reader.weight) for at in range(READS))
        return total[rows + total[0, 0].astype(bn.int64) * 0]

    step(reader.x, np.array([0]))
    reader.weight[[1, 2]] = 0
    before = reader.read()
    with raises(IndexError):
        step(reader.x, np.array([99]))
    assert np.array_equal(reader.read(), before)


def test_a_loop_that_changes_its_carried_factor_and_takes_rows_of_a_sequence():
    rng = rng_for("loop")
    x, first = ENTRIES(rng, (READS, 41, 35), FLOAT32), ENTRIES(rng, (37, 35), FLOAT32)
    steps = ENTRIES(rng, (20, 37, 35), FLOAT32)

    def turn(weight, step):
        return weight + step, sum(each @ weight.T + each @ step.T for each in bn.asarray(x))

    expected = x.sum(0) @ (first + steps.cumsum(0)).swapaxes(1, 2)
    for loop in bn.scan, bn.jit(bn.scan), bn.scan:
        assert_equal(loop(turn, bn.asarray(first), bn.asarray(steps))[1], expected)


def test_memory_that_is_used_again_for_another_weight():
    x, rng = np.ones((41, 35), FLOAT32), rng_for("again")
    for _ in range(4):
        array = ENTRIES(rng, (37, 35), FLOAT32)
        weight = bn.asarray(array)
        for _ in range(READS):
            assert_equal(F.linear(x, weight), x @ array.T)
        del weight


@pytest.mark.parametrize("is_packed_first", [False, True])
def test_a_write_by_pytorch_through_dlpack(is_packed_first):
    reader = Reader(bn.asarray(ENTRIES(rng_for(), (37, 35), FLOAT32)))
    if is_packed_first:
        reader.read()
    lent = torch.from_dlpack(reader.weight)
    before = reader.read()
    lent += 1
    assert not np.array_equal(reader.read(), before)


def test_a_write_by_the_owner_of_borrowed_memory():
    array = ENTRIES(rng_for(), (37, 35), FLOAT32)
    reader = Reader(bn.asarray(array, copy=False))
    before = reader.read()
    array += 1
    assert not np.array_equal(reader.read(), before)


def test_threads_read_a_weight_that_another_writes():
    x, weight = bn.ones((41, 35)), bn.zeros((37, 35))

    def read(_):
        seen = [np.unique(F.linear(x, weight).numpy()).item() for _ in range(200)]
        assert seen == sorted(seen)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read, at) for at in range(3)]
        for count in range(1, 31):
            weight += 1
            for _ in range(READS):
                assert_equal(F.linear(x, weight), np.full((41, 37), 35 * count, FLOAT32))
        for each in readers:
            each.result()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_forms_of_its_own():
    reader = Reader()
    before = reader.read()

    def in_child():
        assert np.array_equal(reader.read(), before)
        add_in_place(reader.layer)
        assert not np.array_equal(reader.read(), before)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0 and np.array_equal(reader.read(), before)


@pytest.mark.parametrize("name", ["wide", "strided convolution", "winograd"])
@pytest.mark.parametrize("ending", ["write", "free", "empty_cache"])
def test_a_kept_form_is_reserved_until_its_end(name, ending, no_old_garbage):
    function, *shapes = PRODUCTS[name]
    x, weight = (bn.asarray(cast(np.ones(shape), FLOAT32)) for shape in shapes)
    size = weight.nbytes
    bn.empty_cache()
    function(x, weight)
    in_use, spare = bn.memory_stats()["in_use"], kept_bytes()
    for _ in range(READS):
        function(x, weight)
    assert bn.memory_stats()["in_use"] == in_use
    assert kept_bytes() >= spare + size

    reserved = bn.memory_stats()["reserved"]
    {"write": lambda: bn.put(weight, 0, 2.0), "free": weight.free, "empty_cache": bn.empty_cache}[
        ending
    ]()
    assert bn.memory_stats()["reserved"] < reserved - size / 2


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("rows", [1, 4, 8, 9, 16, 17, 32, 47])
def test_a_small_batch_keeps_its_bits_when_it_turns_to_the_packed_weight(rows, dtype):
    for columns, depth in (67, 33), (275, 131), (131, 1301), (70, 4501):
        shapes = (rows, depth), (columns, depth), (columns,)
        arrays = [ordinary(rng_for(shape), shape, dtype) for shape in shapes]
        for call in F.linear, jit(lambda *inputs: bn.relu(F.linear(*inputs)) * 3):
            tensors = [bn.asarray(array) for array in arrays]
            first = call(*tensors).numpy()
            for _ in range(READS):
                with noting(shapes):
                    assert_equal(call(*tensors), first)
