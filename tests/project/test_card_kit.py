"""The card kit's runner and its pytest plugin, with stand-ins for the wheels and for the card."""

import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "kit"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kit is for Linux")

# It says how it was called, and then does what `FATE` has for that call.
STAND_IN = """
import os, sys
runtimes = [name for name in ("cuda", "vulkan") if any(f"burnish_{name}" in p for p in sys.path)]
kernels = os.environ.get("BURNISH_GPU_KERNELS")
call = f"{os.path.basename(sys.argv[0])} {' '.join(sys.argv[1:])} with {runtimes} and {kernels}"
print(call)
exec(next((act for words, act in eval(os.environ["FATE"]).items() if words in call), ""))
"""


@pytest.fixture
def kit(tmp_path):
    folder = tmp_path / "kit"
    for name in ("bench/kernels", "bench/run", "bench/small_steps", "examples/mnist"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text(STAND_IN)
    (folder / "COMMIT").write_text("abc123\n")
    (folder / "wheels").mkdir()
    wheels = {
        "burnish": {
            "burnish/__main__.py": STAND_IN,
            "burnish/__init__.py": "class DeviceError(Exception): pass\n"
            "def device_info(device): return {'software': device == 'vulkan'}",
        },
        "burnish_cuda": {"burnish_cuda/__init__.py": ""},
        "burnish_vulkan": {"burnish_vulkan/__init__.py": ""},
        "pytest": {"pytest/__init__.py": "raise SystemExit('the machine has its own')"},
        "carried": {"carried.py": "VALUE = 3"},
    }
    for name, files in wheels.items():
        with zipfile.ZipFile(folder / "wheels" / f"{name}-1-py3-none-any.whl", "w") as wheel:
            for file, text in files.items():
                wheel.writestr(file, text)
    for name in ("run.py", "card_tests.py"):
        shutil.copy(SOURCE / name, folder)
    return folder


def run(kit, *arguments, fate=None, **variables):
    """Return the exit status, the outcome of each step, and the report."""
    report = kit.parent / "report.md"
    command = [sys.executable, kit / "run.py", "--report", report, "--work", kit.parent / "work"]
    variables = {"PATH": str(kit), "CUDA_PATH": str(kit), "FATE": repr(fate or {})} | variables
    result = subprocess.run([*command, *arguments], env=variables, capture_output=True, text=True)
    text = report.read_text() if report.exists() else result.stderr
    rows = [line.split(" | ") for line in text.splitlines() if line.startswith("| ")][1:]
    return result.returncode, {f"{row[0][2:]} {row[1]}": row[2] for row in rows}, text


def test_steps_go_on_after_a_failure_a_crash_and_a_flood(kit):
    fate = {
        "smoke-test cuda": "sys.exit('a wrong sum')",
        "gpt-bfloat16 with ['cuda']": "os.kill(os.getpid(), 9)",
        "info": "print('x' * 10**6, 'the last word')",
    }
    stages = "start,sanitizer,bench-cuda-own"
    status, outcomes, report = run(kit, "--stages", stages, "--workloads", "mlp", fate=fate)
    assert status == 1
    assert {step: outcome for step, outcome in outcomes.items() if outcome != "passed"} == {
        "start smoke-cuda": "FAILED",
        "start gpt-bfloat16-cuda": "FAILED",
        "start hardware-vulkan": "FAILED",
        **dict.fromkeys((step for step in outcomes if "sanitizer" in step), "not run"),
    }
    assert list(outcomes)[-2:] == ["bench-cuda-own profile-mlp", "bench-cuda-own ratios-mlp"]
    assert "kernels.py mlp --device cuda with ['cuda'] and burnish" in report
    for words in ("abc123", "a wrong sum", "Killed", "runs in software", "the last word"):
        assert words in report
    assert len(report) < 20_000


def test_a_sanitizers_finding_comes_with_its_line(kit):
    (kit / "compute-sanitizer").write_text(
        f"#!{sys.executable}\n"
        + textwrap.dedent("""
            import os, pathlib, sys
            file = pathlib.Path(os.environ["BURNISH_KERNEL_DIR"], "add_1f.cu")
            file.parent.mkdir()
            file.write_text("int i = 7;\\n  out[i] = 0;\\n")
            if "racecheck" in sys.argv:
                sys.exit(f"========= at add+0x90 in {file}:2")
        """)
    )
    (kit / "compute-sanitizer").chmod(0o755)
    status, outcomes, report = run(kit, "--stages", "sanitizer")
    assert (status, outcomes["sanitizer memcheck"]) == (1, "passed")
    assert outcomes["sanitizer racecheck"] == "FAILED" and "add_1f.cu:2: out[i] = 0;" in report


def test_a_run_with_no_fault_has_status_0_and_a_wrong_name_runs_nothing(kit):
    status, outcomes, errors = run(kit, "--stages", "start,demo")
    assert (status, outcomes) == (2, {}) and "there is no 'demo'" in errors
    next(kit.glob("wheels/burnish_cuda-*")).unlink()
    status, outcomes, _ = run(kit, "--stages", "bench-cuda,bench-vulkan")
    assert (status, {step.split()[0] for step in outcomes}) == (0, {"bench-vulkan"})


def test_a_step_that_hangs_is_ended_with_its_children_and_the_next_stage_runs(kit, tmp_path):
    spec = importlib.util.spec_from_file_location("card_kit", kit / "run.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    # This pipe reaches its end only once every process that has opened it is gone.
    os.mkfifo(pipe := tmp_path / "pipe")
    hang = script.Step("hang", "cuda", ["sh", "-c", f"exec 3<>'{pipe}'; sleep 600 & wait"], 600)
    quick = script.Step("quick", "cuda", ["true"], 600)
    runner = script.Runner(tmp_path, tmp_path / "report.md", 1)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        runner.run("first", script.Stage(0.3, [[hang], [quick]]))
        os.set_blocking(reader.fileno(), True)
        assert reader.read() == b""
    runner.run("second", script.Stage(600, [[quick]]))
    assert [each.outcome for each in runner.results] == ["OUT OF TIME", "OUT OF TIME", "passed"]


TESTS = {
    "conftest.py": """
        import pytest, burnish
        lost = []

        @pytest.fixture(autouse=True)
        def device():
            yield
            if lost:
                raise burnish.DeviceError
    """,
    "test_table.py": """
        import pytest, carried, conftest, no_such_oracle.special

        @pytest.mark.parametrize("oracle", [abs, no_such_oracle.special.erf, round])
        def test_row(oracle):
            assert oracle(carried.VALUE) == 3

        def test_loss():
            conftest.lost.append(True)
            raise RuntimeError("an illegal address")
    """,
    "test_whole.py": "from no_such_oracle import table; ROWS = table()",
    "test_source.py": "open(__file__.replace('tests/test_source.py', 'Cargo.toml'))",
    "test_extra.py": "exec('import no_such_oracle', {})",
    "test_fault.py": "import burnish.no_such_module",
    "gpu/test_first.py": """
        import pytest

        @pytest.mark.parametrize("case", [1, 2])
        def test_wrong(case):
            assert case == 0

        def test_a_library_is_told_that_a_package_is_missing():
            with pytest.raises(ImportError):
                exec("import no_such_oracle", {})
    """,
}


@pytest.mark.slow
def test_tests_survive_a_lost_device_and_those_with_no_oracle_count_as_not_run(kit):
    (kit / "tests" / "gpu").mkdir(parents=True)
    for name, text in TESTS.items():
        marking = "\nimport pytest\npytestmark = pytest.mark.cuda\n"
        (kit / "tests" / name).write_text(textwrap.dedent(text) + marking)
    status, _, report = run(kit, "--stages", "tests-cuda", "--workers", "1")
    assert status == 1
    assert report.split("````")[1].strip().splitlines() == [
        "3 passed, 4 failed, 0 not reached",
        "Not run, since no_such_oracle is not installed: 1 tests, tests/test_extra.py, "
        "tests/test_whole.py",
        "Not run, since the kit has no Cargo.toml: tests/test_source.py",
        "FAILED tests/test_fault.py: ModuleNotFoundError: No module named 'burnish.no_such_module'",
        "FAILED tests/gpu/test_first.py::test_wrong[1] and 1 more of its cases: assert 1 == 0",
        "FAILED tests/test_table.py::test_loss: RuntimeError: an illegal address",
        "Exit status 1.",
    ]
