"""Every function of the header, with good arguments and then with each one spoiled in turn."""

import ctypes

import numpy as np
import pytest

import burnish as bn
from capi.binding import BN, FUNCTIONS, RESULTS

pytestmark = pytest.mark.capi

MATRIX = np.array([[1, 2], [3, 4]], np.float32)
UNWRITTEN = 0x55


def buffer(size):
    return np.full(size, UNWRITTEN, np.uint8)


# The arguments of each function but `out`. A buffer is exactly as long as its result.
GOOD = {
    "device_count": lambda g: [],
    "device_name": lambda g: [g.cpu_index, buffer(4), 4],
    "synchronize": lambda g: ["cpu"],
    "set_num_threads": lambda g: [2],
    "release_resources": lambda g: [],
    "unary": lambda g: [BN.EXP, g.x],
    "binary": lambda g: [BN.ADD, g.x, g.x],
    "where": lambda g: [g.lib.put(True), g.x, g.x],
    "reduce": lambda g: [BN.SUM, g.x, [0], 1, False],
    "argmax": lambda g: [g.x, 0],
    "argmin": lambda g: [g.x, 0],
    "softmax": lambda g: [g.x, 0],
    "matmul": lambda g: [g.x, g.x],
    "cast": lambda g: [g.x, BN.INT8],
    "reshape": lambda g: [g.x, [4], 1],
    "permute": lambda g: [g.x, [1, 0], 2],
    "broadcast_to": lambda g: [g.x, [3, 2, 2], 3],
    "slice": lambda g: [g.x, 0, 0, 1, 1],
    "take": lambda g: [g.x, g.lib.put([1]), 0],
    "concat": lambda g: [[g.x, g.x], 2, 0],
    "program_load": lambda g: [g.path, "cpu"],
    "program_from_bytes": lambda g: [g.path.read_bytes(), g.path.stat().st_size, "cpu"],
    "program_free": lambda g: [g.program],
    "program_input_count": lambda g: [g.program],
    "program_input": lambda g: [g.program, 1],
    "program_output_count": lambda g: [g.program],
    "program_output": lambda g: [g.program, 1],
    "program_tensor_count": lambda g: [g.program],
    "program_tensor": lambda g: [g.program, 1],
    "program_run": lambda g: [g.program, g.inputs, 2, buffer(16), 2],
    "program_get_tensor": lambda g: [g.program, "total"],
    "program_set_tensor": lambda g: [g.program, "total", g.lib.put(np.ones(3, np.float32))],
    "program_save": lambda g: [g.program, g.path],
    "tensor_from_bytes": lambda g: [MATRIX.tobytes(), 16, [2, 2], 2, BN.FLOAT32, "cpu"],
    "tensor_to_bytes": lambda g: [g.x, buffer(16), 16],
    "tensor_byte_size": lambda g: [g.x],
    "tensor_dtype": lambda g: [g.x],
    "tensor_rank": lambda g: [g.x],
    "tensor_shape": lambda g: [g.x, buffer(16), 2],
    "tensor_device": lambda g: [g.x, buffer(4), 4],
    "tensor_to_device": lambda g: [g.x, "cpu"],
    "tensor_free": lambda g: [g.x],
    "full": lambda g: [1.0, [2], 1, BN.INT8, "cpu"],
    "arange": lambda g: [0.0, 3.0, 1.0, BN.INT8, "cpu"],
    "random_uniform": lambda g: [0, [2], 1, BN.FLOAT32, "cpu"],
    "random_normal": lambda g: [0, [2], 1, BN.FLOAT32, "cpu"],
}


class Given:
    """What good arguments are made of, and calls with some of them replaced."""

    def __init__(self, lib, path):
        self.lib, self.path = lib, path
        self.x, self.program = lib.put(MATRIX), lib.program_load(path, "cpu")
        self.inputs = [lib.put(np.ones((1, 3), np.float32)), lib.put(np.zeros(1, np.int32))]
        self.cpu_index = [str(device) for device in bn.devices()].index("cpu")

    def arguments(self, name):
        values, parameters = GOOD[name](self), FUNCTIONS[name]
        if "out" in parameters:
            values.append(out := RESULTS[parameters["out"]]())
            ctypes.memset(ctypes.byref(out), UNWRITTEN, ctypes.sizeof(out))
        return dict(zip(parameters, values, strict=True))

    def refused(self, name, status, changes):
        """Assert that the call fails and says so, gives no handle, and writes to no buffer."""
        arguments = self.arguments(name) | changes
        assert self.lib.raw(name, *arguments.values()) == status, (changes, self.lib.error())
        assert self.lib.error().startswith(f"bn_{name}: ")
        if isinstance(out := arguments.get("out"), ctypes.c_void_p):
            assert out.value is None
        elif out is not None and "out" not in changes:
            assert set(bytes(out)) == {UNWRITTEN}
        assert all((x == UNWRITTEN).all() for x in arguments.values() if isinstance(x, np.ndarray))
        return self.lib.error()


@pytest.fixture
def given(lib, counter):
    return Given(lib, counter)


def spoiled_values(given, name, parameter):
    """Yield the wrong values that follow from a parameter's type and name, with their codes."""
    lib, kind = given.lib, FUNCTIONS[name][parameter]
    good = given.arguments(name)[parameter]
    if ("bn_tensor" in kind or "bn_program" in kind) and not kind.endswith("**"):
        freed_tensor, freed_program = lib.put(MATRIX), lib.program_load(given.path, "cpu")
        lib.tensor_free(freed_tensor)
        lib.program_free(freed_program)
        # These must not take the places of the freed ones.
        lib.put(MATRIX)
        lib.program_load(given.path, "cpu")
        own, other = (given.x, given.program)[:: 1 if "bn_tensor" in kind else -1]
        for handle in (0, freed_tensor, freed_program, other, own + 1, 8, MATRIX.ctypes.data, -1):
            yield [*good[:-1], handle] if isinstance(good, list) else handle, BN.ERROR_HANDLE
        if isinstance(good, list):
            yield None, BN.ERROR_ARGUMENT
    elif parameter == "device":
        yield from ((text, BN.ERROR_DEVICE) for text in ("", "abacus", "cpu:1", "vulkan:99"))
        yield b"\xff", BN.ERROR_ARGUMENT
    elif "*" in kind:
        yield None, BN.ERROR_ARGUMENT
        if kind == "const char *":
            yield b"\xff", BN.ERROR_ARGUMENT
        if kind == "const int64_t *":
            yield [-5] * len(good), BN.ERROR_SHAPE
            yield [-(2**63)] * len(good), BN.ERROR_SHAPE
    elif kind.startswith("bn_"):
        last = (BN.COMPLEX128, BN.ISFINITE, BN.BITWISE_XOR, BN.LOGSUMEXP)
        for code in (0, -1, 2**31 - 1, *(code + 1 for code in last)):
            yield code, BN.ERROR_ARGUMENT
        yield (BN.SUM if kind == "bn_unary_op" else BN.EXP), BN.ERROR_ARGUMENT
    elif parameter.endswith("capacity"):
        yield from ((short, BN.ERROR_BUFFER) for short in (0, good - 1))
    elif parameter == "index":
        count = lib.device_count() if name == "device_name" else 2
        yield from ((index, BN.ERROR_ARGUMENT) for index in (count, 2**64 - 1))
    elif parameter == "axis":
        yield from ((axis, BN.ERROR_SHAPE) for axis in (2, -3, 2**63 - 1, -(2**63)))
    elif kind == "size_t":
        # No memory has so many elements, so none is read.
        yield 2**64 - 1, BN.ERROR_ARGUMENT


def test_no_function_of_the_header_is_left_out(lib):
    assert {*GOOD, "last_error", "version"} == FUNCTIONS.keys()
    assert lib.raw("version").decode() == bn.__version__


@pytest.mark.parametrize("name", GOOD)
def test_each_wrong_argument_gives_its_code_and_good_ones_then_work(given, name):
    for parameter in FUNCTIONS[name]:
        for value, status in spoiled_values(given, name, parameter):
            given.refused(name, status, {parameter: value})
    given.lib.raw("tensor_free", None)
    before = given.lib.error()
    assert given.lib.raw(name, *given.arguments(name).values()) == BN.OK, given.lib.error()
    assert given.lib.error() == before
    if name.endswith("_free"):
        assert "freed" in given.refused(name, BN.ERROR_HANDLE, {})


@pytest.mark.parametrize(
    ("name", "changes", "status", "message"),
    [
        ("set_num_threads", {"count": 0}, "ARGUMENT", "got 0"),
        ("set_num_threads", {"count": 2**31 - 1}, "ARGUMENT", "threads"),
        ("tensor_from_bytes", {"size": 15}, "BUFFER", "15 bytes"),
        ("tensor_from_bytes", {"shape": [1, 3]}, "SHAPE", "16"),
        ("tensor_from_bytes", {"shape": [2**32, 2**32]}, "OUT_OF_MEMORY", "too many"),
        ("tensor_from_bytes", {"shape": [2**31, 2**31]}, "OUT_OF_MEMORY", "too many"),
        ("tensor_from_bytes", {"shape": [1] * 33, "rank": 33}, "ARGUMENT", "may have 32"),
        ("tensor_rank", {"out": 1}, "ARGUMENT", "misaligned"),
        ("full", {"value": 128.0}, "DTYPE", "128"),
        ("full", {"value": float("nan")}, "DTYPE", "int8"),
        ("full", {"value": 1e300}, "DTYPE", "int8"),
        ("arange", {"step": 0.0}, "ARGUMENT", "step"),
        ("arange", {"stop": 300.0}, "DTYPE", "int8"),
        ("arange", {"stop": float("inf"), "dtype": BN.FLOAT32}, "ARGUMENT", "inf"),
        ("arange", {"start": -9e18, "stop": 9e18, "dtype": BN.INT64}, "OUT_OF_MEMORY", "too many"),
        ("random_uniform", {"dtype": BN.INT32}, "DTYPE", "int32"),
        ("random_normal", {"dtype": BN.BOOL}, "DTYPE", "bool"),
        ("random_normal", {"shape": [2**50]}, "OUT_OF_MEMORY", ""),
        ("binary", {"b": np.ones(3)}, "SHAPE", "(3,)"),
        ("binary", {"op": BN.BITWISE_OR}, "DTYPE", "float32"),
        ("where", {"condition": np.ones(3, bool)}, "SHAPE", "(3,)"),
        ("reduce", {"axes": [0, -2], "count": 2}, "SHAPE", "ax"),
        ("reduce", {"op": BN.MAX, "x": np.ones(0)}, "SHAPE", ""),
        ("argmax", {"x": np.ones(0)}, "SHAPE", ""),
        ("matmul", {"b": np.ones((3, 2), np.float32)}, "SHAPE", "inner sizes differ"),
        ("reshape", {"shape": [3]}, "SHAPE", "(3,)"),
        ("permute", {"axes": [0, 0]}, "SHAPE", ""),
        ("broadcast_to", {"shape": [2, 2, 3]}, "SHAPE", "(2, 2, 3)"),
        ("broadcast_to", {"shape": [2], "rank": 1}, "SHAPE", "(2,)"),
        ("slice", {"step": 0}, "ARGUMENT", "step"),
        ("slice", {"x": np.ones(())}, "SHAPE", "axis"),
        ("take", {"indices": np.array([2])}, "INDEX", "2"),
        ("take", {"indices": np.array([0.0])}, "DTYPE", "float64"),
        ("concat", {"count": 0}, "ARGUMENT", "at least one"),
        ("program_get_tensor", {"name": "größe 🔥"}, "ARGUMENT", "größe 🔥"),
    ],
)
def test_a_wrong_value_is_named(given, name, changes, status, message):
    changes = {k: given.lib.put(v) if isinstance(v, np.ndarray) else v for k, v in changes.items()}
    assert message in given.refused(name, getattr(BN, f"ERROR_{status}"), changes)
