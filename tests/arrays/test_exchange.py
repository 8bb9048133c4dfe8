"""DLPack both ways, with NumPy, PyTorch and JAX."""

import gc
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import burnish as bn
from ops.arrays import BFLOAT16, DTYPES, special_values
from ops.compare import assert_equal, raises

VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[1:, ::2],
    "column": lambda x: x[:, 2],
    "scalar": lambda x: x[1, 2, ...],
    "empty": lambda x: x[:0],
    "reversed": lambda x: x[::-1, ::-2],
    "broadcast": lambda x: x.__array_namespace__().broadcast_to(x[0], (2, 4)),
}
views = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def grid():
    return np.arange(12, dtype=np.float32).reshape(3, 4)


def address(x):
    return np.asarray(x).__array_interface__["data"][0]


def torch_bytes(x):
    return x.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.fixture(autouse=True)
def jax_on_the_cpu_with_every_dtype():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


class Unversioned:
    """An array from before version 1 of the protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class OnAGpu:
    """An array on a kind of GPU that Burnish lacks, which can copy itself to the host."""

    def __dlpack_device__(self):
        return 10, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        assert dl_device == (1, 0) and copy is not False
        return grid().__dlpack__(max_version=max_version)


@views
@pytest.mark.parametrize("wrap", [lambda x: x, Unversioned], ids=["versioned", "unversioned"])
@pytest.mark.parametrize("copy", [None, False, True])
def test_numpy_memory_is_borrowed_at_any_strides(view, wrap, copy):
    array = grid()
    source = view(array)
    if not source.flags.writeable and wrap is Unversioned:
        # NumPy lends a read-only array only under version 1.
        source = np.lib.stride_tricks.as_strided(array, source.shape, source.strides)
    x = bn.from_dlpack(wrap(source), copy=copy)
    assert_equal(x, view(grid()))
    array += 100
    assert_equal(x, view(grid() if copy else array))


@pytest.mark.parametrize("name", ["dense", "transposed", "stepped", "column", "scalar", "empty"])
def test_pytorch_memory_is_borrowed(name):
    source = torch.from_numpy(grid())
    x = bn.from_dlpack(VIEWS[name](source), copy=False)
    source += 100
    assert_equal(x, VIEWS[name](grid() + 100))


def test_jax_memory_is_borrowed():
    source = jax.numpy.asarray(grid())
    x = bn.from_dlpack(source, copy=False)
    assert_equal(x, grid())
    assert address(x) == source.unsafe_buffer_pointer()


@each_dtype
def test_every_dtype_comes_in(dtype):
    values = special_values(dtype)
    as_bytes = torch.from_numpy(values.view(np.uint8).copy())
    sources = [as_bytes.view(getattr(torch, dtype.name)), jax.numpy.asarray(values)]
    for source in sources + [values] * (dtype != BFLOAT16):
        x = bn.from_dlpack(source)
        assert (x.dtype, x.tobytes()) == (dtype, values.tobytes())


@each_dtype
def test_every_dtype_goes_out(dtype):
    values = special_values(dtype)
    x = bn.asarray(values)
    theirs = torch.from_dlpack(x)
    assert (theirs.dtype, torch_bytes(theirs)) == (getattr(torch, dtype.name), values.tobytes())
    for take in [jax.numpy.from_dlpack] + [np.from_dlpack] * (dtype != BFLOAT16):
        theirs = np.asarray(take(x))
        assert (theirs.dtype, theirs.tobytes()) == (dtype, values.tobytes())


@views
@pytest.mark.parametrize(
    "take",
    [np.from_dlpack, torch.from_dlpack, jax.numpy.from_dlpack, bn.from_dlpack],
    ids=["numpy", "torch", "jax", "burnish"],
)
@pytest.mark.parametrize("wrap", [lambda x: x, Unversioned], ids=["versioned", "unversioned"])
def test_every_layout_goes_out(view, take, wrap):
    assert_array_equal(np.asarray(take(wrap(view(bn.asarray(grid()))))), view(grid()), strict=True)


@pytest.mark.parametrize("name", ["dense", "transposed"])
def test_dense_memory_is_lent_and_marked_read_only(name):
    x = VIEWS[name](bn.asarray(grid()))
    shared, own = np.from_dlpack(x, copy=False), np.from_dlpack(x, copy=True)
    assert address(shared) == torch.from_dlpack(x).data_ptr() == address(x) != address(own)
    assert own.flags.writeable and not shared.flags.writeable


@pytest.mark.parametrize("name", ["stepped", "reversed", "broadcast"])
def test_other_layouts_cannot_go_out_without_a_copy(name):
    with raises(BufferError, "__dlpack__", ["copy=False"]):
        np.from_dlpack(VIEWS[name](bn.asarray(grid())), copy=False)


def test_memory_that_is_borrowed_or_lent_is_never_written():
    array = grid()
    borrower, lender = bn.from_dlpack(array), bn.asarray(grid())
    lent = np.from_dlpack(lender)
    for x in (borrower, lender):
        x[0, 0] = 7
        x += 1
        assert x[0, 0].item() == 8
    assert_array_equal(array, grid())
    assert_array_equal(lent, grid())


def test_a_tensor_comes_in_as_a_new_handle(device):
    x = bn.asarray(grid())
    y = bn.from_dlpack(x, copy=False)
    y += 1
    assert y.device == device
    assert_equal(x, grid())


@pytest.mark.parametrize("wrap", [lambda x: x, Unversioned], ids=["versioned", "unversioned"])
def test_the_owner_lives_as_long_as_any_borrower(wrap):
    array = grid()
    alive, row = weakref.ref(array), bn.from_dlpack(wrap(array))[1]
    del array
    gc.collect()
    assert alive() is not None
    assert_equal(row, grid()[1])
    del row
    assert alive() is None


@pytest.mark.parametrize(
    "take",
    [np.from_dlpack, torch.from_dlpack, lambda x: x.__dlpack__(max_version=(1, 0))],
    ids=["numpy", "torch", "nobody"],
)
def test_lent_memory_lives_as_long_as_the_loan(take):
    gc.collect()
    before = bn.memory_stats()["in_use"]
    x = bn.arange(1 << 18)
    loan = take(x)
    x.free()
    assert bn.memory_stats()["in_use"] >= before + (8 << 18)
    del loan
    assert bn.memory_stats()["in_use"] == before


def test_the_device_is_the_arrays_unless_one_is_named(device):
    assert bn.from_dlpack(grid()).device == "cpu"
    x = bn.from_dlpack(grid()[::-1], device=device)
    assert x.device == device
    assert_equal(x, grid()[::-1])


def test_an_array_on_a_gpu_is_asked_for_a_host_copy(device):
    assert bn.from_dlpack(OnAGpu()).device == "cpu"
    x = bn.from_dlpack(OnAGpu(), device=device)
    assert x.device == device
    assert_equal(x, grid())
    for source, copy in [(OnAGpu(), False), (Unversioned(OnAGpu()), None)]:
        with raises(BufferError, "from_dlpack"):
            bn.from_dlpack(source, copy=copy)


def test_a_tensor_on_a_gpu_is_copied_to_the_host_and_to_no_other_card(gpu):
    x = bn.asarray(grid())
    assert_array_equal(np.from_dlpack(x, device="cpu"), grid())
    with raises(BufferError, "__dlpack__", [str(gpu)]):
        x.__dlpack__(dl_device=None if "cuda" not in str(gpu) else (2, 9))
    with raises(BufferError, "from_dlpack"):
        bn.from_dlpack(grid(), device=gpu, copy=False)

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    assert bn.from_dlpack(Foreign()).device == gpu


def test_misaligned_memory_is_copied():
    array = np.frombuffer(bytearray(b"\0" + grid().tobytes()), np.float32, offset=1)
    assert_equal(bn.from_dlpack(array), grid().ravel())
    with raises(BufferError, "from_dlpack", ["aligned"]):
        bn.from_dlpack(array, copy=False)


def test_what_cannot_come_in_is_refused():
    for error in (AttributeError, bn.DTypeError):
        with raises(error, "from_dlpack", ["list", "asarray"]):
            bn.from_dlpack([1, 2])
    with raises(bn.DTypeError, "from_dlpack"):
        bn.from_dlpack(torch.zeros(2, dtype=torch.float8_e5m2))
    with raises(bn.ShapeError, "from_dlpack"):
        bn.from_dlpack(np.zeros((1,) * 33))


def test_a_traced_tensor_cannot_go_out():
    for transform in (bn.jit, bn.grad, bn.vmap):
        with raises(bn.TraceError):
            transform(np.from_dlpack)(bn.ones(2))


@pytest.mark.parametrize(
    "link", ["bn.asarray(np.asarray(x), copy=False)", "bn.from_dlpack(np.from_dlpack(x))"]
)
def test_a_long_chain_of_borrows_is_freed_without_a_deep_stack(link):
    script = (
        "import numpy as np, burnish as bn\n"
        "before = bn.memory_stats()['in_use']\n"
        "x = bn.arange(2) + 1\n"
        f"for _ in range(100_000): x = {link}\n"
        "del x\n"
        "print(bn.memory_stats()['in_use'] - before)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120).strip() == b"0"
