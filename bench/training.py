"""Training steps of the wide benchmark's networks, beside PyTorch's."""

import json
import math
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from effort import Effort, on_cpu
from footprint import LATER_CALLS, watch_resident_set
from networks.network import Array, Batch
from rows import Row
from timing import Absent, Mismatch, Side, compare, in_new_process, settle
from trainers import Ours, Theirs, Trainer

# As shares of the norm of one parameter's gradient, and of all of them together. The first allows
# for inputs that rounding moves across a kink, and the second for a gradient that should be 0.
OF_ITSELF, OF_ALL = 0.02, 1e-4
FIRST_CALL_LIMIT = 0.25
# Of a run whose sizes change, the sides take turns after this many batches.
TURN = 10


def check(ours: Ours, theirs: Theirs) -> None:
    """Compare the losses of two first steps, and each parameter's gradient."""
    network = ours.network
    batch, start = network.batch(), ours.weights() if network.sparse else {}

    def run(trainer: Trainer) -> tuple[list[float], dict[str, Array]]:
        trainer.network.model.train(not network.random)
        losses = [trainer.step(*trainer.tensors(batch)).item() for _ in range(2)]
        trainer.network.model.train()
        if network.sparse:
            return losses, {name: w - start[name] for name, w in trainer.weights().items()}
        return losses, trainer.mean_gradients()

    (losses, gradients), (expected_losses, expected) = run(ours), run(theirs)
    compare(losses, expected_losses, "float32")
    norms = {name: _norm(each) for name, each in expected.items()}
    for name, norm in norms.items():
        error = _norm(gradients[name] - expected[name])
        if not error <= OF_ITSELF * norm + OF_ALL * math.hypot(*norms.values()) < math.inf:
            raise Mismatch(f"the gradient of {name}, of norm {norm:.3g}, is off by {error:.3g}")


def _norm(x: Array) -> float:
    # `np.linalg.norm` would set the threads of NumPy's BLAS spinning.
    return math.sqrt(np.square(x).sum())


def side(trainer: Trainer, is_warm: bool = False) -> Side:
    """Return a step that has run before."""
    result = on_cpu(partial(trainer.step, *trainer.tensors(trainer.network.batch())))
    if not is_warm:
        result.call()
    return result


def our_side(name: str, seed: int, compiled: bool) -> dict[str, Side]:
    return {name: side(Ours(name, seed, compiled))}


def steps(name: str, seed: int, effort: Effort, compiled: bool) -> list[list[Row]]:
    ours, their_side, is_warm = Ours(name, seed, compiled), None, False
    if effort.with_peer:
        theirs = Theirs(name, seed, ours.weights())
        check(ours, theirs)
        # A network that draws numbers was checked in the other mode.
        is_warm = not ours.network.random
        their_side = side(theirs, is_warm)
    return [[effort.row(name, side(ours, is_warm), their_side)]]


def changing_sizes(name: str, seed: int, effort: Effort) -> list[list[Row]]:
    """Return the mean time of a step from the very first, and that of the later half."""
    trainers: list[Trainer] = [ours := Ours(name, seed, compiled=True)]
    network = ours.network
    if effort.with_peer:
        trainers.append(Theirs(name, seed, weights := ours.weights()))
    sizes = network.changing_sizes(effort.batches)
    runs: list[list[tuple[float, float]]] = [[] for _ in trainers]
    for at in range(0, len(sizes), TURN):
        batches = [network.batch(each) for each in sizes[at : at + TURN]]
        for trainer, run in zip(trainers, runs, strict=True):
            settle()
            run += (_timed_step(trainer, batch) for batch in batches)
    seconds, losses = np.moveaxis(runs, 2, 0)
    if effort.with_peer and network.random:
        check(Ours(name, seed, compiled=True), Theirs(name, seed, weights))
    elif effort.with_peer:
        # Adam divides by gradients that may be mere rounding errors, so the two drift apart.
        compare(*losses[:, :5], "float32")
        compare(*losses[:, : 2 * TURN], "bfloat16")
    means = (part.mean(1).tolist() for part in (seconds, seconds[:, len(sizes) // 2 :]))
    return [[Row(name, own, *(other or [math.nan]))] for own, *other in means]


def _timed_step(trainer: Trainer, batch: Batch) -> tuple[float, float]:
    tensors, start = trainer.tensors(batch), time.perf_counter()
    loss = trainer.step(*tensors).item()
    return time.perf_counter() - start, loss


def footprints(name: str, seed: int, effort: Effort) -> list[list[Row]]:
    """Return the peak memory and our first call's extra, from a new process for each library."""
    peak, extra = in_new_process(__file__, ["burnish", name, str(seed)], {})
    if peak is None:
        raise Absent("peak memory is measured only on Linux")
    theirs = math.nan
    if effort.with_peer:
        # Importing takes seconds, so the process is forked from one that has done nothing else.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "numpy.random"])
        with ProcessPoolExecutor(1, context) as pool:
            theirs, _ = pool.submit(_footprint, "torch", name, seed).result()
    return [[Row(name, peak, theirs)], [Row(name, max(extra, 1e-6), FIRST_CALL_LIMIT)]]


def _footprint(library: str, name: str, seed: int) -> tuple[int | None, float]:
    make = partial(Ours, name, seed, compiled=True)
    if library == "torch":
        # The first optimizer would import this, and its memory would count as the step's.
        import torch._dynamo  # noqa: F401

        make = partial(Theirs, name, seed, None)
    peak = watch_resident_set()
    trainer = make()
    batch = trainer.network.batch()
    first, *later = (_timed_step(trainer, batch)[0] for _ in range(1 + LATER_CALLS))
    return peak(), first - statistics.median(later)


if __name__ == "__main__":
    print(json.dumps(_footprint(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
