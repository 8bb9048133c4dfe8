"""`./build.sh c`, `ios` and `android`, with stand-ins for the tools that they call."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from capi.tools import HEADER, ROOT, TIMEOUT

IOS = ["aarch64-apple-ios", "aarch64-apple-ios-sim", "x86_64-apple-ios"]
ANDROID = {"arm64-v8a": "aarch64-linux-android", "x86_64": "x86_64-linux-android"}

# Each library that `cargo` makes holds the facts of its build, as a line of JSON.
STAND_IN = """
import json, os, shutil, sys
from pathlib import Path
tool, *arguments = sys.argv[1:]
def after(flag):
    return [value for before, value in zip(arguments, arguments[1:]) if before == flag]
if tool == "cargo":
    assert "RUSTFLAGS" not in os.environ and Path("Cargo.toml").is_file()
    assert {"rustc", "--release", "--locked"} <= set(arguments) and after("-p") == ["burnish-capi"]
    if "BROKEN" in os.environ:
        sys.exit("error: could not compile")
    target = "".join(after("--target"))
    linker = os.environ.get(f"CARGO_TARGET_{target.upper().replace('-', '_')}_LINKER")
    facts = dict(target=target, features=after("--features"), flags=after("-C"), linker=linker)
    folder = Path(*after("--target-dir"), target, "release")
    folder.mkdir(parents=True, exist_ok=True)
    kinds = {
        "staticlib": "libburnish.a burnish.lib",
        "cdylib": "libburnish.so libburnish.dylib burnish.dll burnish.dll.lib",
    }
    for name in " ".join(kinds[kind] for kind in after("--crate-type") or kinds).split():
        (folder / name).write_text(json.dumps(facts) + "\\n")
    if after("--print") == ["native-static-libs"]:
        print("note: native-static-libs: -lone -ltwo", file=sys.stderr)
elif tool == "lipo":
    Path(*after("-output")).write_text("".join(Path(p).read_text() for p in arguments[1:-2]))
else:
    for at, (library, headers) in enumerate(zip(after("-library"), after("-headers"), strict=True)):
        folder = Path(*after("-output"), str(at))
        shutil.copytree(headers, folder / "Headers")
        shutil.copy(library, folder)
"""


class Checkout:
    """What the scripts read, in a folder with a space in its name."""

    def __init__(self, outside):
        self.outside, self.root = outside, outside / "a checkout"
        self.dist, self.ndk = self.root / "dist", outside / "an ndk"
        (self.root / HEADER.relative_to(ROOT)).parent.mkdir(parents=True)
        for name in ("build.sh", "Cargo.toml", "rust/capi/build.sh", HEADER.relative_to(ROOT)):
            shutil.copy(ROOT / name, self.root / name)
        (self.root / "notices.sh").write_text('echo "$@"')
        self.linkers = self.ndk / "toolchains/llvm/prebuilt/linux-x86_64/bin"
        self.linkers.mkdir(parents=True)
        for target in ANDROID.values():
            (self.linkers / f"{target}24-clang").touch()
        for target in (*IOS, *ANDROID.values()):
            (outside / "rustlib" / target).mkdir(parents=True)
        (outside / "tools").mkdir()
        (outside / "stand_in.py").write_text(STAND_IN)

    def build(self, *arguments, system="Linux", xcode=True, **variables):
        stand_in = f'exec "{sys.executable}" -S "{self.outside}/stand_in.py"'
        scripts = {name: f'{stand_in} {name} "$@"' for name in ("cargo", "lipo", "xcodebuild")}
        scripts |= {
            "rustc": f'echo "{self.outside}/rustlib/$4"',
            "uname": f"echo {system}",
            "xcrun": f"exit {int(not xcode)}",
            "nvidia-smi": "echo 580.1",
        }
        for name, script in scripts.items():
            (self.outside / "tools" / name).write_text(f"#!/bin/sh\n{script}\n")
            (self.outside / "tools" / name).chmod(0o755)
        path = f"{self.outside / 'tools'}{os.pathsep}{os.environ['PATH']}"
        # Only the wheels need Python.
        defaults = {"PATH": path, "PYTHON": "false", "ANDROID_NDK_HOME": str(self.ndk)}
        return subprocess.run(
            ["bash", self.root / "build.sh", *arguments],
            cwd=self.outside,
            env=defaults | variables,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )

    def files(self):
        found = (path for path in self.dist.rglob("*") if path.is_file())
        return {path.relative_to(self.dist).as_posix() for path in found}

    def facts(self, name):
        return [json.loads(line) for line in (self.dist / name).read_text().splitlines()]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(
    ("system", "kind", "libraries", "flag"),
    [
        ("Linux", "cpu", "libburnish.a libburnish.so", "-soname,libburnish.so"),
        ("Linux", "vulkan", "libburnish.a libburnish.so", "-soname,libburnish.so"),
        (
            "Darwin",
            "metal",
            "libburnish.a libburnish.dylib",
            "-install_name,@rpath/libburnish.dylib",
        ),
        ("MINGW64_NT-10.0", "cuda", "burnish.lib burnish.dll burnish.dll.lib", None),
    ],
)
def test_c_gathers_the_header_and_the_systems_libraries(checkout, system, kind, libraries, flag):
    result = checkout.build("c", kind, system=system)
    assert result.returncode == 0, result.stderr
    libraries = [f"c/lib/{name}" for name in libraries.split()]
    assert checkout.files() == {"c/include/burnish.h", "c/LICENSE-crates.txt", *libraries}
    assert (checkout.dist / "c/LICENSE-crates.txt").read_text() == f"burnish-capi {kind}\n"
    assert (checkout.dist / "c/include/burnish.h").read_bytes() == HEADER.read_bytes()
    [facts] = checkout.facts(libraries[1])
    assert facts["features"] == ["" if kind == "cpu" else kind]
    assert facts["flags"] == ([f"link-arg=-Wl,{flag}"] if flag else [])
    assert result.stdout.endswith("A static link also needs: -lone -ltwo\n")


def test_c_picks_for_the_machine_and_uses_the_callers_target_folder(checkout):
    result = checkout.build("c", CARGO_TARGET_DIR="out", RUSTFLAGS="-g")
    assert "cuda, since NVIDIA's driver 580 is installed. To choose: ./build.sh c " in result.stdout
    assert checkout.facts("c/lib/libburnish.so")[0]["features"] == ["cuda"]
    assert (checkout.outside / "out/release/libburnish.so").is_file()


def test_only_a_build_that_succeeds_replaces_the_last_one(checkout):
    (checkout.dist / "c").mkdir(parents=True)
    for name in ("c/old", "burnish-old.whl"):
        (checkout.dist / name).touch()
    result = checkout.build("c", "cpu", BROKEN="1")
    assert result.returncode == 1 and "could not compile" in result.stdout
    assert checkout.files() == {"c/old", "burnish-old.whl"}
    assert checkout.build("c", "cpu").returncode == 0
    assert checkout.files() & {"c/old", "burnish-old.whl"} == {"burnish-old.whl"}


def test_ios_has_a_slice_for_devices_and_one_for_both_simulators(checkout):
    result = checkout.build("ios", system="Darwin")
    assert result.returncode == 0, result.stderr
    slices = [f"ios/CBurnish.xcframework/{at}" for at in range(2)]
    parts = ["libburnish.a", "Headers/CBurnish/burnish.h", "Headers/CBurnish/module.modulemap"]
    files = {f"{folder}/{part}" for folder in slices for part in parts}
    assert checkout.files() == {*files, "ios/LICENSE-crates.txt"}
    assert (checkout.dist / "ios/LICENSE-crates.txt").read_text().split()[2:] == IOS
    targets = [[each["target"] for each in checkout.facts(f"{it}/{parts[0]}")] for it in slices]
    assert targets == [IOS[:1], IOS[1:]]
    words = (checkout.dist / slices[0] / parts[2]).read_text().split()
    assert " ".join(words) == 'module CBurnish { header "burnish.h" export * }'


@pytest.mark.parametrize("variable", ["ANDROID_NDK_HOME", "ANDROID_NDK_ROOT"])
def test_android_links_each_abi_with_the_ndk_for_large_pages(checkout, variable):
    result = checkout.build("android", **{"ANDROID_NDK_HOME": "", variable: str(checkout.ndk)})
    assert result.returncode == 0, result.stderr
    libraries = {f"android/jniLibs/{abi}/libburnish.so": target for abi, target in ANDROID.items()}
    assert checkout.files() == {
        "android/include/burnish.h",
        "android/LICENSE-crates.txt",
        *libraries,
    }
    for library, target in libraries.items():
        [facts] = checkout.facts(library)
        assert (facts["target"], facts["features"]) == (target, [])
        assert facts["linker"] == str(checkout.linkers / f"{target}24-clang")
        flags = ["-soname,libburnish.so", "-z,max-page-size=16384"]
        assert facts["flags"] == [f"link-arg=-Wl,{flag}" for flag in flags]


@pytest.mark.parametrize(
    ("arguments", "machine", "message"),
    [
        ("c rocm", {}, "usage"),
        ("c ios", {}, "usage"),
        ("c cpu cuda", {}, "usage"),
        ("android vulkan", {}, "usage"),
        ("c metal", {}, "metal needs macOS; use ./build.sh c vulkan"),
        ("ios", {}, "ios needs macOS"),
        ("ios", {"system": "Darwin", "xcode": False}, "no iphoneos SDK; install Xcode"),
        ("ios", {"system": "Darwin"}, "run: rustup target add aarch64-apple-ios-sim\n"),
        ("android", {"ANDROID_NDK_HOME": ""}, "found no Android NDK"),
        ("android", {"ANDROID_NDK_HOME": "/"}, "found no aarch64-linux-android24-clang in /"),
        ("android", {}, "run: rustup target add x86_64-linux-android\n"),
    ],
)
def test_build_says_what_is_wrong_or_missing(checkout, arguments, machine, message):
    for target in ("aarch64-apple-ios-sim", "x86_64-linux-android"):
        (checkout.outside / "rustlib" / target).rmdir()
    result = checkout.build(*arguments.split(), **machine)
    assert result.returncode == 1 and message in result.stderr
    assert not checkout.files() and not (checkout.root / "target").exists()
