"""The collectives against NumPy. Each rank can work out what all the others hold."""

import dataclasses
import os
import threading
import warnings
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

import burnish as bn
from burnish import distributed as dist
from burnish import nn
from burnish.distributed import _buckets, _link, _world
from distributed.launch import run_checks

RANK, SIZE = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]


def values(rank, dtype, shape=(3, 5)):
    rng = np.random.default_rng([rank, *shape])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x = rng.normal(size=shape)
    if dtype.startswith("complex"):
        x = x + 1j * rng.normal(size=shape)
    kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    return np.asarray(x > 0 if dtype == "bool" else x).astype(kind)


def everyones(dtype, shape=(3, 5)):
    return np.stack([values(rank, dtype, shape) for rank in range(SIZE)])


def in_order(terms):
    """NumPy's own sum may pair its terms."""
    total = terms[0]
    for term in terms[1:]:
        total = total + term
    return np.asarray(total)


def assert_same(got, expected):
    assert (got.dtype.name, got.shape) == (expected.dtype.name, expected.shape)
    assert got.tobytes() == expected.tobytes(), (got, expected)


@contextmanager
def set_to(module, **settings):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setattr(module, name, value)
        yield


def check_init():
    with pytest.raises(bn.DeviceError, match=r"PMI_SIZE=.*call bn.distributed.init\(\) first"):
        dist.rank()
    with pytest.MonkeyPatch.context() as patch:
        # As under a launcher that Burnish does not know.
        patch.delenv("PMI_SIZE")
        early = bn.jit(lambda x: dist.all_reduce(x, "sum"))
        assert early(bn.ones(())).item() == 1
    bn.set_num_threads(8)
    dist.init()
    dist.init()
    assert (dist.rank(), dist.local_rank(), dist.world_size()) == (RANK, RANK, SIZE)
    assert bn.get_num_threads() == 8 // SIZE
    bn.set_num_threads(1)
    assert early(bn.ones(())).item() == SIZE


def check_moving_every_dtype():
    tree = {dtype: bn.asarray(values(RANK, dtype)) for dtype in DTYPES}
    for wrap in (lambda f: f, bn.jit):
        gathered = wrap(dist.all_gather)(tree)
        received = wrap(dist.broadcast)(tree, SIZE - 1)
        for dtype in DTYPES:
            assert_same(gathered[dtype], everyones(dtype))
            assert_same(received[dtype], values(SIZE - 1, dtype))


def check_reducing_every_dtype():
    tree = {dtype: bn.asarray(values(RANK, dtype)) for dtype in DTYPES}
    real = {dtype: x for dtype, x in tree.items() if x.dtype.kind != "c"}
    for reduce in (dist.all_reduce, bn.jit(dist.all_reduce)):
        sums, means = reduce(tree, "sum"), reduce(tree)
        for dtype, x in tree.items():
            terms = everyones(dtype)
            assert (sums[dtype].dtype, means[dtype].dtype) == (x.sum().dtype, x.mean().dtype)
            if x.dtype.kind in "biu":
                assert_same(sums[dtype], terms.sum(0))
                terms = terms.astype(np.float32)
            elif x.dtype.itemsize == 2:
                assert_same(sums[dtype], in_order(terms.astype(np.float32)).astype(terms.dtype))
            else:
                assert_same(sums[dtype], in_order(terms))
            wide = terms.astype(np.complex128)
            error = abs(means[dtype].numpy().astype(np.complex128) - wide.mean(0))
            assert (error <= 2 * bn.finfo(means[dtype].dtype).eps * abs(wide).max(0)).all(), dtype
        for op in ("min", "max"):
            for dtype, found in reduce(real, op).items():
                assert_same(found, getattr(everyones(dtype), op)(0))


def check_special_values():
    x = bn.asarray([np.nan if RANK == 1 else 0, np.inf, 3e38, 1])
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(dist.all_reduce(x, "sum"), [np.nan, np.inf, np.inf, SIZE])
    for op in ("min", "max"):
        assert np.isnan(dist.all_reduce(x, op).numpy()).tolist() == [True, False, False, False]
    assert dist.all_reduce(bn.asarray(60000, bn.float16)).item() == 60000


def check_trees_and_layouts():
    @dataclasses.dataclass
    class Pair:
        left: object
        right: object

    x = bn.asarray(values(RANK, "float32"))
    odd = [x.T, x[::-1, ::2], bn.broadcast_to(x[0], (2, 5)), bn.zeros((0, 2))]
    total = dist.all_reduce(Pair({"odd": odd, "none": None}, (RANK, np.ones(2))), "sum")
    whole = in_order(everyones("float32"))
    expected = [whole.T, whole[::-1, ::2], whole[[0, 0]], np.zeros((0, 2), np.float32)]
    for got, wanted in zip(total.left["odd"], expected, strict=True):
        assert_same(got, wanted)
    assert total.left["none"] is None and total.right[0].item() == sum(range(SIZE))
    assert_same(total.right[1], np.full(2, float(SIZE)))
    assert_same(x, values(RANK, "float32"))
    assert dist.all_reduce({}) == {} and dist.all_gather(bn.zeros((0, 2))).shape == (SIZE, 0, 2)

    layer = nn.Linear(2, 1)
    grads = dist.all_reduce(bn.grad(lambda m: m(bn.full(2, float(RANK))).sum())(layer), "sum")
    assert grads[layer.weight].tolist() == [[sum(range(SIZE))] * 2]
    # The handles then have other numbers on each rank.
    [bn.ones(1, bn.float32) for _ in range(RANK)]
    w = bn.asarray([1.0], requires_grad=True)
    assert dist.all_reduce((w * RANK).sum().backward(), "max")[w].item() == SIZE - 1


def check_sizes_on_both_sides_of_every_limit():
    with set_to(_link, PIECE_BYTES=4000, GATHERED_BYTES=SIZE * 8):
        for length in (1, 2, 3, 5, 999, 1000, 1001, 2503):
            x, terms = values(RANK, "float32", (length,)), everyones("float32", (length,))
            assert_same(dist.all_reduce(x, "sum"), in_order(terms))
            assert_same(dist.all_reduce(x, "max"), terms.max(0))
            assert_same(dist.all_gather(x), terms)
            assert_same(dist.broadcast(x, root=1), terms[1])
    shape = (_link.PIECE_BYTES // 4 + 7,)
    ramp = np.arange(*shape, dtype=np.float32) % 1000
    assert_same(dist.all_reduce(ramp + RANK, "sum"), SIZE * ramp + sum(range(SIZE)))


def check_replays_keep_order_and_results():
    @bn.jit
    def step(x):
        dist.barrier()
        dist.all_reduce(x[:1])
        return dist.all_reduce(x, "sum"), dist.all_reduce(x, "max")

    def as_written(x):
        dist.barrier()
        dist.all_reduce(x[:1])
        return dist.all_reduce(x, "sum"), dist.all_reduce(x, "max")

    # Were an unused collective dropped, or two swapped, the eager ranks would disagree.
    results = [(as_written if RANK else step)(bn.full(2, i + RANK)) for i in range(5)]
    for i, (total, most) in enumerate(results):
        assert (total[0].item(), most[0].item()) == (SIZE * i + sum(range(SIZE)), i + SIZE - 1)


def check_loops_and_branches():
    def body(carry, x):
        return carry + dist.all_reduce(x, "sum"), None

    def program(xs, flag):
        total = bn.scan(body, bn.zeros(()), xs)[0]
        return bn.cond(flag, lambda: dist.all_reduce(total, "sum"), lambda: total)

    xs, once = bn.arange(3.0) * RANK, 3 * sum(range(SIZE))
    for run in (program, bn.jit(program)):
        assert [run(xs, bn.asarray(flag)).item() for flag in (False, True)] == [once, once * SIZE]
    doubled = bn.while_loop(lambda x: x < 20, lambda x: dist.all_reduce(x, "sum"), bn.ones(()))
    assert doubled.item() == {2: 32, 3: 27, 4: 64}[SIZE]
    with pytest.raises(bn.TraceError, match="all_reduce"):
        bn.grad(lambda x: dist.all_reduce(x).sum())(xs)
    with pytest.raises(bn.TraceError, match="all_gather"):
        bn.vmap(dist.all_gather)(xs)


def check_buckets_travel_during_the_backward_pass():
    bn.random.seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)))
    gradient = bn.grad(lambda model, x: model(x).sum())
    inputs = everyones("float32", (8, 16))
    link, threads = _world.joined().link, []

    def reduce(*arguments):
        threads.append(threading.current_thread() is threading.main_thread())
        return _link.Link.reduce(link, *arguments)

    with set_to(_buckets, BUCKET_BYTES=1024), set_to(link, reduce=reduce):
        step = bn.jit(lambda x: dist.all_reduce(gradient(model, x), "sum"))
        results = [step(inputs[RANK]) for _ in range(3)]
        plan = step.explain(inputs[RANK])
    assert threads == [False, False, False, True] * 3
    *before_each, after = plan.split("all_reduce")
    assert len(before_each) == 4 and all("matmul" in part for part in before_each), plan
    assert "matmul" not in after, plan
    for name, expected in gradient(model, bn.asarray(inputs.reshape(-1, 16))).items():
        for result in results:
            np.testing.assert_allclose(result[name], expected, rtol=0, atol=1e-5 * SIZE)


def check_every_rank_names_a_disagreement():
    last = SIZE - 1
    differs, x = last == RANK, bn.ones(3)

    def refused(kind, text, call):
        with pytest.raises(kind, match=text):
            call()
        assert dist.all_reduce(1, "sum").item() == SIZE

    for wrap in (lambda f: f, bn.jit):
        text = rf"'a.1' is float32\(3,\) on rank 0 and float32\(4,\) on rank {last}"
        tree = {"a": [x, bn.ones(3 + differs)]}
        refused(bn.ShapeError, text, lambda: wrap(dist.all_reduce)(tree))  # noqa: B023
    text = rf"all_gather: .*the tensor is float32\(3,\) on rank 0 and int32\(3,\) on rank {last}"
    refused(bn.DTypeError, text, lambda: dist.all_gather(x.astype(bn.int32) if differs else x))
    text = r"'b' is absent on rank 0 and float32"
    refused(bn.ArgumentError, text, lambda: dist.all_reduce({"a": x, "b": x if differs else None}))
    text = f"rank 0 has 'a' at the place where rank {last} has 'b'"
    swapped = dict.fromkeys("ba" if differs else "ab", x)
    refused(bn.ArgumentError, text, lambda: dist.all_reduce(swapped))
    text = f"rank 0 is in all_reduce with op='sum', but rank {last} is in all_reduce with op='max'"
    refused(bn.ArgumentError, text, lambda: dist.all_reduce(x, "max" if differs else "sum"))
    text = f"from rank 0, but rank {last} is in broadcast from rank 1"
    refused(bn.ArgumentError, text, lambda: dist.broadcast(x, int(differs)))
    text = f"rank {last} is in barrier"
    refused(bn.ArgumentError, text, lambda: dist.barrier() if differs else dist.all_gather(x))
    with set_to(_buckets, BUCKET_BYTES=8):
        many = [x] * (2 if differs else 5)
        refused(bn.ArgumentError, "'2' is float32", lambda: bn.jit(dist.all_reduce)(many))


def check_a_gradient_is_unreached_only_if_it_is_on_every_rank():
    heads = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))

    def averaged(x):
        # The second head is reached on the other ranks, with a gradient of zero.
        return dist.all_reduce(bn.grad(lambda m: (RANK == 0) * m[min(RANK, 1)](x).sum())(heads))

    compiled = bn.jit(averaged)
    for run in (averaged, compiled, compiled, compiled):
        grads = run(bn.ones(1))
        assert grads.unreached == ["2.weight"]
        assert grads["0.weight"].item() == pytest.approx(1 / SIZE)
    own = bn.grad(lambda m: m[min(RANK, 1)](bn.ones(1)).sum())(heads)
    assert dist.broadcast(own, 1).unreached == ["0.weight", "2.weight"]
    assert dist.all_reduce(own, "min").unreached == dist.all_gather(own).unreached == ["2.weight"]
    plain = dist.all_reduce(dict(own) if RANK else own)
    assert RANK or plain.unreached == []


def check_a_forked_child_is_no_rank():
    if (child := os.fork()) == 0:
        try:
            dist.barrier()
        except bn.DeviceError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


if __name__ == "__main__":
    run_checks(globals())
