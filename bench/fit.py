"""Time `fit` beside the bare compiled loop, and show its memory over the epochs.

Both sides train the same model on the same shuffled batches. The bare loop is compiled beforehand
and sums nothing, while each call of `fit` traces its step, keeps the loss and guards against NaN.
The exit status is 1 if their weights differ, or with `--strict` if a target is missed.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

import burnish as bn
import ours
from burnish import nn, optim
from timing import Mismatch, Side, compare, take_turns
from work import Step
from workloads import workloads

# The most that `fit` is wanted to cost, as a multiple of the bare loop's time.
TARGET = 1.1
# The batches in an epoch and the epochs in a call, which on two cores take a second or two.
LENGTHS = {"mlp": (128, 12), "cnn": (16, 4)}


@dataclass(frozen=True)
class Result:
    # The seconds that a step takes, in each round.
    bare: list[float]
    fit: list[float]
    # The bytes in use at the end of each epoch of one call.
    memory: list[int]

    def ratios(self) -> list[float]:
        """Return the quartiles of `fit`'s time divided by the bare loop's."""
        return statistics.quantiles([a / b for a, b in zip(self.fit, self.bare, strict=True)], n=4)

    def is_flat(self) -> bool:
        return max(self.memory[1:]) <= self.memory[0]


def measure(name: str, device: bn.Device, rounds: int) -> Result:
    """Time one of `LENGTHS`, after checking that both sides learn the same weights."""
    work = next(each.work for each in workloads(device.kind) if each.name == name)
    assert isinstance(work, Step)
    batches, epochs = LENGTHS[name]
    data = tuple(replace(work, batch=batches * work.batch).arrays())
    memory: list[int] = []

    def note_memory(run: bn.train.Run, logs: dict[str, float]) -> None:
        memory.append(bn.memory_stats(device)["in_use"])

    with bn.use_device(device):
        bare, fit = _bare(work, data, epochs), _fit(work, data, epochs, [note_memory])
        start = _weights(ours.initial_model(work))
        # The change, since at this rate the weights themselves would agree with no training at all.
        moved, expected = (np.linalg.norm(side.result() - start) for side in (fit, bare))
        compare(moved, expected, "bfloat16")
        times = take_turns([bare, _fit(work, data, epochs, [])], rounds)
    steps = batches * epochs
    return Result(*([seconds / steps for seconds in own] for own in times), memory)


def _bare(work: Step, data: tuple[Any, ...], epochs: int) -> Side:
    model = ours.initial_model(work).to(bn.default_device())
    opt = optim.Adam(model, lr=work.lr)

    def loss_fn(model: nn.Module, x: bn.Tensor, y: bn.Tensor) -> bn.Tensor:
        return nn.functional.cross_entropy(model(x), y)

    @bn.jit
    def step(x: bn.Tensor, y: bn.Tensor) -> Any:
        loss, grads = bn.value_and_grad(loss_fn)(model, x, y)
        opt.update(grads)
        return loss

    def train() -> nn.Module:
        loader = bn.data.Loader(data, work.batch, shuffle=True, seed=0)
        for _ in range(epochs):
            for x, y in loader:
                step(x, y)
        return model

    return Side(train, lambda _: bn.synchronize(), _weights)


def _fit(work: Step, data: tuple[Any, ...], epochs: int, callbacks: list[Any]) -> Side:
    model = ours.initial_model(work).to(bn.default_device())
    opt = optim.Adam(model, lr=work.lr)

    def train() -> nn.Module:
        options = {"batch_size": work.batch, "seed": 0, "callbacks": callbacks, "verbose": False}
        bn.train.fit(model, data, loss="cross_entropy", optimizer=opt, epochs=epochs, **options)
        return model

    return Side(train, lambda _: bn.synchronize(), _weights)


def _weights(model: nn.Module) -> npt.NDArray[np.float32]:
    return np.concatenate([p.numpy().ravel() for p in model.parameters().values()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"{' or '.join(LENGTHS)}; both by default")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, vulkan or metal, or cuda:1")
    parser.add_argument("--rounds", type=int, default=11, help="how often each side is timed")
    parser.add_argument("--strict", action="store_true", help="also fail if a target is missed")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    if unknown := [name for name in arguments.workloads if name not in LENGTHS]:
        parser.error(f"no such workload: {', '.join(unknown)}; choose from {', '.join(LENGTHS)}")
    try:
        device = bn.Device(arguments.device)
    except bn.BurnishError as error:
        parser.error(error.reason)

    columns = "Workload", "Bare loop", "`fit`", "Cost", "Quartiles", "Target", "Memory by epoch"
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    status = 0
    for name in arguments.workloads or LENGTHS:
        try:
            result = measure(name, device, arguments.rounds)
        except (Mismatch, bn.BurnishError) as error:
            print(f"Failed: {name}: {error}", file=sys.stderr)
            status = 1
            continue
        low, ratio, high = result.ratios()
        first, last = (f"{result.memory[i] / 2**20:.2f}" for i in (0, -1))
        cells = [
            f"`{name}`",
            *(f"{statistics.median(own) * 1e3:.3g} ms" for own in (result.bare, result.fit)),
            f"{ratio:.2f}",
            f"{low:.2f} to {high:.2f}",
            f"{TARGET}{', missed' * (ratio > TARGET)}",
            f"{first} to {last} MiB, {'flat' if result.is_flat() else 'growing'}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        if arguments.strict and (ratio > TARGET or not result.is_flat()):
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
