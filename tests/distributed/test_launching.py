"""Starting with and without a launcher or MPI, and ending when a rank fails."""

import sys
import textwrap

import pytest

from burnish.distributed import _launch
from distributed.launch import mpirun, program, run, succeeded


def python(script):
    prelude = "import os, sys, burnish as bn\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(script)]


def test_with_no_launcher_there_is_a_world_of_one():
    script = """
        from train.common import bits, fit, stateful

        def trained():
            model, opt = stateful()
            return dict(fit(model, optimizer=opt)), bits(model, opt)

        before, threads = trained(), bn.get_num_threads()
        assert not [name for name in sys.modules if "distributed" in name or "mpi4py" in name]
        d = bn.distributed
        assert "mpi4py" not in sys.modules
        d.init()
        assert (d.rank(), d.local_rank(), d.world_size()) == (0, 0, 1)
        assert (trained(), bn.get_num_threads()) == (before, threads)
    """
    assert succeeded(run(python(script))) == ""


def test_the_users_own_mpi_is_accepted_and_left_alone():
    script = """
        import mpi4py
        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI
        from burnish.distributed import _buckets

        world = MPI.COMM_WORLD
        # A message that is under way must not be taken for one of Burnish's.
        sent = world.isend("hello", 1 - world.rank)
        bn.distributed.init()
        _buckets.BUCKET_BYTES = 1
        assert [x.item() for x in bn.distributed.all_reduce([1, 2, 3], "sum")] == [2, 4, 6]
        assert world.recv() == "hello"
        sent.wait()
        MPI.Finalize()
        try:
            bn.distributed.barrier()
        except bn.DeviceError as error:
            print(error)
    """
    assert succeeded(mpirun(2, python(script))).count("barrier: MPI has ended") == 2


def test_mpi_that_mpi4py_was_told_not_to_start():
    script = "bn.distributed.init(); print('sum', bn.distributed.all_reduce(2, 'sum').item())"
    shown = succeeded(mpirun(2, python(script), MPI4PY_RC_INITIALIZE=0))
    assert shown.count("sum") == shown.count("4") == 2


INIT = """
try:
    bn.distributed.init()
except bn.BurnishError as error:
    print(type(error).__name__, error)
"""


def test_without_mpi4py_or_without_mpi(tmp_path):
    hidden = succeeded(run(python("sys.modules['mpi4py'] = None" + INIT)))
    no_library = succeeded(run(python(INIT), MPI4PY_LIBMPI=tmp_path / "libmpi.so"))
    for shown in (hidden, no_library):
        assert shown.startswith("MissingExtra init: cannot start MPI")
        assert "pip install mpi4py" in shown and "pip install mpich" in shown


def test_a_launcher_that_mpi_does_not_understand():
    names = ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "WORLD_SIZE"]
    script = "".join(
        f"os.environ['{name}'] = '4'{INIT}del os.environ['{name}']\n" for name in names
    )
    # mpi4py has its own warning for some of these.
    lines = succeeded(run(python(script), PYTHONWARNINGS="ignore")).splitlines()
    for name, line in zip(names, lines, strict=True):
        assert line.startswith(f"DeviceError init: the launcher shows several tasks ({name}=4)")
    assert succeeded(mpirun(1, python(INIT), SLURM_NTASKS=4)) == ""


@pytest.mark.parametrize(
    ("how", "texts"),
    [
        ("raises", ["Rank 1 of 2 failed", "AssertionError: on rank 1"]),
        ("raises_in_fit", ["Rank 1 of 2 failed", "Crash"]),
        ("exits", ["caught all_reduce: rank 1 has exited", "barrier: rank 1 has exited"]),
        ("finalizes", ["caught all_reduce: rank 1 has exited", "barrier: rank 1 has exited"]),
        ("stuck", ["caught all_reduce: rank 0 has waited 1 seconds", "Rank 0 left a collective"]),
        ("before_init", ["AssertionError: before init", "not every rank called init"]),
        ("nccl_differs", ["nccl is False on rank 0 and True on rank 1"]),
    ],
)
def test_a_failure_on_one_rank_ends_the_job(how, texts):
    ended = mpirun(2, program("failing", how))
    assert ended.returncode and all(text in ended.stdout for text in texts), ended.stdout


def test_a_rank_takes_its_share_of_the_cores():
    everything, low, high = frozenset(range(8)), frozenset(range(4)), frozenset(range(4, 8))
    assert _launch.thread_share(8, everything, [everything] * 3) == 2
    assert _launch.thread_share(8, everything, [everything] * 9) == 1
    # The launcher has bound the ranks to sockets, or a container's quota is below its cores.
    assert _launch.thread_share(4, low, [low, high]) == 4
    assert _launch.thread_share(4, low, [low, high, low, high]) == 2
    assert _launch.thread_share(4, everything, [everything] * 2) == 2
