"""Time `fit` on several single-threaded ranks against one, beside PyTorch's DDP on Gloo.

Every rank has the workload's batch, and all train on the same data from the same weights. The link
is timed too, and the cost model of docs/distributed.md predicts each step from that. The ceiling is
the speed-up of ranks that exchange no gradients, and only wait for one another after each step. The
exit status is 1 if the two libraries learn different weights, or with `--strict` if a target is
missed.
"""

import argparse
import itertools
import json
import os
import shlex
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import burnish as bn
import ours
from burnish import optim
from timing import Crashed, Mismatch, compare
from work import Step
from workloads import CNN, MLP

# The least speed-up that is wanted of two ranks on `cnn`.
TARGET = 1.7
# Each has the steps of one rank's epoch, which take some tenths of a second.
WORKLOADS = {
    "cnn": (CNN, 48),
    "cnn, batch 16": (replace(CNN, batch=16), 128),
    "mlp": (MLP, 256),
    "mlp, batch 1024": (replace(MLP, batch=1024), 32),
}
# The messages that follow one another in a step: two to agree, and two to add a bucket up.
MESSAGES = 4
TIMEOUT_SECONDS = 600


def data_of(name: str, scale: float, ranks: int) -> tuple[Step, list[Any], int]:
    """Return the workload, the data of an epoch, and its steps."""
    work, steps = WORKLOADS[name]
    steps = max(round(steps * scale / ranks), 1)
    return work, replace(work, batch=steps * ranks * work.batch).arrays(), steps


def per_step(ends: list[float], steps: int) -> list[float]:
    """Return the seconds of a step in each epoch but the first, which compiles."""
    return [(b - a) / steps for a, b in itertools.pairwise(ends)]


def outcome(ends: list[float], steps: int, start: list[Any], end: list[Any]) -> dict[str, Any]:
    moved = np.sqrt(sum(np.square(b - a).sum() for a, b in zip(start, end, strict=True)))
    seconds = per_step(ends, steps)
    return {"seconds": seconds, "moved": float(moved), "bytes": sum(x.nbytes for x in start)}


def by_burnish(name: str, epochs: int, scale: float) -> dict[str, Any]:
    work, data, steps = data_of(name, scale, bn.distributed.world_size())
    model, ends = ours.initial_model(work), []
    start = [p.numpy() for p in model.parameters().values()]
    bn.train.fit(
        model,
        tuple(data),
        loss="cross_entropy",
        optimizer=optim.Adam(model, lr=work.lr),
        epochs=epochs + 1,
        batch_size=work.batch,
        shuffle=False,
        callbacks=[lambda run, logs: ends.append(time.perf_counter())],
        verbose=False,
    )
    trained = [p.numpy() for p in model.parameters().values()]
    return outcome(ends, steps, start, trained) | {"apart": apart(work, epochs, steps)}


def apart(work: Step, epochs: int, steps: int) -> list[float]:
    """Return the seconds of a step in each epoch, when each rank trains a model of its own."""
    device = bn.default_device()
    train, batch, ends = ours.step(work, device), ours.inputs(work, device), []

    @bn.jit
    def step(x: bn.Tensor, y: bn.Tensor) -> None:
        train(x, y)
        bn.distributed.barrier()

    for _ in range(epochs + 1):
        for _ in range(steps):
            step(*batch)
        ends.append(time.perf_counter())
    return per_step(ends, steps)


def by_pytorch(name: str, epochs: int, scale: float) -> dict[str, Any]:
    import socket

    import torch
    from mpi4py import MPI

    torch.set_num_threads(1)
    rank, ranks = bn.distributed.rank(), bn.distributed.world_size()
    work, data, steps = data_of(name, scale, ranks)
    model, weights, ends = work.model.build(torch.nn), ours.initial_weights(work), []
    model.load_state_dict({key: torch.tensor(x) for key, x in weights.items()})
    opt = torch.optim.Adam(model.parameters(), lr=work.lr, fused=True)
    if ranks > 1:
        on_one_host = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size == ranks
        host = MPI.COMM_WORLD.bcast("127.0.0.1" if on_one_host else socket.getfqdn())
        store = partial(torch.distributed.TCPStore, host, world_size=ranks, wait_for_workers=False)
        first = store(port=0, is_master=True) if rank == 0 else None
        port = MPI.COMM_WORLD.bcast(first and first.port)
        torch.distributed.init_process_group(
            "gloo", store=first or store(port=port), rank=rank, world_size=ranks
        )
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    own = [torch.from_numpy(x).unflatten(0, (steps, ranks, -1))[:, rank] for x in data]
    for _ in range(epochs + 1):
        for x, y in zip(*own, strict=True):
            opt.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            opt.step()
        ends.append(time.perf_counter())
    if ranks > 1:
        torch.distributed.destroy_process_group()
    trained = [p.detach().numpy() for p in model.parameters()]
    return outcome(ends, steps, list(weights.values()), trained)


def of_link(scale: float) -> dict[str, float]:
    """Return the latency in seconds, and the bytes that a rank sends in a second of adding up."""

    def seconds(call: Callable[[], object], calls: int) -> float:
        ends = [(call(), time.perf_counter())[1] for _ in range(max(round(calls * scale), 2) + 1)]
        return statistics.median(b - a for a, b in itertools.pairwise(ends))

    # Several tensors, since copying them into a bucket is part of the cost.
    tree = [bn.asarray(np.ones(1 << 17, np.float32)) for _ in range(4)]
    latency = seconds(bn.jit(bn.distributed.barrier), 500)
    whole = seconds(partial(bn.jit(bn.distributed.all_reduce), tree), 50)
    size = sum(x.nbytes for x in tree)
    return {"latency": latency, "bandwidth": sent(size, bn.distributed.world_size()) / whole}


def sent(size: int, ranks: int) -> float:
    """Return the bytes that each rank sends, and receives, to add up `size` bytes."""
    return 2 * (ranks - 1) / ranks * size


def predicted(alone: float, size: int, ranks: int, latency: float, bandwidth: float) -> float:
    """Return the seconds of a step by the cost model, with nothing hidden by overlap."""
    return alone + MESSAGES * latency + sent(size, ranks) / bandwidth


def as_rank(library: str, names: list[str], epochs: int, scale: float) -> None:
    bn.set_default_device("cpu")
    bn.distributed.init()
    bn.set_num_threads(1)
    train = by_burnish if library == "burnish" else by_pytorch
    results: dict[str, Any] = {name: train(name, epochs, scale) for name in names}
    if library == "burnish" and bn.distributed.world_size() > 1:
        results["link"] = of_link(scale)
    if bn.distributed.rank() == 0:
        print(json.dumps(results))


def launch(arguments: argparse.Namespace, library: str, ranks: int, names: list[str]) -> Any:
    options = [f"--epochs={arguments.epochs}", f"--scale={arguments.scale}", f"--as={library}"]
    script = [sys.executable, os.path.abspath(__file__), *options, *names]
    job = subprocess.run(
        [*shlex.split(arguments.launcher), "-n", str(ranks), *script],
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        timeout=TIMEOUT_SECONDS,
    )
    if job.returncode:
        raise Crashed(f"{library} on {ranks} ranks ended with status {job.returncode}")
    return json.loads(job.stdout.splitlines()[-1])


def measure(arguments: argparse.Namespace, names: list[str]) -> dict[tuple[str, int], list[Any]]:
    """Return the rounds of each library on each number of ranks. The sides take turns."""
    sides = {"burnish": names} | ({} if arguments.no_pytorch else {"pytorch": names[:1]})
    rounds: dict[tuple[str, int], list[Any]] = {}
    for _, library, ranks in itertools.product(
        range(arguments.rounds), sides, (1, arguments.ranks)
    ):
        rounds.setdefault((library, ranks), []).append(
            launch(arguments, library, ranks, sides[library])
        )
    for (library, ranks), (first, *_) in rounds.items():
        if library == "pytorch":
            # The change, since at this rate the weights would agree with no training at all.
            compare(
                *(r[names[0]]["moved"] for r in (rounds["burnish", ranks][0], first)), "bfloat16"
            )
    return rounds


def report(rounds: dict[tuple[str, int], list[Any]], ranks: int) -> bool:
    """Print the table, and return whether the target is met."""
    links = [each.pop("link") for each in rounds["burnish", ranks]]
    link = {key: statistics.median(each[key] for each in links) for key in links[0]}
    columns = (
        "Workload",
        "Library",
        "Gradients",
        "One rank",
        f"{ranks} ranks",
        "Predicted",
        "Speed-up",
        "Ceiling",
    )
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")

    def medians(library: str, name: str, key: str) -> list[float]:
        sides = (rounds[library, count] for count in (1, ranks))
        return [statistics.median(s for each in side for s in each[name][key]) for side in sides]

    is_met = True
    for library in dict.fromkeys(library for library, _ in rounds):
        for name, first in rounds[library, 1][0].items():
            alone, together = medians(library, name, "seconds")
            speed_up, is_ours = ranks * alone / together, library == "burnish"
            misses = (is_ours, name, ranks) == (True, "cnn", 2) and speed_up < TARGET
            is_met &= not misses
            expected = predicted(alone, first["bytes"], ranks, **link)
            cells = [
                f"`{name}`",
                "Burnish" if is_ours else "PyTorch DDP, Gloo",
                f"{first['bytes'] / 1e6:.2f} MB",
                *(f"{seconds * 1e3:.3g} ms" for seconds in (alone, together)),
                f"{expected * 1e3:.3g} ms" * is_ours,
                f"{speed_up:.2f}" + f", below {TARGET}" * misses,
                f"{ranks * np.divide(*medians(library, name, 'apart')):.2f}" if is_ours else "",
            ]
            print(f"| {' | '.join(cells)} |")
    print(f"\nL = {link['latency'] * 1e6:.3g} µs, B = {link['bandwidth'] / 1e9:.3g} GB/s")
    return is_met


def main() -> int:
    beside = os.path.join(sysconfig.get_path("scripts"), "mpirun")
    launcher = shlex.quote(beside) if os.path.exists(beside) else "mpirun"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="all by default; PyTorch runs the first")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--launcher", default=launcher, help="such as 'mpirun -hosts a,b'")
    parser.add_argument("--rounds", type=int, default=3, help="how often each side is started")
    parser.add_argument("--epochs", type=int, default=4, help="the epochs timed in each round")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the length of an epoch")
    parser.add_argument("--no-pytorch", action="store_true")
    parser.add_argument("--strict", action="store_true", help="also fail if the target is missed")
    parser.add_argument("--as", dest="library", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.workloads or list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"no such workload: {unknown}; choose from {list(WORKLOADS)}")
    if arguments.ranks < 2 or min(arguments.rounds, arguments.epochs) < 1:
        parser.error("--ranks must be at least 2, and --rounds and --epochs at least 1")
    if arguments.library:
        as_rank(arguments.library, names, arguments.epochs, arguments.scale)
        return 0
    try:
        is_met = report(measure(arguments, names), arguments.ranks)
    except (Crashed, Mismatch) as error:
        print(f"Failed: {error}", file=sys.stderr)
        return 1
    return int(arguments.strict and not is_met)


if __name__ == "__main__":
    sys.exit(main())
