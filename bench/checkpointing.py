"""The peak memory of a deep network's gradient, with and without `checkpoint`.

A peak cannot be reset, so each is taken in a new process.
"""

import json
import sys
from dataclasses import asdict, dataclass
from typing import Any

import burnish as bn
from report import Report
from timing import compare, in_new_process

NAME = "checkpoint"
LAYERS, LAYERS_PER_BLOCK, WIDTH, BATCH = 32, 4, 256, 8192
MODES = ("eager", "jit")
# The least that `checkpoint` is wanted to divide the peak by.
TARGET = 2


@dataclass(frozen=True)
class Peak:
    # It includes the weights, their gradients and the batch.
    bytes: int
    # Of each layer's gradient.
    norms: list[float]


def measure(device: bn.Device, mode: str) -> tuple[Peak, Peak]:
    """Return the peaks without and with `checkpoint`, whose gradients have been compared."""
    variables = {"BURNISH_DEVICE": str(device)}
    plain, checkpointed = (
        Peak(**in_new_process(__file__, [mode, way, str(BATCH)], variables))
        for way in ("plain", "checkpoint")
    )
    compare(checkpointed.norms, plain.norms, "float32")
    return plain, checkpointed


def table(device: bn.Device, report: Report) -> None:
    peaks = f"Peak of a {LAYERS}-layer gradient", "With `checkpoint`"
    report.table("Workload", *peaks, "Ratio", "Target")
    for mode in MODES:
        name = f"{NAME} ({mode})"
        with report.attempt(name):
            plain, checkpointed = (peak.bytes for peak in measure(device, mode))
            ratio = plain / checkpointed
            sizes = (f"{size / 2**20:.0f} MiB" for size in (plain, checkpointed))
            verdict = report.verdict(name, str(TARGET), ratio >= TARGET)
            report.row(f"`{name}`", *sizes, f"{ratio:.2f}", verdict)


def _block(weights: list[bn.Tensor], x: bn.Tensor) -> bn.Tensor:
    for weight in weights:
        x = bn.tanh(x @ weight)
    return x


def _here(mode: str, way: str, batch: str) -> Peak:
    block = bn.checkpoint(_block) if way == "checkpoint" else _block

    def loss(weights: list[bn.Tensor], x: bn.Tensor) -> Any:
        for start in range(0, LAYERS, LAYERS_PER_BLOCK):
            x = block(weights[start : start + LAYERS_PER_BLOCK], x)
        return bn.mean(x * x)

    bn.random.seed(0)
    weights = [bn.random.normal((WIDTH, WIDTH), scale=WIDTH**-0.5) for _ in range(LAYERS)]
    gradient = bn.jit(bn.grad(loss)) if mode == "jit" else bn.grad(loss)
    gradients = gradient(weights, bn.random.normal((int(batch), WIDTH)))
    bn.synchronize()
    return Peak(bn.memory_stats()["peak"], [bn.linalg.norm(g).item() for g in gradients])


if __name__ == "__main__":
    print(json.dumps(asdict(_here(*sys.argv[1:]))))
