"""Runtime wheels: how `build.sh` makes them, how an import chooses one, what `summary` says."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import burnish as bn
from burnish import _core, _runtime

ROOT = Path(__file__).parents[2]
VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
LIBRARY = Path(_core.__file__)


def test_the_version_is_that_of_cargo():
    assert _runtime.VERSION == VERSION


class Site:
    """A folder of packages, which is all that the interpreters started here can import."""

    def __init__(self, folder):
        self.folder = folder
        ignore = shutil.ignore_patterns("_core.*")
        shutil.copytree(Path(bn.__file__).parent, folder / "burnish", ignore=ignore)
        (folder / "burnish" / LIBRARY.name).symlink_to(LIBRARY)
        (folder / "numpy").symlink_to(Path(np.__file__).parent)

    def install(self, kind, version=VERSION):
        package = self.folder / f"burnish_{kind}"
        package.mkdir()
        (package / "__init__.py").write_text(f"__version__ = {version!r}")
        (package / LIBRARY.name).symlink_to(LIBRARY)

    def spoil(self, package):
        library = self.folder / package / LIBRARY.name
        library.unlink()
        library.write_text("not a library")
        return library

    def run(self, script, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("BURNISH_")}
        # The machine's GPUs play no part.
        variables = {"PYTHONPATH": str(self.folder), "BURNISH_DEVICE": "cpu"} | variables
        command = [sys.executable, "-S", "-c", script]
        result = subprocess.run(
            command, cwd=self.folder, env=inherited | variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result

    def choice(self, system="linux", driver=False, **variables):
        """Return the package whose library is loaded, the reasons against others, and warnings."""
        script = f"""
import json, numpy, os, sys
sys.platform = {system!r}
exists = os.path.exists
os.path.exists = lambda p: {driver} if "nvidia" in str(p) or "cuda." in str(p) else exists(p)
import burnish as bn
assert bn.arange(5, device="cpu").sum().item() == 10
print(json.dumps([bn._core.__file__, bn._runtime.PASSED_OVER]))
"""
        result = self.run(script, **variables)
        library, reasons = json.loads(result.stdout)
        return Path(library).parent.name, reasons, result.stderr


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.mark.parametrize(
    ("installed", "machine", "chosen", "other", "reason"),
    [
        ("", {}, "burnish", "vulkan", "not installed"),
        ("cuda", {}, "burnish_cuda", "vulkan", "not installed"),
        ("cuda vulkan", {}, "burnish_vulkan", "cuda", "no NVIDIA driver"),
        ("cuda vulkan", {"driver": True}, "burnish_cuda", "vulkan", "burnish-cuda came first"),
        ("metal vulkan", {"system": "darwin"}, "burnish_metal", "vulkan", "came first"),
        ("metal", {}, "burnish", "metal", "needs macOS"),
        ("cuda vulkan", {"BURNISH_DEVICE": "cuda:1"}, "burnish_cuda", "vulkan", "came first"),
        ("vulkan", {"BURNISH_DEVICE": "cuda"}, "burnish_vulkan", "cuda", "not installed"),
        ("vulkan", {"BURNISH_RUNTIME": "cpu"}, "burnish", "vulkan", "BURNISH_RUNTIME is 'cpu'"),
        (
            "cuda vulkan",
            {"driver": True, "BURNISH_DEVICE": "cuda", "BURNISH_RUNTIME": "vulkan"},
            "burnish_vulkan",
            "cuda",
            "BURNISH_RUNTIME is 'vulkan'",
        ),
    ],
)
def test_the_best_runtime_is_chosen(site, installed, machine, chosen, other, reason):
    for kind in installed.split():
        site.install(kind)
    package, reasons, warnings = site.choice(**machine)
    assert (package, warnings) == (chosen, "")
    assert reason in reasons[other]


@pytest.mark.parametrize(
    ("value", "warning"), [("cuda", "not installed"), ("abacus", "expected cpu, cuda")]
)
def test_a_forced_runtime_that_is_missing_warns_and_leaves_the_cpu(site, value, warning):
    site.install("vulkan")
    package, _, warnings = site.choice(BURNISH_RUNTIME=value)
    assert package == "burnish"
    assert warning in warnings


def test_another_version_is_passed_over_before_its_library_is_loaded(site):
    site.install("cuda", version="0.0.1")
    site.spoil("burnish_cuda")
    site.install("vulkan")
    package, reasons, warnings = site.choice(driver=True)
    assert package == "burnish_vulkan"
    assert f"version 0.0.1, and burnish is {VERSION}" in reasons["cuda"]
    assert "version 0.0.1" in warnings


def test_a_damaged_runtime_leaves_the_cpu(site):
    site.install("vulkan")
    damaged = site.spoil("burnish_vulkan")
    site.install("cuda")
    site.spoil("burnish_cuda").unlink()
    package, reasons, warnings = site.choice()
    assert package == "burnish"
    assert str(damaged) in reasons["vulkan"] and str(damaged) in warnings
    assert "no library" in reasons["cuda"]


def test_a_folder_left_by_an_uninstall_is_no_runtime(site):
    (site.folder / "burnish_vulkan" / "__pycache__").mkdir(parents=True)
    package, reasons, warnings = site.choice()
    assert (package, reasons["vulkan"], warnings) == ("burnish", "it is not installed", "")


def test_a_runtime_stands_in_for_the_core_without_loading_it(site):
    site.install("vulkan")
    site.spoil("burnish")
    script = """
import sys, burnish._core
assert burnish._core is sys.modules["burnish._core"]
assert "importlib.metadata" not in sys.modules
print(burnish.smoke_test("cpu"), burnish.summary(), sep="\\n")
"""
    text = site.run(script).stdout
    assert "compiled training ok" in text and "Runtime: burnish-vulkan" in text


@pytest.mark.slow
def test_pickles_pass_between_runtimes(site):
    site.install("vulkan")
    write = "import pickle, burnish as bn; open('x', 'wb').write(pickle.dumps(bn.arange(3)))"
    read = "import pickle; print(pickle.load(open('x', 'rb')).tolist())"
    for writer, reader in (("vulkan", "cpu"), ("cpu", "vulkan")):
        site.run(write, BURNISH_RUNTIME=writer)
        assert b"burnish_vulkan" not in (site.folder / "x").read_bytes()
        assert site.run(read, BURNISH_RUNTIME=reader).stdout == "[0, 1, 2]\n"


def test_a_cuda_runtime_is_told_where_nvidias_packages_are(site):
    site.install("cuda")
    site.spoil("burnish_cuda").unlink()
    (site.folder / "burnish_cuda" / "_core.py").write_text(f"""
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location(__name__, {str(LIBRARY)!r})
spec.loader.exec_module(real := module_from_spec(spec))
globals().update(vars(real), BACKENDS=("cuda",), set_nvidia_folders=print)
""")
    folder = site.folder / "elsewhere" / "nvidia" / "cu13"
    folder.mkdir(parents=True)
    result = site.run("import sys; sys.path.append('elsewhere'); import burnish")
    assert result.stdout == f"{[str(folder)]}\n"


def test_summary_describes_gpus_and_survives_one_that_fails(monkeypatch):
    def device_info(device):
        if device == "cuda:0":
            raise bn.DeviceError("device_info", "the card is busy")
        facts = {"name": "llvmpipe", "memory": 2**31, "dtypes": [bn.float32]}
        return facts | {"driver": "Mesa 26", "software": True}

    monkeypatch.setattr(_core, "devices", lambda: ["cuda:0", "vulkan:0"])
    monkeypatch.setattr(_core, "device_info", device_info)
    monkeypatch.setattr(_core, "BACKENDS", ("cuda", "vulkan"))
    monkeypatch.setattr(_core, "kernel_cache", lambda: "/kernels")
    monkeypatch.setattr(_runtime, "PASSED_OVER", {"cuda": "absent", "metal": "it needs macOS"})
    text = bn.summary()
    assert (
        "(cpu, cuda, vulkan)\n  not burnish-metal: it needs macOS\nKernel cache: /kernels" in text
    )
    assert "cuda:0: does not start (the card is busy)\nvulkan:0: llvmpipe (software" in text
    assert "memory: 2.0 GiB\n  driver: Mesa 26\n  dtypes: float32" in text


MATURIN = """
import os, sys, tomllib
from pathlib import Path
if "--version" in sys.argv:
    sys.exit(print("maturin 1.17.0"))
assert "RUSTFLAGS" not in os.environ
project = tomllib.loads(Path("pyproject.toml").read_text())
assert Path(project["tool"]["maturin"]["manifest-path"]).is_file()
print("licences of", Path("LICENSE-crates.txt").read_text(), end="")
print("target", os.environ.get("CARGO_TARGET_DIR"))
print("options", *sys.argv[sys.argv.index("--out") + 2 :])
out = Path(sys.argv[sys.argv.index("--out") + 1])
out.mkdir(exist_ok=True)
with open(out / f"{project['project']['name'].replace('-', '_')}-new.whl", "wb") as wheel:
    wheel.truncate(int(os.environ.get("WHEEL_BYTES", 1)))
"""


@pytest.fixture
def checkout(tmp_path):
    """What `build.sh` reads, in a folder with a space in its name."""
    folder = tmp_path / "a checkout"
    shutil.copytree(ROOT / "runtimes", folder / "runtimes")
    (folder / "rust" / "python").mkdir(parents=True)
    for name in ("build.sh", "Cargo.toml", "LICENSE", "pyproject.toml", "rust/python/Cargo.toml"):
        shutil.copy(ROOT / name, folder / name)
    (folder / "notices.sh").write_text('echo "$@"')
    return folder


def build(checkout, *arguments, system="Linux", driver="", **variables):
    """Run `build.sh` from outside the checkout, with stand-ins for the tools that it calls."""
    tools = checkout.parent / "tools"
    tools.mkdir(exist_ok=True)
    (tools / "maturin.py").write_text(MATURIN)
    (tools / "ziglang.py").write_text('print("0.16.0")')
    scripts = {
        "maturin": f'exec "{sys.executable}" "$0.py" "$@"',
        "cargo": "exit 1",
        "cc": 'echo "/lib/${1#-print-file-name=}"',
        "uname": f"echo {system}",
        "nvidia-smi": f"echo {driver}" if driver else "exit 9",
    }
    for name, script in scripts.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    variables |= {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "PYTHON": sys.executable}
    variables["PYTHONPATH"] = str(tools)
    command = ["bash", checkout / "build.sh", *arguments]
    return subprocess.run(
        command, cwd=checkout.parent, env=os.environ | variables, capture_output=True, text=True
    )


@pytest.mark.parametrize("kind", ["cuda", "vulkan", "metal"])
def test_build_makes_a_runtime_pinned_to_cargos_version(checkout, kind):
    result = build(checkout, kind, system="Darwin" if kind == "metal" else "Linux")
    assert result.returncode == 0, result.stderr
    assert f"dist/burnish_{kind}-new.whl" in result.stdout.split("pip install")[1]
    assert all(f"licences of burnish-python {each}\n" in result.stdout for each in ("cpu", kind))
    folder = checkout / "build" / kind
    settings = tomllib.loads((folder / "pyproject.toml").read_text())
    pin, *others = settings["project"]["dependencies"]
    assert (settings["project"]["version"], pin) == (VERSION, f"burnish=={VERSION}")
    assert "nvidia-cuda-nvrtc>=13,<14" in others if kind == "cuda" else not others
    assert settings["tool"]["maturin"]["features"] == [kind]
    assert settings["tool"]["maturin"]["module-name"] == f"burnish_{kind}._core"
    assert f'__version__ = "{VERSION}"' in (folder / f"burnish_{kind}" / "__init__.py").read_text()


def test_build_makes_two_runtimes_beside_one_wheel_of_burnish(checkout):
    result = build(checkout, "cuda", "vulkan")
    built = [line.split()[-1] for line in result.stdout.splitlines() if "licences of" in line]
    assert built == ["cpu", "cuda", "vulkan"], result.stderr
    assert len(os.listdir(checkout / "dist")) == 3


def test_each_wheel_for_linux_is_linked_for_old_systems_with_their_unwinder(checkout):
    options = "options --strip --zig --auditwheel check -- -C link-arg=/lib/libgcc_s.so.1\n"
    assert build(checkout, "vulkan").stdout.count(options) == 2
    assert build(checkout, "metal", system="Darwin").stdout.count("options --strip\n") == 2


def test_build_replaces_only_its_own_wheels(checkout):
    (checkout / "dist").mkdir()
    for name in ("burnish-old.whl", "burnish_cuda-old.whl", "burnish_plugin-1.whl"):
        (checkout / "dist" / name).touch()
    assert build(checkout, "cpu").returncode == 0
    assert sorted(os.listdir(checkout / "dist")) == ["burnish-new.whl", "burnish_plugin-1.whl"]


def test_both_builds_share_the_callers_target_folder_and_drop_its_flags(checkout):
    result = build(checkout, "vulkan", CARGO_TARGET_DIR="out", RUSTFLAGS="-g")
    assert result.stdout.count(f"target {checkout.parent / 'out'}\n") == 2, result.stderr


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"system": "Darwin"}, "metal, since this is macOS"),
        ({"driver": "580.65.06"}, "cuda, since NVIDIA's driver 580"),
        ({"driver": "570.86"}, "vulkan, since NVIDIA's driver is 570"),
    ],
)
def test_build_picks_for_the_machine_and_says_why(checkout, machine, message):
    assert message in build(checkout, **machine).stdout
    assert (checkout / "dist" / f"burnish_{message.split(',')[0]}-new.whl").exists()


@pytest.mark.parametrize(
    ("kind", "variables", "message"),
    [
        ("rocm", {}, "usage"),
        ("metal", {}, "needs macOS"),
        ("vulkan", {"WHEEL_BYTES": "30000001"}, "over the limit of 30 MB"),
    ],
)
def test_build_refuses(checkout, kind, variables, message):
    result = build(checkout, kind, **variables)
    assert result.returncode == 1 and message in result.stderr
    assert "pip install" not in result.stdout
