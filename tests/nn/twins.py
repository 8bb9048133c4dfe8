"""Runs a function or a layer beside PyTorch's, and compares the values and the gradients.

PyTorch works in float64 on numbers that float32 holds exactly. A result may then be off by a number
of roundings, each of the size of its largest element.
"""

import dataclasses
import os

import numpy as np
import torch

import burnish as bn
from ops.arrays import rng_for
from ops.sampling import thinned

ROUNDINGS = 64


@dataclasses.dataclass
class Drawn:
    """An argument that is new for each call. If it holds floats, it may get a gradient."""

    draw: object
    has_gradient: bool = True


def X(*shape, scale=1.0):
    return Drawn(lambda rng: rng.normal(size=shape) * scale)


def between(low, high, *shape):
    return Drawn(lambda rng: rng.uniform(low, high, shape))


def exactly(values):
    return Drawn(lambda _: np.array(values))


def constant(drawn):
    return Drawn(drawn.draw, has_gradient=False)


def labels(classes, *shape):
    return Drawn(lambda rng: rng.integers(classes, size=shape))


def flags(*shape, first):
    """Random bools. Each row starts with `first`, so that no query is wholly masked."""
    return Drawn(lambda rng: np.where(np.arange(shape[-1]) == 0, first, rng.random(shape) < 0.5))


class Call:
    """Arguments, some of them `Drawn`. One that is given twice is one tensor."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs
        leaves = [x for a in (*args, *kwargs.values()) for x in (a if type(a) is tuple else [a])]
        self.drawn = list({id(x): x for x in leaves if isinstance(x, Drawn)}.values())

    def arrays(self, rng, dtype):
        arrays = [np.asarray(x.draw(rng)) for x in self.drawn]
        return [a.astype(np.float32).astype(dtype) if a.dtype.kind == "f" else a for a in arrays]

    def __call__(self, function, tensors):
        known = {id(x): tensor for x, tensor in zip(self.drawn, tensors, strict=True)}

        def filled(x):
            return tuple(map(filled, x)) if type(x) is tuple else known.get(id(x), x)

        return function(*filled(self.args), **{k: filled(x) for k, x in self.kwargs.items()})


def flat(result):
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in flat(part)]
    return [] if result is None else [result]


def to_torch(array):
    return torch.from_numpy(array.astype(np.float64) if array.dtype.kind == "f" else array.copy())


def assert_close(ours, theirs, what="", scale=None, roundings=ROUNDINGS):
    expected = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else np.asarray(theirs)
    assert ours.shape == expected.shape, what
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(ours.numpy(), expected, what, strict=True)
        return
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0) if scale is None else scale
    allowed = roundings * float(bn.finfo(ours.dtype).eps) * size
    got = ours.to("cpu").astype(bn.float64).numpy()
    np.testing.assert_allclose(got, expected, rtol=0, atol=allowed, err_msg=what)


def dtypes():
    """float64 shows a constant that is good to only seven digits."""
    return [np.float32, np.float64] if bn.default_device().kind == "cpu" else [np.float32]


def rng():
    return rng_for(os.environ["PYTEST_CURRENT_TEST"])


def modes():
    """Whether to compile, for each call in turn. The second compiled call is a replay."""
    return [bool(rng().integers(2))] if thinned() else [False, True, True]


def assert_twins(ours, theirs, call, dtype=np.float32):
    """Compare outputs, gradients by inputs and parameters, and the state that is left behind."""
    is_layer = isinstance(ours, bn.nn.Module)
    holder, random = ours if is_layer else bn.nn.Module(), rng()
    parameters = dict(theirs.named_parameters()) if is_layer else {}

    def run(tensors, cotangents):
        def weighted(_, varied):
            given = [varied.get(i, x) for i, x in enumerate(tensors)]
            outputs = flat(call(ours, given))
            pairs = zip(outputs, cotangents, strict=True)
            return sum((y * c).sum() for y, c in pairs), outputs

        varied = {i: tensors[i] for i in wanted}
        return bn.grad(weighted, argnums=(0, 1), has_aux=True)(holder, varied)

    compiled = bn.jit(run)
    for is_compiled in modes():
        arrays = call.arrays(random, dtype)
        wanted = [i for i, a in enumerate(arrays) if a.dtype.kind == "f"]
        wanted = [i for i in wanted if call.drawn[i].has_gradient]
        inputs = [to_torch(a).requires_grad_(i in wanted) for i, a in enumerate(arrays)]
        expected = flat(call(theirs, inputs))
        cotangents = [np.asarray(random.normal(size=y.shape), dtype) for y in expected]
        total = sum((y * to_torch(c)).sum() for y, c in zip(expected, cotangents, strict=True))
        leaves = {**{i: inputs[i] for i in wanted}, **parameters}
        slopes = torch.autograd.grad(total, [*leaves.values()]) if leaves else ()

        tensors = [bn.asarray(a) for a in arrays]
        (by_name, by_place), outputs = (compiled if is_compiled else run)(tensors, cotangents)
        mode = f"{dtype.__name__}, {'compiled' if is_compiled else 'eager'}"
        for y, wanted_y in zip(outputs, expected, strict=True):
            assert y.dtype == (
                bn.asarray(dtype(0), dtype).dtype if y.dtype.kind == "f" else bn.int64
            )
            assert_close(y, wanted_y, f"the output ({mode})")
        grads = {**by_place, **by_name}
        assert list(grads) == list(leaves)
        # A gradient that cancels to nothing, as a key's bias does, has the others' rounding.
        scale = max((s.abs().max().item() for s in slopes if s.numel()), default=0)
        for (name, grad), slope in zip(grads.items(), slopes, strict=True):
            assert_close(grad, slope, f"the gradient by {name} ({mode})", scale)
        for place, (after, expected_after) in enumerate(zip(tensors, inputs, strict=True)):
            assert_close(after, expected_after, f"argument {place} after the call ({mode})")
        for name, value in theirs.state_dict().items() if is_layer else ():
            assert_close(ours.state_dict()[name], value, f"{name} ({mode})")


def twin_layers(build, dtype=np.float32):
    """Return our layer and PyTorch's, as `build(nn)` makes them, with the same random weights."""
    torch.manual_seed(0)
    ours, theirs, random = build(bn.nn).to(dtype), build(torch.nn).double(), rng()
    with torch.no_grad():
        # Ones, zeros and the equal layers of a stack would hide a weight in the wrong place.
        for value in theirs.state_dict().values():
            if value.is_floating_point():
                value.copy_((value + to_torch(random.uniform(0, 0.2, value.shape))).float())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs
