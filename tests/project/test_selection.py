"""Which tests the quick tier and the marker `sampled` keep."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

TESTS = """
import pytest

many = pytest.mark.parametrize("case", range(40))

def test_alone(): ...

@many
def test_many(case): ...

@many
@pytest.mark.quick
def test_quick(case): ...

@pytest.mark.slow
def test_slow(): ...

@pytest.mark.capi
def test_capi(): ...

@many
@pytest.mark.sampled(4)
def test_sampled_on_the_cpu(case): ...

@many
@pytest.mark.vulkan
@pytest.mark.sampled(4)
def test_sampled(case): ...
"""


@pytest.fixture
def kept(tmp_path):
    """Gives the number of cases that each of `TESTS` keeps."""
    (tmp_path / "test_some.py").write_text(TESTS)

    def kept(*options, full="0"):
        path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        output = subprocess.check_output(
            [sys.executable, "-m", "pytest", "-p", "selection", "--collect-only", "-q", *options],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": path, "BURNISH_TEST_FULL": full},
            text=True,
        )
        lines = [line for line in output.splitlines() if line.startswith("test_some.py::")]
        return Counter(line.split("::test_")[1].partition("[")[0] for line in lines)

    return kept


def test_the_quick_tier_has_some_of_each_test_that_is_light_and_needs_nothing(kept):
    assert kept("--quick") == {"alone": 1, "many": 3, "quick": 40, "sampled_on_the_cpu": 3}


@pytest.mark.lavapipe
def test_only_a_gpu_in_software_gets_a_sample_and_only_unless_all_are_asked_for(kept):
    usual = kept()
    assert (usual["sampled"], usual["sampled_on_the_cpu"]) == (10, 40)
    assert kept(full="1")["sampled"] == kept("-k", "sampled")["sampled"] == 40
