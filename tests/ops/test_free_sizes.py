"""Each row keeps its sizes free, with its gradient: one trace serves whatever eager code takes."""

import pytest

import burnish as bn
from burnish.nn import functional as F
from ops.arrays import FLOAT64, rng_for
from ops.compare import noting
from ops.derivatives import differentiable_calls
from ops.free_sizes import assert_stays_free, with_gradients
from ops.row import TESTED
from ops.sampling import IS_FULL
from ops.table import TABLE, each

# A trace names no device, so one of them is enough.
pytestmark = [pytest.mark.no_cover, pytest.mark.parametrize("device", ["cpu"], indirect=True)]


def fixed(op, call):
    """The sizes that a call has to know, or within whose range it must stay."""
    first, *others = (x.shape for x in call.operands)
    if op.name.startswith("conv"):
        # A kernel's size is a setting of the operation.
        return others[0][2:]
    if op.name == "unstack":
        # It is the number of results.
        return [first[call.kwargs.get("axis", 0)]]
    if op.name == "squeeze" and call.kwargs.get("axis", ()) is None:
        # A program keeps a free axis of size 1, where eager code drops it.
        return first
    if op.name in ("linalg.qr", "linalg.svd", "linalg.lstsq"):
        # Tall and wide matrices have other gradients, or other residuals.
        return first[-2:]
    if op.name in ("cumprod", "cumulative_prod", "searchsorted", "isin"):
        # These take a round for each doubling of a size: in the gradient, or in the bisection.
        searched = others[0] if op.name == "isin" else first
        return [searched[call.kwargs["axis"]]] if "axis" in call.kwargs else searched
    if op.name == "fft.irfftn":
        # Two terms have none between them, and what is empty in a trace has to stay empty.
        return [2]
    return ()


def sized_calls(op):
    calls = [call for call in op.traceable_calls if not call.is_empty]
    return [call for call in calls if any(n > 1 for x in call.operands for n in x.shape)]


def stays_free(op, call, folder):
    dtype = call.operand_dtype(FLOAT64 if FLOAT64 in op.dtypes else op.usual_dtype)
    rng, operands = rng_for(op.name, call), call.operands

    def draw(shapes):
        pairs = list(zip(operands, shapes, strict=True))
        # A large matrix seldom has the spectrum that its domain waits for.
        if any(x.structured and max(shape[-2:]) > max(4, *x.shape[-2:]) for x, shape in pairs):
            return None
        try:
            return [x.values(rng, s, dtype if x.dtype is TESTED else x.dtype) for x, s in pairs]
        except (ValueError, IndexError):
            return None

    has_gradient = op.differentiable and dtype == FLOAT64 and call in differentiable_calls(op)
    places = [i for i, x in enumerate(operands) if has_gradient and x.dtype is TESTED]
    function, shapes = with_gradients(op.bind(call, dtype), places), [x.shape for x in operands]
    return assert_stays_free(function, draw, shapes, folder, fixed(op, call), op.initialises)


# No size may change in the rows of these two, so `PASSED_ON` has them.
@each([op for op in TABLE if sized_calls(op) and op.name not in ("broadcast_to", "linalg.svd")])
def test_the_sizes_of_operands(op, tmp_path):
    calls, checked = sized_calls(op), 0
    for call in calls if IS_FULL else calls[:: len(calls) // 2 + 1] + calls:
        if IS_FULL or checked < 2:
            with noting(call):
                checked += stays_free(op, call, tmp_path)
    assert checked


# Functions of a matrix that pass its sizes on as arguments.
PASSED_ON = {
    "arange": lambda x, m, n: bn.arange(m, m + 2 * n, 2),
    "eye": lambda x, m, n: bn.eye(m, n, k=1),
    "full": lambda x, m, n: bn.full((n, m), m / n),
    "linspace": lambda x, m, n: bn.linspace(0, 1, n),
    "linspace of tensors": lambda x, m, n: bn.linspace(x[0], x[-1], m, endpoint=False),
    "broadcast_to": lambda x, m, n: bn.broadcast_to(x[:, :1], (n, m, n)),
    "svd": lambda x, m, n: bn.linalg.svd(x[..., None, None] + bn.diag([9, 20])).S,
    "tile": lambda x, m, n: bn.tile(x[:1], (m, n)),
    "repeat": lambda x, m, n: bn.repeat(x, m, axis=1),
    "roll": lambda x, m, n: bn.roll(x, m, axis=1),
    "split": lambda x, m, n: bn.split(x, [n // 2], axis=1),
    "tril": lambda x, m, n: bn.tril(x, n - m),
    "diagonal": lambda x, m, n: bn.diagonal(x, n - m),
    "diag": lambda x, m, n: bn.diag(x[0], m - 4),
    "topk": lambda x, m, n: bn.topk(x, (n + 1) // 2),
    "dynamic_slice": lambda x, m, n: bn.dynamic_slice(x, [m // 2, 0], [1, n]),
    "pad": lambda x, m, n: bn.pad(x, ((0, -m % 3), (m, 0))),
    "pad by reflection": lambda x, m, n: bn.pad(x, -m % 3, "reflect"),
    "pad or crop": lambda x, m, n: F.pad(x, (0, 5 - n), value=2.5),
    "pad to a multiple": lambda x, m, n: F.pad(x, (-1, -m % 3), "reflect"),
    "pad in a circle": lambda x, m, n: F.pad(x, (-m % 3, 0), "circular"),
    "one_hot": lambda x, m, n: F.one_hot(x.argmax(1), n),
    "layer_norm": lambda x, m, n: F.layer_norm(x, (n,)),
    "rope": lambda x, m, n: F.rope(bn.stack([x, x], -1), m),
    "adaptive_avg_pool1d": lambda x, m, n: F.adaptive_avg_pool1d(x, m),
    "adaptive_max_pool1d": lambda x, m, n: F.adaptive_max_pool1d(x, m),
    "interpolate": lambda x, m, n: F.interpolate(x[None], m),
    "interpolate by a factor": lambda x, m, n: F.interpolate(x[None], None, m / 2, "linear"),
    "interpolate by cubics": lambda x, m, n: F.interpolate(x[None, None], (n, m), None, "bicubic"),
    "fft": lambda x, m, n: bn.fft.irfft(bn.fft.rfft(x, m), n),
    "fftfreq": lambda x, m, n: bn.fft.fftfreq(n),
    "rfftfreq": lambda x, m, n: bn.fft.rfftfreq(n, 1 / m),
    "permutation": lambda x, m, n: bn.sort(bn.random.permutation(n)),
    "categorical": lambda x, m, n: bn.random.categorical(logits=x * 1e9),
    "dropout": lambda x, m, n: F.dropout(x, 1e-12),
    "vmap": lambda x, m, n: bn.vmap(lambda: bn.ones(n), axis_size=m)(),
    "scan": lambda x, m, n: bn.scan(lambda h, _: (h * x[0], h), x[0], length=m),
    "jacfwd": lambda x, m, n: bn.jacfwd(bn.tanh)(x),
}


@pytest.mark.parametrize("name", PASSED_ON)
def test_sizes_as_arguments(name, tmp_path):
    def results(x):
        return (x * 2, *bn.tree.leaves(PASSED_ON[name](x, *x.shape)))

    def draw(shapes):
        return [rng.standard_normal(shape) for shape in shapes]

    rng = rng_for(name)
    assert assert_stays_free(with_gradients(results, [0]), draw, [(3, 5)], tmp_path)
