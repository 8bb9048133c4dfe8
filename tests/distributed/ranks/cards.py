"""Two ranks on GPUs, against NumPy and the CPU. The argument is `nccl` or `host`."""

import os
import sys

import numpy as np
import pytest

import burnish as bn
from burnish import distributed as dist
from burnish import nn
from burnish.distributed import _buckets
from gpu import simulator
from train.common import fit

USES_NCCL = sys.argv[1] == "nccl"
x = np.random.default_rng(0).normal(size=(8, 3))


def trained(batch_size):
    with bn.use_device("cpu"):
        bn.random.seed(0)
        model = nn.Linear(3, 1)
    model.to(bn.default_device())
    history = fit(model, (x, x[:, :1]), loss="mse", batch_size=batch_size, seed=0, epochs=3)
    return np.array([*history["loss"], *model.weight.tolist()[0]])


with bn.use_device("cpu"):
    alone = trained(4)

if not USES_NCCL:
    # A default that has already been found has to move too.
    bn.default_device()
else:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAKE_NCCL_FAILING_RANK", "1")
        with pytest.raises(bn.DeviceError, match=r"on rank 1, ncclCommInitRank .*Duplicate GPU"):
            dist.init(nccl=True)
dist.init(nccl=USES_NCCL)
rank, device = dist.rank(), bn.default_device()
assert str(device) == (f"cuda:{rank}" if device.kind == "cuda" else os.environ["BURNISH_DEVICE"])

names = ["float32", "int64", "float64", "uint64"]
names = [name for name in names if getattr(bn, name) in bn.device_info()["dtypes"]]
ranks = [{name: (np.arange(6) * 3 + 2**33 * r).astype(name) for name in names} for r in (0, 1)]
small = [{"flags": np.array([r, 1, 0], bool), "halves": np.float16([r, 2, 3])} for r in (0, 1)]
own = bn.tree.map(bn.asarray, ranks[rank])
mixed = bn.tree.map(bn.asarray, small[rank]) | {
    "host": bn.ones(2, device="cpu"),
    "end": own["int64"],
}

for name, total in dist.all_reduce(own, "sum").items():
    assert total.device == device
    np.testing.assert_array_equal(total.numpy(), ranks[0][name] + ranks[1][name], strict=True)
assert dist.all_reduce(own["float32"], "max").tolist() == ranks[1]["float32"].tolist()
gathered, received = dist.all_gather(mixed), dist.broadcast(mixed, 1)
for name in small[0]:
    assert gathered[name].tolist() == [each[name].tolist() for each in small]
    assert received[name].tolist() == small[1][name].tolist()
assert (str(gathered["host"].device), received["end"].tolist()[0]) == ("cpu", 2**33)
assert dist.broadcast(own["int64"][4:], 1).tolist() == ranks[1]["int64"][4:].tolist()

with pytest.MonkeyPatch.context() as patch:
    if USES_NCCL:
        patch.setattr(_buckets, "_to_host", lambda _: pytest.fail("a sum went through the host"))
    for dtype in (bn.float16, bn.bfloat16):
        total = dist.all_reduce(bn.asarray([rank + 0.5, 64], dtype), "sum")
        assert (total.dtype, total.device, total.tolist()) == (dtype, device, [2, 128])

_buckets.BUCKET_BYTES = 4
together = trained(2)
np.testing.assert_allclose(together, alone, rtol=0, atol=1e-5)
assert len({row.tobytes() for row in dist.all_gather(bn.asarray(together, device="cpu"))}) == 1

if device.kind == "cuda" and "FAKE_CUDA_DEVICES" in os.environ:
    called = {call["function"] for call in simulator.Driver().library_calls()}
    assert called == ({"ncclAllReduce", "ncclBroadcast", "ncclAllGather"} if USES_NCCL else set())
print("all checks passed", flush=True)
