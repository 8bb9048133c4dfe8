"""How many threads there are at first."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import burnish as bn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets the cores of a process")


def first_count(setting=None, before=""):
    script = f"import os\n{before}\nimport burnish as bn\nprint(bn.get_num_threads())"
    variables = os.environ | ({} if setting is None else {"OMP_NUM_THREADS": setting})
    return int(subprocess.check_output([sys.executable, "-c", script], env=variables))


@pytest.fixture(scope="module")
def cores():
    count = first_count()
    assert 1 <= count <= len(os.sched_getaffinity(0))
    return count


def test_the_tests_have_every_core(cores):
    assert bn.get_num_threads() == cores


@pytest.mark.parametrize("setting", ["1", " 1 ,4"])
def test_omp_num_threads_lowers_the_count(setting):
    assert first_count(setting) == 1


@pytest.mark.parametrize("setting", ["", "0", "-1", "1.5", "\udcff", "1000"])
def test_omp_num_threads_is_ignored_if_it_is_no_count_or_is_above_the_cores(setting, cores):
    assert first_count(setting) == cores


def test_the_count_follows_the_cores_that_the_process_may_use():
    assert first_count("2", "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == 1


def test_set_num_threads_overrides_the_variable():
    assert first_count("1", "import burnish; burnish.set_num_threads(3)") == 3


def test_workers_that_sleep_and_wake_keep_their_cores():
    x, allowed = bn.ones(1 << 20), os.sched_getaffinity(0)
    for _ in range(30):
        time.sleep(0.002)
        assert (x + x).sum().item() == 1 << 21
    names = Path("/proc/self/task").glob("*/comm")
    workers = [int(name.parent.name) for name in names if name.read_text().startswith("burnish-")]
    assert len(workers) >= bn.get_num_threads() - 1
    assert all(os.sched_getaffinity(worker) == allowed for worker in workers)
