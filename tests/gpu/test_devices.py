"""Moving tensors, mixing devices, device memory, and errors that come late."""

import copy
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import burnish as bn
from burnish import nn, optim
from ops.arrays import BOOL, DTYPES, FLOAT32, ordinary, rng_for
from ops.compare import assert_equal, noting, raises
from ops.layouts import LAYOUTS, lay_out
from ops.modes import in_both_modes

pytestmark = pytest.mark.usefixtures("gpu")
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])


def on_cpu(data):
    return bn.asarray(data, device="cpu")


def test_a_gpu_describes_itself(gpu):
    info = bn.device_info()
    assert info["device"] == gpu and info["name"] and info["memory"] >= 2**27
    assert {bn.bool, bn.int64, bn.float16, bn.bfloat16, bn.float32} <= set(info["dtypes"])
    # Software is listed after the CPU, so that it is never the default.
    assert (bn.devices().index(gpu) > bn.devices().index("cpu")) == info["software"]
    assert f"{gpu}: {info['name']}" in bn.summary()
    assert f"device='{gpu}'" in repr(bn.ones(2))
    with raises(bn.DeviceError, mentions=["bn.devices()"]):
        bn.ones(2, device=f"{gpu.kind}:99")


def test_every_bit_survives_the_trip(gpu):
    for dtype in set(DTYPES) & {np.dtype(d.name) for d in bn.device_info()["dtypes"]}:
        raw = rng_for(dtype).integers(2 if dtype == BOOL else 256, size=37 * 16, dtype=np.uint8)
        x = on_cpu(raw.view(dtype)).to(gpu)
        for part in (np.s_[:], np.s_[1:], np.s_[3:6], np.s_[-1:], np.s_[:0]):
            with noting(dtype, part):
                assert x[part].tobytes() == raw.view(dtype)[part].tobytes()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_move_both_ways(layout, gpu):
    data = ordinary(rng_for(layout.__name__), (3, 4, 5), FLOAT32)
    for source, target in [(gpu, "cpu"), ("cpu", gpu)]:
        with bn.use_device(source):
            array, tensor = lay_out(layout, data)
        assert tensor.to(target).device == target
        assert_equal(tensor.to(target), array)


def test_a_copy_of_several_pieces():
    data = np.arange(70_000_003, dtype=np.int32).astype(np.uint8)
    assert_array_equal(bn.asarray(data)[1:].numpy(), data[1:])


def test_host_operands_join_the_tensor_and_not_the_default(gpu):
    for here, default in [(gpu, "cpu"), ("cpu", gpu)]:
        x, host = bn.ones(3, device=here), np.arange(3, dtype=np.float32)
        with bn.use_device(default):
            results = [host + x, x @ host, bn.where(host > 1, x, 0), bn.concat([host, x])]
            results += [x[[0, 1]], bn.jit(bn.add)(host, x), bn.zeros_like(x), copy.deepcopy(x)]
            x[1:] = host[1:]
        assert {result.device for result in results} == {here}
        assert x.tolist() == [1, 1, 2]


@eager_and_jit
@pytest.mark.parametrize(
    "mix",
    [
        lambda a, b: a + b,
        lambda a, b: a @ b,
        lambda a, b: bn.stack([a, b]),
        lambda a, b: bn.where(a > 0, b, 0),
        lambda a, b: a[b.astype("int64")],
        lambda a, b: a.assign(b),
        lambda a, b: a.__setitem__(0, b[0]),
        lambda a, b: nn.functional.linear(a, b),
        lambda a, b: a[:0] * b[:0],
    ],
)
def test_tensors_on_two_devices_are_refused(mix, wrap, gpu):
    a, b = bn.zeros((2, 2)), bn.ones((2, 2), device="cpu")
    for pair in [(a, b), (b, a)]:
        with raises(bn.DeviceError, mentions=[str(gpu), "cpu", "`to`"]):
            wrap(mix)(*pair)
    assert (a.sum().item(), b.sum().item()) == (0, 4)


@eager_and_jit
def test_gradients_and_state_cross_devices(wrap, gpu):
    near, far, total = on_cpu([1.0, 2.0]), bn.asarray([3.0, 4.0]), on_cpu(0.0)

    @wrap
    def step():
        loss, grads = bn.value_and_grad(
            lambda a, b: ((a * a).to(gpu) * b).to("cpu").sum(), argnums=(0, 1)
        )(near, far)
        total.assign(total + loss)
        far.assign(far + 1)
        return grads

    for turn in range(4):
        first, second = step()
        assert (first.device, second.device) == ("cpu", gpu)
        assert (first.tolist(), second.tolist()) == ([6 + 2 * turn, 16 + 4 * turn], [1, 4])
    assert total.item() == 19 + 24 + 29 + 34


@eager_and_jit
def test_a_model_moves_in_the_middle_of_training(wrap, gpu):
    x, y = rng_for().normal(size=(8, 5)).astype(np.float32), np.arange(8) % 3

    def losses(devices):
        bn.random.seed(0)
        model = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.2), nn.Linear(7, 3))
        opt = optim.Adam(model, lr=optim.cosine(0.1, 9))

        @wrap
        def step(x, y):
            loss, grads = bn.value_and_grad(lambda m: nn.functional.cross_entropy(m(x), y))(model)
            opt.update(grads)
            return loss

        found = []
        for device in devices:
            model.to(device)
            found.append(step(bn.asarray(x, device=device), y))
            assert found[-1].device == device
        return [loss.item() for loss in found]

    with bn.use_device("cpu"):
        assert_allclose(losses(["cpu"] * 2 + [gpu] * 4 + ["cpu"] * 2), losses(["cpu"] * 8), 1e-5)


def test_stored_tensors_name_no_device(gpu, tmp_path):
    x = bn.arange(6.0).reshape(2, 3).T
    bn.save(tmp_path / "x", {"x": x})
    for default in (gpu, "cpu"):
        with bn.use_device(default):
            for loaded in (bn.load(tmp_path / "x")["x"], pickle.loads(pickle.dumps(x))):
                assert (loaded.device, loaded.tolist()) == (default, [[0, 3], [1, 4], [2, 5]])


@in_both_modes
def test_one_seed_gives_the_numbers_of_the_cpu(run, gpu):
    def draw(device):
        source = bn.random.Generator(7)
        return run(
            lambda: [
                source.uniform((3, 700), device=device),
                source.integers(999, low=-5, high=2**40, device=device),
                source.bernoulli(999, p=0.3, device=device),
                source.normal(999, device=device),
            ]
        )

    (*exact, normal), (*expected, expected_normal) = draw(gpu), draw("cpu")
    for ours, theirs in zip(exact, expected, strict=True):
        assert (ours.device, ours.tobytes()) == (gpu, theirs.tobytes())
    assert_allclose(normal.numpy(), expected_normal.numpy(), rtol=1e-6, atol=1e-6)


def test_products_are_float32_unless_less_is_asked_for(gpu):
    # TF32, which NVIDIA's cards after Turing have, drops the last term of each factor.
    a, b = np.full((128, 64), 1 + 2.0**-14, np.float32), np.ones((64, 64), np.float32)

    def convolve(a, b):
        return nn.functional.conv2d(a.T[None, :, None], b[..., None, None])

    rough = gpu.kind == "cuda" and not re.search("T4|RTX 20|GTX 16", bn.device_info()["name"])
    for product, name in [(bn.matmul, "matmul"), (convolve, "conv")]:
        compiled = bn.jit(product)
        for setting in ("highest", "tf32", "highest"):
            expected = 64 if rough and setting == "tf32" else 64 + 2.0**-8
            with bn.precision(**{name: setting}), noting(name, setting):
                assert set(product(bn.asarray(a), b).numpy().flat) == {expected}
                assert set(compiled(a, b).numpy().flat) == {expected}
    with bn.precision():
        assert set(bn.matmul(a, b).numpy().flat) == {64 + 2.0**-8}


def test_memory_is_counted_reused_and_given_back(no_old_garbage):
    bn.empty_cache()
    before, size = bn.memory_stats(), 2**24
    x = bn.ones(size, "uint8")
    during = bn.memory_stats()
    assert during["peak"] >= during["in_use"] == before["in_use"] + size
    x.free()
    assert bn.memory_stats() == during | {"in_use": before["in_use"]}
    bn.ones(size, "uint8")
    assert bn.memory_stats()["reserved"] == during["reserved"]
    bn.empty_cache()
    assert bn.memory_stats()["reserved"] == before["reserved"]


def test_a_step_that_cannot_fit_changes_nothing():
    count, memory = bn.zeros(()), bn.device_info()["memory"]

    @bn.jit
    def step(x, n):
        count.assign(count + 1)
        return bn.broadcast_to(x, (n,)) + 1

    with raises(bn.OutOfMemory, mentions=["smaller"]):
        step(bn.ones(1), memory // 4 + 1)
    assert (step(bn.ones(1), 2).tolist(), count.item()) == ([2, 2], 1)


@pytest.mark.parametrize("read", ["synchronize", "another tensor", "to", "save"])
def test_a_bad_index_is_raised_once_by_the_next_read(read, tmp_path):
    table, other = bn.arange(5.0), bn.ones(1)
    read = {
        "synchronize": bn.synchronize,
        "another tensor": other.item,
        "to": lambda: other.to("cpu"),
        "save": lambda: bn.save(tmp_path / "x", {"x": other}),
    }[read]
    bn.take(table, [1, 2**40])
    bn.take(table, [-6])
    with pytest.raises(bn.IndexOutOfRange) as caught:
        read()
    assert (caught.value.op, caught.value.details) == ("take", {"index": 2**40, "size": 5})
    assert not list(tmp_path.iterdir())
    read()


@pytest.mark.parametrize("count", [3, 300], ids=["in order", "atomic"])
def test_a_bad_index_touches_no_neighbour(count):
    whole = bn.arange(1.0, 13.0)
    # The trial of atomics reads from the device, after which the next call would raise.
    bn.grad(lambda x: x[np.zeros(count, int)].sum())(whole)
    for bad in (4, -5, 2**32, -(2**63)):
        indices = np.array([bad] + [1] * (count - 1))
        picked = whole[4:8][indices]
        gradient = bn.grad(lambda x, indices=indices: x[4:8][indices].sum())(whole)
        with pytest.raises(bn.IndexOutOfRange, match=str(bad)):
            bn.synchronize()
        assert picked.tolist() == [0] + [6] * (count - 1)
        assert gradient.tolist() == [0] * 5 + [count - 1] + [0] * 6
