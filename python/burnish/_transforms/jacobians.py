"""`jvp` and whole Jacobians. Forward mode is the transpose of reverse mode."""

from collections.abc import Callable, Sequence
from typing import Any

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError
from burnish._transforms import linearity
from burnish._transforms.batching import vmap
from burnish._transforms.gradients import Recording, record_at
from burnish._transforms.leaves import check_callable
from burnish._transforms.transformed import Transformed
from burnish._trees import _tree

__all__ = ["hessian", "jacfwd", "jacrev", "jvp"]

_Linear = Callable[[list[Tensor]], list[Tensor]]


def _zeros(like: Tensor) -> Tensor:
    return _core.broadcast_to(_core.zeros((), like.dtype, device=like.device), like.shape)


def _pushforward(recording: Recording) -> tuple[_Linear, list[Tensor]]:
    """Return the map from the primals' tangents to the outputs', and tensors like the primals.

    The pullback is linear in its cotangents, so its own pullback, at any of them, is that map.
    """
    zeros = [_zeros(y) for y in recording.pullback.outputs()]
    floats = [i for i, zero in enumerate(zeros) if zero.dtype.kind == "f"]

    def in_places(tensors: list[Tensor]) -> list[Tensor]:
        return [*(dict(enumerate(zeros)) | dict(zip(floats, tensors, strict=True))).values()]

    def pull(cotangents: list[Tensor]) -> tuple[list[Tensor], None]:
        with linearity.transposing():
            return recording.pullback.call(in_places(cotangents)), None

    transposed, _ = _core.record(pull, [(zeros[i], False) for i in floats])
    return lambda tangents: in_places(transposed.call(tangents)), transposed.outputs()


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `f(*primals)`, its derivative in the direction of `tangents`, and any `aux`.

    `tangents` has the structure and shapes of `primals`; a module's is a dict by parameter name.

    >>> y, tangent = bn.jvp(lambda x: x**2, (bn.asarray(3.0),), (bn.asarray(0.5),))
    >>> y.item(), tangent.item()
    (9.0, 3.0)
    """
    check_callable("jvp", f)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes the primals and the tangents as tuples, even if there is one")
    recording = Recording("jvp", f, tuple(primals), has_aux)
    push, likes = _pushforward(recording)
    structure = _tree.flatten(recording.gradients(likes))[1]
    flat = []
    for given, like in zip(
        _tree.leaves_like(structure, tuple(tangents), "jvp"), likes, strict=True
    ):
        flat.append(_core.asarray(given, like.dtype, device=like.device))
        if flat[-1].shape != like.shape:
            reason = f"expected a tangent of shape {like.shape}, got {flat[-1].shape}"
            raise ShapeError("jvp", reason, {"expected": like.shape, "got": flat[-1].shape})
    result = recording.output, _tree.unflatten(recording.output_structure, push(flat))
    return (*result, recording.aux) if has_aux else result


def _columns(linear: _Linear, likes: list[Tensor], at: int, axis: int) -> list[Tensor]:
    """Apply `linear` to each unit vector of its input `at`, whose axes go first or last."""
    like, zeros = likes[at], [_zeros(x) for x in likes]
    basis = _core.eye(like.size, dtype=like.dtype, device=like.device)

    def of_unit(unit: Tensor) -> list[Tensor]:
        return linear([*zeros[:at], unit.reshape(like.shape), *zeros[at + 1 :]])

    def unflattened(block: Tensor) -> Tensor:
        shape = like.shape + block.shape[1:] if axis == 0 else block.shape[:-1] + like.shape
        return block.reshape(shape)

    return [unflattened(block) for block in vmap(of_unit, out_axes=axis)(basis)]


def _jacobian(
    transform: Callable[..., Any],
    f: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
) -> Callable[..., Any]:
    op = transform.__name__
    check_callable(op, f)

    def jacobian(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        recording = record_at(op, f, argnums, has_aux, args, kwargs)
        outputs = recording.pullback.outputs()
        if not outputs:
            raise ArgumentError(op, "the function returns no tensor")
        for output in outputs:
            if output.dtype.kind != "f":
                reason = f"expected float results, got {output.dtype.name}"
                raise DTypeError(op, reason, {"dtype": output.dtype})
        if op == "jacrev":
            rows = [_columns(recording.pullback.call, outputs, i, 0) for i in range(len(outputs))]
        else:
            push, likes = _pushforward(recording)
            columns = [_columns(push, likes, i, -1) for i in range(len(likes))]
            rows = [[column[i] for column in columns] for i in range(len(outputs))]
        trees = [recording.gradients(row) for row in rows]
        trees = trees if isinstance(argnums, Sequence) else [tree[0] for tree in trees]
        result = _tree.unflatten(recording.output_structure, trees)
        return (result, recording.aux) if has_aux else result

    return Transformed(jacobian, transform, f, argnums=argnums, has_aux=has_aux)


def jacrev(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that returns the Jacobian of `f`, row by row. It suits few outputs.

    Each block has an output's axes and then an input's. The outputs' tree holds the inputs' trees.

    >>> bn.jacrev(lambda x: x * x[0])(bn.asarray([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    return _jacobian(jacrev, f, argnums, has_aux)


def jacfwd(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `jacrev`, column by column. It suits few inputs.

    >>> bn.jacfwd(lambda t: t * bn.asarray([1.0, 2.0]))(5.0).tolist()
    [1.0, 2.0]
    """
    return _jacobian(jacfwd, f, argnums, has_aux)


def hessian(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that returns the second derivatives of `f`: the Jacobian of its Jacobian.

    >>> bn.hessian(lambda x: x[0] ** 2 * x[1])(bn.asarray([1.0, 3.0])).tolist()
    [[6.0, 2.0], [2.0, 0.0]]
    """
    # The inner Jacobian has as many elements as the inputs, so reverse mode is as good, and direct.
    return jacrev(jacrev(f, argnums, has_aux), argnums, has_aux)
