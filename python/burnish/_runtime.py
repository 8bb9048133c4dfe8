"""Chooses the library that serves as `burnish._core`. Importing this module makes the choice.

The `burnish` wheel has a library of its own. The wheel `burnish-KIND` holds another build of it,
with a GPU backend, in the package `burnish_KIND`. A process loads only one of them.
"""

import importlib
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType

# As in Cargo.toml. It is needed before any library is loaded.
VERSION = "0.1.0"

_CORE = "burnish._core"
_KINDS = ("cuda", "vulkan", "metal")
_NVIDIA_DRIVER_FILES = (
    "/dev/nvidiactl",
    "/proc/driver/nvidia/version",
    "/usr/lib/wsl/lib/libcuda.so.1",
    os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "nvcuda.dll"),
)


def _package(kind: str) -> ModuleSpec | None:
    spec = find_spec(f"burnish_{kind}")
    # A folder that an uninstall left behind is found too, as a package with no origin.
    return spec if spec and spec.origin else None


def _run(spec: ModuleSpec) -> ModuleType:
    module = module_from_spec(spec)
    assert spec.loader is not None
    spec.loader.exec_module(module)
    return module


def _load(kind: str) -> ModuleType:
    package = _package(kind)
    if package is None:
        raise ImportError("it is not installed")
    if (version := _run(package).__version__) != VERSION:
        raise ImportError(
            f"it is version {version}, and burnish is {VERSION}; install them together"
        )
    # Pickles store the name of the module that a function came from, so every runtime takes ours.
    library = PathFinder.find_spec(_CORE, package.submodule_search_locations or [])
    if library is None:
        raise ImportError("it holds no library for this platform; install it again")
    return _run(library)


def _candidates() -> tuple[list[str], dict[str, str]]:
    """Return the kinds to try, best first, and why some of them rank low or are left out."""
    installed = [kind for kind in _KINDS if _package(kind)]
    doubts = {kind: "it is not installed" for kind in _KINDS if kind not in installed}
    if forced := os.environ.get("BURNISH_RUNTIME"):
        if forced not in ("cpu", *_KINDS):
            _warn(f"BURNISH_RUNTIME is {forced!r}; expected cpu, cuda, vulkan or metal")
        doubts |= dict.fromkeys(installed, f"BURNISH_RUNTIME is {forced!r}")
        return [forced] if forced in _KINDS else [], doubts
    order = ["cuda", "metal", "vulkan"]
    if sys.platform != "darwin":
        order.remove("metal")
        doubts.setdefault("metal", "it needs macOS")
    if "cuda" in installed and not any(map(os.path.exists, _NVIDIA_DRIVER_FILES)):
        # It is still worth a try, since only its backend can say exactly what is missing.
        order.append(order.pop(0))
        doubts["cuda"] = "no NVIDIA driver was found"
    named = os.environ.get("BURNISH_DEVICE", "").partition(":")[0]
    return [kind for kind in dict.fromkeys([named, *order]) if kind in installed], doubts


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _choose() -> tuple[str, ModuleType, dict[str, str]]:
    """Return the wheel that was chosen, its library, and why each other runtime was not."""
    kinds, reasons = _candidates()
    for kind in kinds:
        try:
            library = _load(kind)
        except Exception as error:
            reasons[kind] = f"it did not load: {error}"
            _warn(f"burnish-{kind} is not used: {error}")
        else:
            default = f"burnish-{kind} came first; set BURNISH_RUNTIME to choose"
            others = {other: reasons.get(other, default) for other in _KINDS if other != kind}
            return f"burnish-{kind}", library, others
    return "burnish", importlib.import_module(_CORE), {kind: reasons[kind] for kind in _KINDS}


def _install(library: ModuleType) -> None:
    sys.modules[_CORE] = vars(sys.modules["burnish"])["_core"] = library
    if "cuda" in library.BACKENDS:
        # NVIDIA's packages share this folder, of which each entry of the path may have one.
        folders = (os.path.abspath(os.path.join(entry, "nvidia", "cu13")) for entry in sys.path)
        library.set_nvidia_folders([f for f in folders if os.path.isdir(os.path.dirname(f))])


WHEEL, _library, PASSED_OVER = _choose()
_install(_library)
