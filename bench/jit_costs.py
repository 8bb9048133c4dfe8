"""Time what `jit` adds to a call, and how the gradient of a loop over rows grows.

A call that runs its Python again is timed in its steady state, beside the same function uncompiled.
The exit status is 1 if their results differ, or with `--strict` if a target is missed.
"""

import argparse
import itertools
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import burnish as bn
import ours
from burnish import nn, optim
from burnish._jit.call import Call
from models import Gpt, Mlp
from report import Report, show_seconds
from timing import Side, compare, take_turns
from work import Step

DEEP = Gpt(depth=32, heads=2, head_size=4, classes=16, length=4)
SHAPES = 60
STEPS = {
    "mlp": Step(Mlp((32, 64, 64, 10)), batch=32),
    "transformer": Step(Gpt(depth=2, heads=4, head_size=16, classes=256, length=32), batch=4),
}
# Calls before the timing, in which `jit` settles on a way.
WARM_UP = 24
ROWS, ROW_WIDTH, GROWTH = 200, 256, 8

# The most that is wanted: seconds for the guards, and multiples of a time for the rest.
GUARDS_TARGET, SHAPES_TARGET, RERUN_TARGET, ROWS_TARGET = 170e-6, 1.1, 1.2, 2 * GROWTH

CPU = bn.Device("cpu")


def _side(call: Callable[[], Any]) -> Side:
    return Side(call, lambda _: None, np.asarray)


def _medians(sides: list[Side], rounds: int) -> list[float]:
    return [statistics.median(own) for own in take_turns(sides, rounds)]


def replays(rounds: int, report: Report) -> None:
    model, sides = DEEP.build(nn), []
    for shapes in (1, SHAPES):
        compiled = bn.jit(model)
        for batch in range(shapes, 0, -1):
            compiled(tokens := bn.zeros((batch, DEEP.length), bn.int64))
        compare(compiled(tokens), model(tokens), "float32")
        call = Call((tokens,), {})
        (replay,) = compiled._cache._replays[call.signature(compiled._cache.axes)]
        guards = partial(replay.guards.mismatch, model, call.objects)
        sides += [_side(guards), _side(partial(compiled, tokens))]
    times = _medians(sides, rounds)
    report.table(f"A replay of {DEEP.depth} layers", "1 shape", f"{SHAPES} shapes", "Target")
    guards_verdict = report.verdict(
        "guards", f"under {show_seconds(GUARDS_TARGET)}", max(times[::2]) < GUARDS_TARGET
    )
    report.row("`guards`", *map(show_seconds, times[::2]), guards_verdict)
    verdict = report.verdict("call", "the same", times[3] <= SHAPES_TARGET * times[1])
    report.row("`call`", *map(show_seconds, times[1::2]), verdict)


def _function(name: str) -> Callable[[Callable[[bn.Tensor], bn.Tensor]], bn.Tensor]:
    """Return a function, with state of its own, that takes the last part of its formula."""
    if name == "tiny":
        vector = bn.linspace(0, 1, 16)
        return lambda finish: finish(bn.tanh(vector * 0.5 + 1)).sum()
    work = STEPS[name]
    model, (x, y) = ours.initial_model(work), ours.inputs(work, CPU)
    opt = optim.Adam(model, lr=work.lr)

    def step(finish: Callable[[bn.Tensor], bn.Tensor]) -> bn.Tensor:
        loss, grads = bn.value_and_grad(lambda m: nn.functional.cross_entropy(finish(m(x)), y))(
            model
        )
        opt.update(grads)
        return loss

    return step


def _changing(name: str, change: str, wrap: Callable[[Any], Any]) -> Callable[[], Any]:
    """Return a function of no arguments, in whose calls one thing keeps changing."""
    function, generator, counts = _function(name), np.random.default_rng(0), itertools.count()
    if change == "number":
        weighted = wrap(lambda weight: function(lambda y: y * weight))
        return lambda: weighted(1 + next(counts) / 1000)
    if change == "randomness":

        def noisy(y: bn.Tensor) -> bn.Tensor:
            return y + generator.random(y.shape[-1], np.float32)

        return wrap(lambda: function(noisy))
    table = bn.linspace(1, 2, 1 << 22)
    # The index is a part of the trace's structure.
    indexed = wrap(lambda at: function(lambda y: y * table[at]))
    return lambda: indexed(next(counts) % len(table))


def reruns(rounds: int, report: Report) -> None:
    report.table("Its Python runs again", "Plain", "`jit`", "Cost", "Target")
    for name, change in itertools.product(("tiny", *STEPS), ("number", "randomness", "structure")):
        with report.attempt(label := f"{name}, {change}"):
            sides = [_side(_changing(name, change, wrap)) for wrap in (lambda f: f, bn.jit)]
            expected, results = ([side.result() for _ in range(WARM_UP)] for side in sides)
            compare(results, expected, "float32")
            plain, compiled = _medians(sides, rounds)
            verdict = report.verdict(label, str(RERUN_TARGET), compiled <= RERUN_TARGET * plain)
            times = show_seconds(plain), show_seconds(compiled)
            report.row(f"`{label}`", *times, f"{compiled / plain:.2f}", verdict)


def _python_loop(x: bn.Tensor) -> bn.Tensor:
    out = bn.zeros_like(x)
    for at in range(len(x)):
        out[at] = bn.sin(x[at])
    return out.sum()


def _scanned_loop(x: bn.Tensor) -> bn.Tensor:
    def turn(out: bn.Tensor, at: bn.Tensor) -> tuple[bn.Tensor, None]:
        out[at] = bn.sin(x[at])
        return out, None

    return bn.scan(turn, bn.zeros_like(x), bn.arange(len(x)))[0].sum()


def _row_gradients() -> Iterator[tuple[str, Callable[..., Any]]]:
    yield "eager", bn.grad(_python_loop)
    yield "jit", bn.jit(bn.grad(_python_loop))
    yield "scan", bn.jit(bn.grad(_scanned_loop))


def rows(rounds: int, report: Report) -> None:
    lengths = ROWS, GROWTH * ROWS
    report.table("Gradient of a loop", *(f"{n} rows" for n in lengths), "Growth", "Target")
    for name, gradient in _row_gradients():
        with report.attempt(name):
            inputs = [bn.random.normal((length, ROW_WIDTH)) for length in lengths]
            sides = [_side(partial(gradient, x)) for x in inputs]
            for side, x in zip(sides, inputs, strict=True):
                compare(side.result(), np.cos(x.numpy()), "float32")
            short, long = _medians(sides, rounds)
            verdict = report.verdict(name, f"under {ROWS_TARGET}", long < ROWS_TARGET * short)
            times = show_seconds(short), show_seconds(long)
            report.row(f"`{name}`", *times, f"{long / short:.1f}", verdict)


TABLES = {"replays": replays, "reruns": reruns, "rows": rows}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)}; all by default")
    parser.add_argument("--rounds", type=int, default=11, help="how often each side is timed")
    parser.add_argument("--strict", action="store_true", help="also fail if a target is missed")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if unknown := [name for name in arguments.tables if name not in TABLES]:
        parser.error(f"no such table: {', '.join(unknown)}; choose from {', '.join(TABLES)}")
    report = Report()
    with bn.use_device(CPU), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jit: .* has been compiled")
        for name in arguments.tables or TABLES:
            TABLES[name](arguments.rounds, report)
    return report.finish(arguments.strict)


if __name__ == "__main__":
    sys.exit(main())
