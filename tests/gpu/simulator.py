"""A simulated NVIDIA driver and NVRTC, which run the CUDA backend and its kernels on the CPU.

`build` compiles them, and gives the environment for a process that is to use them. Inside that
process, `Driver` reads counters and injects failures. These variables change the simulation:

    FAKE_CUDA_DEVICES       The number of devices (1). With 0, the driver finds none.
    FAKE_CUDA_MEMORY        The bytes that each device has (1 GiB).
    FAKE_CUDA_VERSION       The driver's version (13000).
    FAKE_CUDA_ARCH          The compute capability (90).
    FAKE_CUDA_RUN           With 0, kernels are not compiled for the host and do nothing.
    FAKE_CUDA_DUMP          A folder that receives each kernel's source.
    FAKE_CUDA_REAL_NVRTC    NVIDIA's library, which then has to accept each kernel too.
    FAKE_CUDA_REAL_INCLUDE  Its headers (`../include` from the library's folder).

A kernel that touches a guard page, has undefined behaviour or splits at a barrier kills the
process, after naming itself on stderr. Work is synchronous, so a missing wait goes unnoticed.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent / "fake_cuda"

LAUNCH_OUT_OF_RESOURCES = 701
ILLEGAL_ADDRESS = 700


def toolkit(folder):
    """The folder that holds the simulated NVRTC, laid out as NVIDIA's packages are."""
    return Path(folder).resolve() / "nvidia" / "cu13"


def build(folder, **settings):
    """Build into `folder`, unless it is up to date, and return the environment for a subprocess.

    A setting such as `devices=2` becomes `FAKE_CUDA_DEVICES=2`.
    """
    folder = Path(folder).resolve()
    files = [Path(__file__), *sorted(path for path in SOURCES.rglob("*") if path.is_file())]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    stamp = folder / "sources.sha256"
    if not stamp.exists() or stamp.read_text() != digest:
        shutil.copytree(SOURCES / "include", toolkit(folder) / "include", dirs_exist_ok=True)
        # Burnish looks for a header from each of NVIDIA's packages. Nothing includes these two.
        for header in (toolkit(folder) / "include" / name for name in ("crt/mma.h", "nv/target")):
            header.parent.mkdir(exist_ok=True)
            header.touch()
        _compile(toolkit(folder) / "lib" / "libnvrtc.so.13", "nvrtc")
        _compile(folder / "libcuda.so", "device", "memory", "stream", "launch", "threads")
        (folder / "libcuda.so.1").unlink(missing_ok=True)
        (folder / "libcuda.so.1").symlink_to("libcuda.so")
        stamp.write_text(digest)
    search = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(search),
        **{f"FAKE_CUDA_{name.upper()}": str(value) for name, value in settings.items()},
    }


def _compile(library, *names):
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"]
    # Callers load the driver just to see that it exists, and unloading it would lose its state.
    linking = ["-pthread", "-ldl", "-Wl,-z,nodelete"]
    # As one unit, the standard headers are parsed once.
    unit = "".join(f'#include "{name}.cpp"\n' for name in names)
    command = ["c++", *flags, "-I", SOURCES, "-x", "c++", "-", *linking, "-o", library]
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
