"""The Makefile's features and `.ci/check-gpu`, with stand-ins for whatever they would run."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STAGES = "build info smoke test demo-cuda demo-vulkan bench-cuda bench-vulkan"


def run(*command, **variables):
    # The make and the check that run these tests must not pass their settings on.
    variables = {"PATH": os.environ["PATH"]} | variables
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def plan(*arguments):
    """Return the commands that make would run on a bare machine."""
    result = run("make", "-C", ROOT, "--dry-run", "--always-make", *arguments)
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


STAND_IN = """#!/bin/sh
line="${0##*/} $1 $2 $3 $4 device=$BURNISH_DEVICE require=$BURNISH_TEST_REQUIRE"
echo $line >>"$LOG"
case $line in *${FAIL:-nothing}*) exit 1 ;; esac
"""


@pytest.fixture
def check_gpu(tmp_path):
    """Run the script, and return its status, the outcome of each stage, and what it called."""
    (tmp_path / ".ci").mkdir()
    script, log = shutil.copy(ROOT / ".ci" / "check-gpu", tmp_path / ".ci"), tmp_path / "log"
    log.touch()
    for name in ("make", "python3"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)

    def check_gpu(*stages, fail=""):
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        result = run(script, *stages, PATH=path, LOG=str(log), FAIL=fail)
        summary = result.stdout.partition("== Summary\n")[2].splitlines()
        outcomes = dict(line.split()[:2] for line in summary)
        return result.returncode, outcomes, log.read_text().splitlines()

    return check_gpu


@pytest.mark.parametrize(
    ("fail", "stage"),
    [
        ("", None),
        ("make check-gpu-setup FEATURES=cuda,vulkan", "build"),
        ("burnish info", "info"),
        ("software", "info"),
        ("smoke-test cuda", "smoke"),
        ("smoke-test vulkan", "smoke"),
        ("pytest*require=cuda,vulkan", "test"),
        ("mnist.py*device=cuda", "demo-cuda"),
        ("mnist.py*device=vulkan", "demo-vulkan"),
        ("run.py --strict --device cuda", "bench-cuda"),
        ("run.py --strict --device vulkan", "bench-vulkan"),
    ],
)
def test_check_gpu_goes_on_after_a_failure_and_reports_it(check_gpu, fail, stage):
    status, outcomes, _ = check_gpu(fail=fail)
    assert outcomes == {each: "FAILED" if each == stage else "passed" for each in STAGES.split()}
    assert status == (1 if stage else 0)


def test_a_stage_runs_alone_and_builds_nothing(check_gpu):
    calls = ["python3 examples/mnist.py device=vulkan require="]
    assert check_gpu("demo-vulkan") == (0, {"demo-vulkan": "passed"}, calls)


def test_an_unknown_stage_is_refused_before_any_runs(check_gpu):
    assert check_gpu("build", "demo") == (2, {}, [])
