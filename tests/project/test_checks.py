"""What the Makefile's targets and `.ci/run` would run."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# It notes each call, and fails the one that holds the words in FAIL.
STAND_IN = """#!/bin/sh
echo "${0##*/} $*" >>calls
case "${0##*/} $*" in *"$FAIL"*) echo "trouble in $FAIL" >&2 && exit 1 ;; esac
"""


def run(*command, **variables):
    # The make and the check that run these tests must not pass their settings on.
    variables = {"PATH": os.environ["PATH"]} | variables
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def plan(*arguments):
    """Return the commands that make would run on a bare machine."""
    result = run(
        "make", "-C", ROOT, "--dry-run", "--always-make", "--no-print-directory", *arguments
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_an_everyday_build_leaves_the_gpu_out():
    commands = "\n".join(plan("lint", "test", "bench", "demo"))
    for word in ("--features", "--workspace", "cuda"):
        assert word not in commands


def test_lint_and_test_share_one_build_with_the_features():
    commands = plan("lint", "test", "FEATURES=cuda,vulkan")
    (build,) = [command for command in commands if "--editable" in command]
    key, value = shlex.split(build)[-1].split("=")
    assert (key, shlex.split(value)) == ("maturin.build-args", ["--features", "cuda,vulkan"])
    assert any('--workspace --features "cuda,vulkan"' in command for command in commands)


@pytest.mark.parametrize(
    ("arguments", "groups"),
    [
        ("build FEATURES=vulkan", "build"),
        ("build FEATURES=cuda", "build cuda"),
        ("test FEATURES=vulkan,cuda", "build test cuda"),
        ("packages FEATURES=cuda", "build lint docs test machine-code cuda"),
        ("bench FEATURES=cuda", "build bench-cuda cuda"),
    ],
)
def test_nvrtc_is_installed_for_cuda_after_pytorch(arguments, groups):
    installs = [command for command in plan(*arguments.split()) if "--group " in command]
    assert [command.split()[-1] for command in installs] == groups.split()


@pytest.mark.parametrize(("arguments", "wheels"), [([], "dist"), (["WHEELS=mine"], "mine")])
def test_the_rehearsal_is_of_a_kit_of_new_wheels_unless_some_are_named(arguments, wheels):
    commands = plan("card-kit-rehearsal", *arguments)
    assert ("./build.sh cuda vulkan" in commands) == (not arguments)
    assert shlex.split(commands[-2])[1:] == ["kit/assemble.sh", wheels, "build/card-kit"]
    assert commands[-1] == "kit/rehearse.sh build/card-kit"


def run_ci(folder, failing):
    """Run `.ci/run` and the Makefile on stand-ins, and return the result and their calls."""
    programs = [".ci/install-tools", ".venv/bin/python", "bin/cargo"]
    for name in [*programs, "build/tools/bin/actionlint", "build/tools/bin/shellcheck"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    (folder / ".venv/.ready").touch()
    for name in (".ci/run", "Makefile", "pyproject.toml", "rust/capi/include/burnish.h"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    result = run("bash", folder / ".ci/run", PATH=path, FAIL=failing)
    return result, (folder / "calls").read_text().splitlines()


def test_ci_runs_each_command_of_the_checks_and_builds_once(tmp_path):
    result, calls = run_ci(tmp_path, "nothing at all")
    assert result.returncode == 0, result.stdout + result.stderr
    targets = ["lint", "docs", "test", "machine-code", "FEATURES=cuda,vulkan", "PYTEST_ARGS=--cov"]
    for line in "\n".join(plan(*targets)).replace("\\\n", "").splitlines():
        if line.startswith(("cargo", ".venv/bin/python")) and "pip>=" not in line:
            count = calls.count(" ".join(shlex.split(line)).removeprefix(".venv/bin/"))
            assert count == 1 or (count and line.endswith("--group cuda")), line


@pytest.mark.parametrize(
    "failing",
    [
        *("cargo build", "--editable", "--group test", "clippy --locked", "cargo test"),
        *("mypy", "mkdocs", "pytest", "machine_code.py"),
    ],
)
def test_a_failure_in_any_step_fails_ci_and_is_shown(tmp_path, failing):
    result, _ = run_ci(tmp_path, failing)
    assert result.returncode != 0
    assert f"trouble in {failing}" in result.stdout + result.stderr
