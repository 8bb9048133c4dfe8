"""Rank 1 fails in the way that is named. Rank 0 would otherwise never end."""

import os
import sys
import threading

how, is_failing = sys.argv[1], os.environ["PMI_RANK"] == "1"
forever = threading.Event().wait
assert not (how == "before_init" and is_failing), "before init"

import burnish as bn  # noqa: E402
from burnish import distributed as dist  # noqa: E402
from train.common import At, fit, mlp  # noqa: E402

if how == "before_init":
    dist.init(start_timeout=1)
if how == "finalizes":
    from mpi4py import MPI

dist.init(timeout=1 if how == "stuck" else None, nccl=how == "nccl_differs" and is_failing)
if how == "raises":
    # Neither a thread that never ends nor a rank that is busy elsewhere may hold the job up.
    threading.Thread(target=forever).start()
    assert not is_failing, "on rank 1"
    forever()
if how == "raises_in_fit":
    fit(mlp(), callbacks=[At(2)] * is_failing)
if is_failing:
    {"exits": sys.exit, "stuck": forever, "finalizes": lambda: MPI.Finalize()}[how]()
    sys.exit()
try:
    dist.all_reduce(bn.ones(3))
except bn.DeviceError as error:
    print("caught", error, flush=True)
if how != "stuck":
    dist.barrier()
