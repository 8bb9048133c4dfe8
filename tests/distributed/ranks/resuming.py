"""Checkpoints of two ranks. It resumes `theirs*` in the folder, and leaves `ours*` unfinished."""

import os
import signal
import sys
from pathlib import Path

import pytest

import burnish as bn
from burnish import distributed as dist
from distributed.launch import leave, run_checks
from distributed.resumable import plain, run
from train.common import At, Crash, fit, mlp

signal.signal(signal.SIGINT, signal.default_int_handler)
dist.init()
RANK = dist.rank()
# Rank 1 is as on a host that cannot see rank 0's disk.
FOLDER = Path(sys.argv[1], *["elsewhere"] * RANK)


def saved_step(name):
    step = 0 if RANK else bn.load(FOLDER / name / "checkpoint.safetensors")["step"]
    return dist.broadcast(step).item()


def check_a_resumed_run_has_the_same_bits():
    unbroken = run(None)
    run(FOLDER / "epochs", epochs=1)
    assert run(FOLDER / "epochs", seed_of_model=1) == unbroken
    for step in (3, 10, 15):
        with pytest.raises(Crash):
            run(FOLDER / "steps", At(step), checkpoint_every=1, seed_of_model=step * (step > 3))
        assert saved_step("steps") == step - 1
    assert run(FOLDER / "steps", At(14), seed_of_model=2) == unbroken

    interrupt = At(9, lambda run: RANK == 1 and os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run(FOLDER / "interrupted", interrupt)
    assert saved_step("interrupted") == 9
    assert run(FOLDER / "interrupted", seed_of_model=3) == unbroken


def check_a_job_has_its_folder_to_itself():
    def intrude(run):
        with pytest.raises(bn.FileError, match="another run is using"):
            fit(mlp(), checkpoint=FOLDER / "locked")

    fit(mlp(), checkpoint=FOLDER / "locked", callbacks=At(1, intrude))


def check_a_save_waits_for_the_update():
    with pytest.raises(Crash):
        run(FOLDER / "groups", At(5), accumulate=3, checkpoint_every=2)
    assert saved_step("groups") == 3
    assert run(FOLDER / "groups", At(3), accumulate=3, seed_of_model=1) == run(None, accumulate=3)


def check_every_rank_refuses_another_run():
    with pytest.raises(bn.FormatError, match="is of another run"):
        fit(mlp(), checkpoint=FOLDER / "steps")
    if RANK == 0:
        (FOLDER / "steps" / "checkpoint.safetensors").write_bytes(b"damaged")
    with pytest.raises(bn.FormatError, match="cannot resume"):
        run(FOLDER / "steps")


def check_other_numbers_of_ranks():
    for name, options in {"ours": {}, "ours-still": {"lr": 0}}.items():
        with pytest.raises(Crash):
            plain(FOLDER / name, 4, At(4), checkpoint_every=1, **options)
    finished = {
        "theirs": plain(FOLDER / "theirs", 4, At(4), accumulate=3),
        "theirs-still": plain(FOLDER / "theirs-still", 4, At(1), lr=0),
    }
    leave(sys.argv[1], RANK, finished)
    assert not Path(sys.argv[1], "elsewhere").exists()


run_checks(globals())
