"""Testing whether a model answers each row as it would if the row were alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._core import DType, Tensor
from burnish._errors import BurnishError
from burnish.serve._models import Model, Names, Outputs, ProgramModel

DEPENDENT = "rows that run together give other results than they do apart"

# Another size of batch may sum in another order. As a share of an output's largest value, these are
# a few roundings of what the products may be computed in: bfloat16, and TF32 for float32.
_HALF_TOLERANCE, _TOLERANCE = 2.0**-5, 2.0**-10
# The made-up rows differ in scale, so that a maximum or a norm over the batch shows.
_SCALES = (1.0, 8.0, 0.125, 64.0)


def unlike_first(inputs: list[Tensor]) -> int | None:
    """Return the last row that differs from the first, if there is one."""
    for row in range(len(inputs[0]) - 1, 0, -1):
        if any(x[row].tobytes() != x[0].tobytes() for x in inputs):
            return row
    return None


def agrees(model: Model, names: Names, inputs: list[Tensor], together: Outputs) -> bool | None:
    """Whether two rows of a batch got the results that they get without the others.

    It is `None` if those results hold no finite number to judge by.
    """
    size = len(inputs[0])
    sampled = [0, unlike_first(inputs) or size - 1]
    tolerances = [_tolerance(x) for x in together.leaves]
    for row in sampled:
        own = [x[row : row + 1] for x in inputs]
        got = [x[row : row + 1] for x in together.leaves]
        alone = model.run(names, own)
        if alone.structure != together.structure:
            return False
        if not all(map(_close, got, alone.leaves, tolerances)):
            return False
        # In the same place of a batch of the same size, the CPU rounds alike. So here even a
        # dependence that is smaller than the tolerance shows.
        if model.device.kind == "cpu":
            copies = model.run(names, [_core.concat([x] * size) for x in own]).leaves
            if not all(map(_same, got, (x[row : row + 1] for x in copies))):
                return False
    judged = (np.isfinite(_wide(x[row])) for x in together.leaves if x.size for row in sampled)
    return True if all(finite.any() for finite in judged) else None


def repeats(model: Model, names: Names, inputs: list[Tensor], outputs: Outputs) -> bool:
    """Whether a batch still gives these results, which it does not once a thread has trained on."""
    return all(map(_same, outputs.leaves, model.run(names, inputs).leaves))


def rehearse(model: ProgramModel, max_rows: int) -> str | None:
    """Try a program on seeded inputs, and return why its rows must not be merged, if so."""
    rows = min(max_rows, len(_SCALES))
    doubt: str | None = "it gave no finite result for seeded inputs"
    for inputs in _seeded(model, rows):
        names = tuple(range(len(inputs)))
        try:
            together = model.run(names, inputs)
            if any(len(x) != rows for x in together.leaves):
                return "an output does not have one row for each row of the inputs"
            verdict = agrees(model, names, inputs, together)
        except BurnishError as error:
            doubt = doubt and f"it refused seeded inputs ({error})"
            continue
        if verdict is False:
            return DEPENDENT
        if verdict:
            doubt = None
    return doubt and f"the program's rows cannot be shown to be independent, since {doubt}"


def _seeded(model: ProgramModel, rows: int) -> Iterator[list[Tensor]]:
    """Yield batches from wide ranges to narrow ones, since a program may accept only some."""
    rng = np.random.default_rng(0)

    def draw(dtype: DType, shape: tuple[Any, ...], signed: bool, low: int, high: int) -> Tensor:
        shape = (rows, *shape[1:])
        values: npt.NDArray[Any]
        if dtype.kind in "fc" and signed:
            values = (rng.normal(size=shape).T * _SCALES[:rows]).T
        elif dtype.kind in "fc":
            values = rng.uniform(0.05, 0.95, shape)
        else:
            low, high = (0, 1) if dtype.kind == "b" else (low, high)
            values = rng.integers(low, high, shape, endpoint=True)
            # Rows of few elements could all be drawn alike.
            values[:1].flat[:1], values[-1:].flat[:1] = low, high
        return _core.asarray(values, device="cpu").astype(dtype)

    specs = model.program.inputs.values()
    has_integers = any(dtype.kind in "iu" for dtype, _ in specs)
    for ranges in [(True, 1, 100), *[(True, 0, 1)] * has_integers, (False, 0, 1)]:
        yield [draw(dtype, shape, *ranges) for dtype, shape in specs]


def _wide(x: Tensor) -> npt.NDArray[Any]:
    """NumPy may lack bfloat16, and a difference of narrow floats may overflow."""
    return np.asarray(x.astype(_core.float64) if x.dtype.kind == "f" else x)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and np.array_equal(_wide(a), _wide(b), equal_nan=True)


def _close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape) or a.dtype.kind not in "fc":
        return _same(a, b)
    return np.allclose(_wide(a), _wide(b), rtol=0, atol=tolerance, equal_nan=True)


def _tolerance(output: Tensor) -> float:
    """It follows the whole batch, since one row may be a single sum that nearly cancels."""
    values = _wide(output)
    share = _HALF_TOLERANCE if output.dtype.itemsize == 2 else _TOLERANCE
    return share * float(np.abs(values[np.isfinite(values)]).max(initial=0))
