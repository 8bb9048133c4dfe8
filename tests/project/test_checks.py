"""What the Makefile's targets would run."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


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
