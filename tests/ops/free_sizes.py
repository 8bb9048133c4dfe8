"""Holds a function that was exported with free sizes against its eager self, at other sizes."""

import numpy as np
import pytest

import burnish as bn
from ops.compare import noting
from ops.row import several
from ops.sampling import IS_FULL


def with_gradients(function, places, module=None):
    """Gives the results, and then gradients by the arguments at `places` and by `module`."""

    def both(*arguments):
        def total(varied, _):
            results = several(function(*(varied.get(i, x) for i, x in enumerate(arguments))))
            inexact = [y for y in results if y.dtype.kind in "fc"]
            return sum(bn.sin(y).real.sum() for y in inexact), results

        varied = {i: arguments[i] for i in places}
        gradients, results = bn.grad(total, (0, 1), has_aux=True)(varied, module or {})
        return (*results, *bn.tree.leaves(gradients))

    return both if places or module else lambda *arguments: (*several(function(*arguments)),)


def _changes(shapes, kept):
    """Maps from some of the sizes in `shapes` to others. Equally long axes change together."""
    sizes = sorted({n for shape in shapes for n in shape if n > 1} - {*kept})
    for n in sizes:
        yield from ({n: new} for new in ({1, n - 1, n + 1, 3 * n} if IS_FULL else (1, n + 2)))
    yield from (dict.fromkeys(sizes, 1), {n: 2 * n + 1 for n in sizes})


def _eager_cases(function, draw, shapes, kept):
    """For each change: itself, arrays of those sizes, and the results unless they are refused."""
    for change in _changes(shapes, kept):
        arrays = draw([tuple(change.get(n, n) for n in shape) for shape in shapes])
        if arrays is not None:
            try:
                yield change, arrays, function(*map(bn.asarray, arrays))
            except (bn.ShapeError, bn.ArgumentError):
                yield change, arrays, None
            except bn.IndexOutOfRange:
                # These are about the values, which were drawn for other sizes.
                pass


def assert_stays_free(function, draw, shapes, folder, kept=(), compares=True):
    """Exports with each size free that eager code lets change, but for those that are `kept`.

    The program must take and refuse the same sizes as eager code, and give the same results.
    `draw` makes arrays of some shapes, or None. Returns whether any size was free.
    """
    cases = list(_eager_cases(function, draw, shapes, kept))
    taken = [change for change, _, results in cases if results is not None]
    free = {n for change in taken for n, new in change.items() if new > 1}
    if not free:
        return False
    examples = draw(shapes)
    # What is empty in the example has to stay empty, as a diagonal outside its matrix is.
    if any(y.size == 0 for y in function(*map(bn.asarray, examples))):
        return False
    axes = {
        f"x{i}": {axis: f"n{n}" for axis, n in enumerate(shape) if n in free}
        for i, shape in enumerate(shapes)
    }
    options = {"dynamic_batch": False, "dynamic_axes": axes, "input_names": list(axes)}
    bn.export(function, tuple(examples), folder / "free.burnish", **options)
    program = bn.load_program(folder / "free.burnish")
    for change, arrays, expected in cases:
        with noting(change, program.conditions):
            if expected is None:
                with pytest.raises(bn.BurnishError):
                    program(*arrays)
            elif change.keys() <= free:
                for got, eager in zip(program(*arrays), expected, strict=True):
                    assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
                    if compares:
                        _assert_close(got.numpy(), eager.numpy())
    return True


def _assert_close(got, eager):
    """The two may add in another order, so half of the digits must agree."""
    if eager.dtype.kind not in "fc":
        return np.testing.assert_array_equal(got, eager)
    scale = 1 + np.abs(eager[np.isfinite(eager)]).max(initial=0)
    np.testing.assert_allclose(got, eager, rtol=0, atol=np.finfo(eager.dtype).eps ** 0.5 * scale)
