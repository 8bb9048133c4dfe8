"""A simulated NVIDIA driver, NVRTC, cuBLASLt and cuDNN, which run the CUDA backend on the CPU.

`build` compiles them, and gives the environment for a process that is to use them. Inside that
process, `Driver` reads counters and injects failures. These variables change the simulation:

    FAKE_CUDA_DEVICES       The number of devices (1). With 0, the driver finds none.
    FAKE_CUDA_MEMORY        The bytes that each device has (1 GiB).
    FAKE_CUDA_VERSION       The driver's version (13000).
    FAKE_CUDA_ARCH          The compute capability (90).
    FAKE_CUDA_RUN           With 0, kernels are not compiled for the host and do nothing.
    FAKE_CUDA_FILL          With 0, new memory is not filled, and so takes no room until it is used.
    FAKE_CUDA_WRONG         A list of parts that give wrong numbers: `tensor-cores`, `attention`,
                            `atomics`, `subgroups`, `graphs`, `cublaslt` and `cudnn`.
    FAKE_CUDA_DUMP          A folder that receives each kernel's options and source.
    FAKE_CUDA_REAL_NVRTC    NVIDIA's library, which then has to accept each kernel too.
    FAKE_CUDA_REAL_INCLUDE  Its headers (`../include` from the library's folder).
    FAKE_CUDA_HEURISTICS    With `unsupported`, the libraries' heuristics refuse every algorithm,
                            and with `empty` they succeed and list none.

A kernel that touches a guard page, has undefined behaviour, splits at a barrier or breaks a rule of
tensor cores kills the process, after naming itself on stderr.

Work runs only when the host waits for it. Two streams that use the same memory in no fixed order,
and pinned memory that changes before its copy has run, are named on stderr and ruin the context.
A library that is misused says why on stderr, and returns an error.
"""

import ctypes
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent / "fake_cuda"
DRIVER_PARTS = ("device", "memory", "queue", "stream", "launch", "threads", "services")
# Each library's source, its place in NVIDIA's packages, and the headers that declare it.
LIBRARIES = {
    "cublaslt": ("nvidia/cu13/lib/libcublasLt.so.13", "cublas*.h"),
    "cudnn": ("nvidia/cudnn/lib/libcudnn.so.9", "cudnn*.h"),
}
# The libraries' headers include these, and `library.h` declares the little that they use.
RUNTIME_HEADERS = ("cuComplex", "cuda_bf16", "cuda_fp16", "cuda_runtime_api", "driver_types")

LAUNCH_OUT_OF_RESOURCES = 701
ILLEGAL_ADDRESS = 700


def toolkit(folder):
    """The folder that holds the simulated NVRTC, laid out as NVIDIA's packages are."""
    return Path(folder).resolve() / "nvidia" / "cu13"


def real_library(name):
    """NVIDIA's own build of one of `LIBRARIES`, or None if it is not installed."""
    place, headers = LIBRARIES[name]
    files = (Path(entry, place) for entry in sys.path)
    # A simulated library has no headers beside it.
    return next((f for f in files if f.is_file() and any(_include(f).glob(headers))), None)


def build(folder, libraries=False, **settings):
    """Build into `folder`, unless it is up to date, and return the environment for a subprocess.

    A setting such as `devices=2` becomes `FAKE_CUDA_DEVICES=2`. With `libraries`, cuBLASLt and
    cuDNN are built too, in `folder/libraries`, which needs NVIDIA's own. A process with that on its
    path must not import PyTorch, which would load them in place of those.
    """
    folder = Path(folder).resolve()
    files = [Path(__file__), *sorted(path for path in SOURCES.rglob("*") if path.is_file())]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    parts = {"sources": _build_driver} | ({"libraries": _build_libraries} if libraries else {})
    for name, build_part in parts.items():
        stamp = folder / f"{name}.sha256"
        if not stamp.exists() or stamp.read_text() != digest:
            build_part(folder)
            stamp.write_text(digest)
    search = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(search),
        **{f"FAKE_CUDA_{name.upper()}": str(value) for name, value in settings.items()},
    }


def _build_driver(folder):
    shutil.copytree(SOURCES / "include", toolkit(folder) / "include", dirs_exist_ok=True)
    # Burnish looks for the first two, one from each of NVIDIA's other packages. Burn's kernels
    # include the rest, and use nothing of them.
    empty = ("crt/mma.h", "nv/target", "cooperative_groups.h", "cooperative_groups/memcpy_async.h")
    for header in (toolkit(folder) / "include" / name for name in empty):
        header.parent.mkdir(exist_ok=True)
        header.touch()
    _compile(toolkit(folder) / "lib" / "libnvrtc.so.13", ["nvrtc"])
    _compile(folder / "libcuda.so", DRIVER_PARTS)
    _link(folder / "libcuda.so.1", "libcuda.so")


def _build_libraries(folder):
    include = folder / "library-headers"
    include.mkdir(exist_ok=True)
    for name in RUNTIME_HEADERS:
        (include / f"{name}.h").touch()
    types = _include(real_library("cublaslt")) / "library_types.h"
    _link(include / types.name, types)
    for name, (place, headers) in LIBRARIES.items():
        real = real_library(name)
        for header in _include(real).glob(headers):
            _link(include / header.name, header)
        # Once loaded by its path, a library is found by this name alone.
        naming = [f"-Wl,-soname,{real.name}", f'-DREAL_LIBRARY="{real}"']
        linking = ["-L", folder, "-lcuda"]
        _compile(folder / "libraries" / place, [name], "-I", include, *naming, *linking)


def _include(library):
    return library.parents[1] / "include"


def _link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def _compile(library, names, *options):
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"]
    # Callers load the driver just to see that it exists, and unloading it would lose its state.
    linking = ["-pthread", "-ldl", "-Wl,-z,nodelete"]
    # As one unit, the standard headers are parsed once.
    unit = "".join(f'#include "{name}.cpp"\n' for name in names)
    command = ["c++", *flags, "-I", SOURCES, "-x", "c++", "-", *linking, *options, "-o", library]
    subprocess.run(command, input=unit, text=True, check=True)


class Counters(ctypes.Structure):
    """Totals over all devices."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "launches",  # Outside graphs.
            "graph_launches",
            "captures",  # Begun, whether or not they gave a graph.
            "modules",
            "live_bytes",
            "pinned_bytes",
            "live_graphs",
            "errors",  # Calls that failed, since CubeCL ignores some results.
            "uploaded_bytes",  # From the host, outside graphs.
            "overlapped_bytes",  # Of those, pinned and free to move while an earlier kernel runs.
            # The rest count work that has run, in graphs too, so wait for it first.
            "library_kernels",
            "tf32_tiles",  # Products of two tiles on tensor cores.
            "float16_tiles",
            "bfloat16_tiles",
        )
    )


class Driver:
    """The controls of the simulated driver in this process."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so")

    def counters(self):
        """The counters as they stand now."""
        counters = Counters()
        self._call("counters", ctypes.byref(counters))
        return counters

    def library_calls(self, *functions):
        """A dict for each call so far of the libraries' `functions`, or of any if none is named.

        Each has `function` and `status`, and after a failure `reason`. One that computes has
        `factors` (the type that they were rounded to), `workspace` and `captured`. A product adds
        `sums` (the type of partial sums), `result`, `batches`, `bias` and `relu`. A convolution
        adds `algorithm`, and `flaw`, which says why that was a poor choice or is empty.
        """
        text = ctypes.c_char_p()
        self._call("library_notes", ctypes.byref(text))
        calls = map(json.loads, text.value.splitlines())
        return [call for call in calls if not functions or call["function"] in functions]

    def hold(self, size, device=0):
        """Have another process hold `size` bytes, in place of what it held before."""
        self._call("hold", ctypes.c_size_t(size), device)

    def fail_next_launch(self, error, *, late=False, after=0):
        """Fail the next launch of a kernel or graph. `ILLEGAL_ADDRESS` ruins the context for good.

        With `late`, the launch seems to succeed and every later call fails, as when a running
        kernel faults. The first `after` launches are spared.
        """
        self._call("fail_next_launch", error, late, after)

    def invalidate_next_capture(self):
        """Spoil the next capture, as an allocation on another thread would."""
        self._call("invalidate_next_capture")

    def _call(self, name, *arguments):
        if error := getattr(self._library, f"fake_cuda_{name}")(*arguments):
            raise RuntimeError(f"the simulated driver refused {name} with error {error}")
