"""The shared library through ctypes. Its constants and signatures are read from the header."""

import ctypes
import functools
import re
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from capi.tools import HEADER, SHARED

_CODE = re.sub(r"//.*", "", HEADER.read_text("utf-8"))
CONSTANTS = {name: int(value) for name, value in re.findall(r"#define BN_(\w+) \(?(-?\d+)", _CODE)}
BN = SimpleNamespace(**CONSTANTS)
# For each function, without its `bn_`, the type of each parameter by name.
FUNCTIONS = {
    name: {parameter: kind.strip() for kind, parameter in re.findall(r"([^,]+[ *])(\w+)", rest)}
    for name, rest in re.findall(r"\bbn_(\w+)\(([^)]*)\);", _CODE)
}


def codes(first):
    """The names of the operations in the same hundred as `first`."""
    return {name for name, code in CONSTANTS.items() if code // 100 == CONSTANTS[first] // 100}


DTYPES = {
    CONSTANTS[name]: np.dtype(ml_dtypes.bfloat16 if name == "BFLOAT16" else name.lower())
    for name in CONSTANTS
    if re.fullmatch(r"BOOL|(U?INT|B?FLOAT|COMPLEX)\d+", name)
}
CODES = {dtype: code for code, dtype in DTYPES.items()}

_SCALARS = {
    "bool": ctypes.c_bool,
    "double": ctypes.c_double,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "size_t": ctypes.c_size_t,
    **dict.fromkeys(re.findall(r"typedef int32_t (\w+);", _CODE), ctypes.c_int32),
}


class Port(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_size_t),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


RESULTS = {
    "bn_tensor **": ctypes.c_void_p,
    "bn_program **": ctypes.c_void_p,
    "size_t *": ctypes.c_size_t,
    "bn_dtype *": ctypes.c_int32,
    "bn_port *": Port,
}


@functools.cache
def _load():
    library = ctypes.CDLL(str(SHARED))
    for name, parameters in FUNCTIONS.items():
        kinds = [ctypes.c_void_p if "*" in kind else _SCALARS[kind] for kind in parameters.values()]
        getattr(library, f"bn_{name}").argtypes = kinds
    library.bn_last_error.restype = library.bn_version.restype = ctypes.c_char_p
    return library


def _to_c(argument):
    if isinstance(argument, list | tuple):
        return (ctypes.c_int64 * len(argument))(*argument)
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, ctypes.c_void_p | ctypes.c_size_t | ctypes.c_int32 | Port):
        return ctypes.byref(argument)
    return str(argument).encode() if isinstance(argument, str | Path) else argument


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status, self.message = status, message


class Library:
    """`lib.matmul(a, b)` calls `bn_matmul`, and gives its result or raises `Failure`.

    A list stands for an array of int64 or of handles. What is left is freed at the end of `with`.
    """

    def __init__(self):
        self._library = _load()
        self._made = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name, handle in self._made:
            self.raw(name, handle)

    def raw(self, name, *arguments):
        """Pass every argument, `out` included, and return what the function does."""
        return getattr(self._library, f"bn_{name}")(*map(_to_c, arguments))

    def error(self):
        return self.raw("last_error").decode()

    def __getattr__(self, name):
        return functools.partial(self._call, name)

    def _call(self, name, *arguments):
        kind = FUNCTIONS[name].get("out")
        out = RESULTS[kind]() if kind else None
        if status := self.raw(name, *arguments, *([out] if kind else [])):
            raise Failure(status, self.error())
        if isinstance(out, ctypes.c_void_p):
            self._made.append(("tensor_free" if "tensor" in kind else "program_free", out.value))
        return getattr(out, "value", out)

    def put(self, array, device="cpu"):
        array = np.asarray(array)
        data, shape, code = array.tobytes(), array.shape, CODES[array.dtype]
        return self.tensor_from_bytes(data, len(data), shape, len(shape), code, device)

    def get(self, x):
        shape = np.empty(self.tensor_rank(x), np.int64)
        self.tensor_shape(x, shape, len(shape))
        array = np.empty(shape, DTYPES[self.tensor_dtype(x)])
        assert self.tensor_byte_size(x) == array.nbytes
        self.tensor_to_bytes(x, array, array.nbytes)
        return array

    def text(self, name, subject):
        buffer = ctypes.create_string_buffer(32)
        self._call(name, subject, buffer, len(buffer))
        return buffer.value.decode()

    def run(self, program, *inputs):
        outputs = np.zeros(self.program_output_count(program), np.int64)
        self.program_run(program, inputs, len(inputs), outputs, len(outputs))
        self._made += [("tensor_free", handle) for handle in outputs.tolist()]
        return outputs.tolist()

    def ports(self, program, kind):
        """The name, dtype and shape of each "input", "output" or "tensor"."""
        count = self._call(f"program_{kind}_count", program)
        ports = (self._call(f"program_{kind}", program, at) for at in range(count))
        return [(it.name.decode(), DTYPES[it.dtype], it.shape[: it.rank]) for it in ports]
