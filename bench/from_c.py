"""A program file, run by the C library in the loop of `loop.c`."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np

import burnish as bn
from networks.network import Array
from timing import Absent, Side

_HERE = Path(__file__).parent
LIBRARY = _HERE.parent / "build" / "capi"


class _Input(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("shape", c_void_p), ("rank", c_size_t))


class _Looped(Side):
    """Its `call` takes a count, so that no Python runs between the calls."""

    def time(self, calls: int) -> float:
        start = time.perf_counter()
        self.call(calls)
        return (time.perf_counter() - start) / calls


@functools.cache
def _library() -> ctypes.CDLL:
    if not (LIBRARY / "lib").is_dir() or not shutil.which("cc"):
        raise Absent("it needs cc, and the C library from `make capi`")
    with tempfile.TemporaryDirectory() as folder:
        path, lib = Path(folder) / "loop.so", LIBRARY / "lib"
        flags = f"-I{LIBRARY / 'include'}", f"-L{lib}", "-lburnish", f"-Wl,-rpath,{lib}"
        command = "cc", "-O2", "-shared", "-fPIC", _HERE / "loop.c", *flags, "-o", path
        subprocess.run(command, check=True)
        library = ctypes.CDLL(str(path))
    library.loop.argtypes = c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_size_t
    library.bn_last_error.restype = ctypes.c_char_p
    return library


def _succeed(status: int) -> None:
    if status:
        raise RuntimeError(_library().bn_last_error().decode())


def side(path: Path, inputs: Sequence[Array], shape: Sequence[int]) -> Side:
    """The program's one result is float32, and has the given shape."""
    library, program, result = _library(), c_void_p(), np.full(shape, np.nan, np.float32)
    _succeed(library.bn_set_num_threads(bn.get_num_threads()))
    _succeed(library.bn_program_load(os.fsencode(path), b"cpu", ctypes.byref(program)))
    held = [(np.ascontiguousarray(x), np.array(x.shape, np.int64)) for x in inputs]
    described = (_Input(x.ctypes.data, x.nbytes, sides.ctypes.data, x.ndim) for x, sides in held)
    table = (_Input * len(held))(*described)

    def call(calls: int = 1) -> Array:
        _succeed(library.loop(program, table, len(held), result.ctypes.data, result.nbytes, calls))
        return result

    weakref.finalize(call, library.bn_program_free, program)
    return _Looped(call, lambda _: None, np.asarray)
