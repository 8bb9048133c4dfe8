"""The paths of devices that reset under long work, or that lack float atomics or wide addresses."""

import os
import sys

import pytest

from gpu.process import run

pytestmark = pytest.mark.vulkan


def on_vulkan(script, limits):
    path = os.pathsep.join(sys.path)
    run(script, BURNISH_DEVICE="vulkan", BURNISH_GPU_LIMITS=limits, PYTHONPATH=path)


@pytest.mark.parametrize("limits", ["short-submissions", "short-submissions,wide"])
def test_each_kind_of_kernel_is_right_when_it_is_launched_in_parts(limits):
    script = """
        from burnish.nn import functional as F

        rng = np.random.default_rng(0)
        x = rng.normal(size=(130, 160)).astype(np.float32)
        rows = rng.integers(130, size=300)
        image = lambda x: x.reshape(2, 4, 50, 52)
        attend = lambda x: F.scaled_dot_product_attention(x, x, x)
        slope = lambda f: bn.grad(lambda x: (f(x) ** 2).sum())

        def put(x, rows):
            x = x.copy()
            x[rows] = x[np.arange(len(rows)) % 7]
            return x

        def quantized(x):
            layer = nn.Linear(160, 130, bias=False)
            layer.weight.assign(x)
            return bn.quantize(layer, "q8_0")(x)

        kinds = {
            "map": lambda x: x.T * 2 + 1,
            "several maps": bn.jit(lambda x: (x[1:] + 1, x[:, 1:] * 2)),
            "rows": lambda x: F.softmax(x, -1),
            "columns": lambda x: x.sum(axis=0),
            "one long sum": lambda x: bn.abs(x).sum(),
            "matmul": lambda x: x @ x.T,
        }
        if "wide" not in os.environ["BURNISH_GPU_LIMITS"]:
            kinds |= {
                "deep matmul": lambda x: x.reshape(4, -1) @ x.reshape(4, -1).T,
                "convolution": slope(lambda x: F.conv2d(image(x), image(x)[..., :3, :3])),
                "pooling": slope(lambda x: F.max_pool2d(image(x), 3, 2)),
                "attention": slope(lambda x: attend(x.reshape(2, 2, 130, 40))),
                "scatter that adds": slope(lambda x: x[rows]),
                "scatter that puts": lambda x: [put(x, rows), put(x, np.arange(60) * 2)],
                "running sum": lambda x: bn.cumsum(x.reshape(-1), 0),
                "sort": lambda x: bn.sort(x.reshape(-1)),
                "quantized": quantized,
            }
        for kind, f in kinds.items():
            before = _core.counters()["submissions"]
            found = bn.tree.leaves(f(bn.asarray(x)))
            bn.synchronize()
            assert _core.counters()["submissions"] > before + 1, kind
            with bn.use_device("cpu"), bn.precision(quantized="exact"):
                expected = bn.tree.leaves(f(bn.asarray(x)))
            for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
                bound = 1e-4 * np.abs(theirs).max()
                np.testing.assert_allclose(ours.numpy(), theirs, rtol=0, atol=bound, err_msg=kind)
    """
    on_vulkan(script, limits)


def test_sums_without_float_atomics_are_still_made_in_one_launch():
    script = """
        rows = np.arange(40_000) % 7
        for dtype in {bn.float32, bn.float64} & set(bn.device_info()["dtypes"]):
            x, stored = bn.ones(9, dtype), bn.asarray(rows)
            count = bn.jit(bn.grad(lambda x, rows: x[rows].sum()))
            before = _core.counters()["launches"]
            assert count(x, stored).tolist() == np.bincount(rows, minlength=9).tolist()
            # Two more are fills. Taken in order, these indices would need three.
            assert _core.counters()["launches"] - before == 3
            assert bn.device_info()["fast_paths"][f"atomics ({dtype.name})"] is None
    """
    on_vulkan(script, "no-float-atomics")


def test_bytes_beyond_a_signed_index_are_refused():
    script = """
        with pytest.raises(bn.OutOfMemory, match=r"spans 2147483\\d+ elements.*smaller slices"):
            bn.jit(lambda x: bn.broadcast_to(x, (2**31 + 8,)) + 1)(bn.ones(1, "uint8"))
        assert (bn.ones(3, "uint8") + 1).tolist() == [2, 2, 2]
    """
    on_vulkan(script, "narrow-addresses")


def test_tensor_cores_where_the_driver_chooses_the_size_of_a_subgroup():
    script = """
        import contextlib
        from gpu import products

        products.check_matmul("float16", (70, 45, 75))
        shape = 1, 1, 70, 32
        products.check_attention("float16", contextlib.nullcontext, shape, shape, causal=True)
        paths = bn.device_info()["fast_paths"]
        assert paths["tensor cores (float16)"] is None
        assert paths["attention on tensor cores (float16)"] is None
    """
    on_vulkan(script, "varying-subgroups")


def test_kernels_are_evicted_and_come_back_from_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE_DIR", str(tmp_path))
    script = """
        a = np.arange(1, 5, dtype="f")
        names = ["negative", "sqrt", "square", "floor", "ceil", "abs"]
        x, step = bn.asarray(a), bn.jit(lambda x: x @ x * x @ x * x)
        for turn in range(4):
            before = _core.counters()
            for name in names:
                np.testing.assert_allclose(getattr(bn, name)(x), getattr(np, name)(a), rtol=1e-6)
            assert step(x).tolist() == (900 * a).tolist()
        after = _core.counters()
        assert after["compiled"] == before["compiled"] and after["from_disk"] > before["from_disk"]
    """
    on_vulkan(script, "few-kernels")
