"""CUDA memory goes out and comes in through DLPack, checked with the driver's own copies."""

import ctypes
import gc
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import burnish as bn


class Description(ctypes.Structure):
    """`DLTensor`, with which an unversioned capsule begins."""

    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("code_and_bits", c_uint8 * 2),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


@pytest.fixture(autouse=True)
def cuda(gpu):
    """The driver, with the device's context on this thread."""
    if not str(gpu).startswith("cuda"):
        pytest.skip("only CUDA memory is exchanged")
    driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    bn.ones(1).item()
    assert driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    return driver


def described(capsule):
    pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return Description.from_address(address)


def read(cuda, capsule, dtype):
    """The elements of a loan, as another library reads them on a stream of its own."""
    lent, stream = described(capsule), c_void_p()
    shape, strides = lent.shape[: lent.rank], lent.strides[: lent.rank]
    flat = np.empty(np.prod(shape, dtype=int), dtype)
    assert list(lent.device) == [2, 0] and cuda.cuStreamCreate(byref(stream), 1) == 0
    copy = c_void_p(flat.ctypes.data), c_uint64(lent.data), c_size_t(flat.nbytes), stream
    assert cuda.cuMemcpyDtoHAsync_v2(*copy) == cuda.cuStreamSynchronize(stream) == 0
    return np.lib.stride_tricks.as_strided(flat, shape, np.multiply(strides, flat.itemsize))


class Foreign:
    """Another library's array on the card, here some of the memory of `x`."""

    def __init__(self, x, **changes):
        self.x, self.changes = x, changes

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self):
        capsule = self.x.__dlpack__()
        lent = described(capsule)
        lent.byte_offset = self.changes.get("byte_offset", 0)
        for name in {"shape", "strides"} & set(self.changes):
            for axis, value in enumerate(self.changes[name]):
                getattr(lent, name)[axis] = value
        return capsule


@pytest.mark.parametrize("dtype", ["float32", "int8", "complex64"])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[2:], np.s_[::-1, 1::2], np.s_[1, 2]], ids=str)
def test_a_loan_has_the_elements(cuda, dtype, view):
    a = np.arange(24).reshape(4, 6).astype(dtype)
    x = bn.asarray(a) * 2
    for turn in (lambda x: x, lambda x: x.T):
        capsule = turn(x[view]).__dlpack__(stream=1)
        assert_array_equal(read(cuda, capsule, dtype), turn(a[view] * 2))


def test_a_dense_tensor_is_lent_and_outlives_its_handle(cuda):
    x = bn.arange(6.0)
    capsules = [x.__dlpack__(copy=False), x[2:].__dlpack__(), x.__dlpack__(copy=True)]
    own, later, copied = (described(capsule).data for capsule in capsules)
    assert later == own + 8 and copied != own
    with pytest.raises(BufferError, match="copy=False"):
        x[::2].__dlpack__(copy=False)
    x += 1
    del x
    assert [(bn.arange(6.0) * 7).sum().item() for _ in range(3)] == [105] * 3
    assert read(cuda, capsules[0], "float32").tolist() == [0, 1, 2, 3, 4, 5]


def test_a_loan_that_is_dropped_frees_the_memory():
    gc.collect()
    before = bn.memory_stats()["in_use"]
    capsule = bn.arange(2.0**16).__dlpack__()
    assert bn.memory_stats()["in_use"] > before
    del capsule
    assert bn.memory_stats()["in_use"] == before


def test_a_result_of_a_bad_index_is_not_lent():
    with pytest.raises(bn.IndexOutOfRange):
        bn.arange(3.0)[bn.asarray([7])].__dlpack__()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [[0, 1, 2], [3, 4, 5]]),
        ({"shape": (3, 2), "strides": (1, 3)}, [[0, 3], [1, 4], [2, 5]]),
        ({"shape": (2, 2), "strides": (0, -2), "byte_offset": 20}, [[5, 3], [5, 3]]),
        ({"shape": (0, 2)}, []),
    ],
)
def test_an_array_on_the_card_is_copied_there(gpu, changes, expected):
    source = Foreign(bn.arange(6.0).reshape(2, 3), **changes)
    x = bn.from_dlpack(source)
    x += 1
    assert x.device == gpu and (x - 1).tolist() == expected
    assert source.x.tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(BufferError, match="copy=False"):
        bn.from_dlpack(source, copy=False)


def test_pytorch_on_the_same_card(gpu):
    if "Simulated" in bn.device_info(gpu)["name"]:
        pytest.skip("PyTorch cannot run on the simulated driver")
    import torch

    x = bn.arange(6.0).reshape(2, 3).T
    doubled = torch.from_dlpack(x) * 2
    assert doubled.is_cuda and bn.from_dlpack(doubled).tolist() == (x * 2).tolist()
