"""A run on two ranks, in which rank 1 is killed if a step is given, and otherwise its sequel."""

import os
import signal
import sys

import numpy as np

import burnish as bn
from burnish import distributed as dist
from distributed.launch import leave
from distributed.resumable import run
from distributed.scenarios import shuffled_with_metrics
from train.common import At

dist.init()
folder, rank = sys.argv[1], dist.rank()
if len(sys.argv) > 2:
    kill = At(int(sys.argv[2]), lambda run: rank == 1 and os.kill(os.getpid(), signal.SIGKILL))
    run(folder, kill, checkpoint_every=1)
    sys.exit("rank 1 was not killed")

outcomes = {
    # Step 9 is in the checkpoint, so making it again would crash.
    "resumed": run(folder, At(9), seed_of_model=1),
    "unbroken": run(None),
    "shuffled_with_metrics": shuffled_with_metrics(4, rank),
    "local_rank": dist.local_rank(),
}
ramps = [np.arange(300_000, dtype=np.float32) * (i + 1) for i in range(3)]
sums = bn.jit(dist.all_reduce)([ramp * (rank + 1) for ramp in ramps], "sum")
for total, ramp in zip(sums, ramps, strict=True):
    np.testing.assert_array_equal(total, 3 * ramp)
leave(folder, rank, outcomes)
