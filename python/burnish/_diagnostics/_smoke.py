"""A quick check that a device computes correctly, against NumPy in float64."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from burnish import _core
from burnish._base._devices import precision, use_device
from burnish._core import Tensor
from burnish._errors import DeviceError
from burnish._jit import jit
from burnish._transforms.gradients import grad, value_and_grad
from burnish.optim import SGD

__all__ = ["smoke_test"]

_Array = np.ndarray[Any, Any]
# Each check yields what it computed, the device's answer, and NumPy's.
_Results = Iterator[tuple[str, Tensor, Any]]


def smoke_test(device: _core.Device | str | None = None) -> str:
    """Check values, a gradient and a compiled training step on one device, or on each.

    Returns a report with a line for each device; a wrong answer raises `DeviceError`. The global
    random stream is not touched. The command `burnish smoke-test` runs it.

    >>> bn.smoke_test("cpu")
    'cpu: values ok, gradient ok, compiled training ok'
    """
    lines = []
    for each in _core.devices() if device is None else [_core.Device(device)]:
        with use_device(each), precision(matmul="highest", conv="highest"):
            for check in _CHECKS.values():
                for what, got, expected in check(*_problem()):
                    _compare(each, what, got.numpy(), np.asarray(expected))
        lines.append(f"{each}: " + ", ".join(f"{name} ok" for name in _CHECKS))
    return "\n".join(lines)


def _compare(device: _core.Device, what: str, got: _Array, expected: _Array) -> None:
    if got.shape != expected.shape:
        fault = f"has shape {got.shape} in place of {expected.shape}"
    elif not np.allclose(got, expected, rtol=1e-4, atol=1e-5):
        fault = f"is off by up to {np.abs(got - expected).max():.3g}"
    else:
        return
    raise DeviceError(
        "smoke_test",
        f"on {device}, {what} {fault}; please report this with the output of `burnish info`",
        {"device": device, "check": what},
    )


def _problem() -> tuple[_Array, _Array, _Array]:
    """Return inputs, weights and labels. Odd sizes reach both the vector loops and their tails."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(67, 35)), rng.normal(size=(11, 35)) / 6, rng.integers(11, size=67)


def _single(array: _Array) -> Tensor:
    return _core.asarray(array, _core.float32)


def _loss(w: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    return _core.cross_entropy(_core.linear(x, w), labels)


def _loss_and_gradient(x: _Array, w: _Array, labels: _Array) -> tuple[float, _Array]:
    """Softmax regression in closed form."""
    odds = np.exp(x @ w.T)
    chances, wanted = odds / odds.sum(axis=1, keepdims=True), np.eye(len(w))[labels]
    return -(wanted * np.log(chances)).sum() / len(x), (chances - wanted).T @ x / len(x)


def _values(x: _Array, w: _Array, labels: _Array) -> _Results:
    a = _single(x)
    yield "an elementwise chain", _core.tanh(a) * _core.exp(-a * a), np.tanh(x) * np.exp(-x * x)
    yield "a sum", a.sum(axis=0), x.sum(axis=0)
    yield "a matrix product", a @ _single(w).T, x @ w.T
    yield "integer arithmetic", _core.asarray(labels) * 7 % 4, labels * 7 % 4

    images, filters = x[:66].reshape(2, 3, 11, 35), w[:5, :27].reshape(5, 3, 3, 3)
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    convolved = _core.conv2d(_single(images), _single(filters), padding=1)
    yield "a convolution", convolved, np.einsum("nchwij,fcij->nfhw", windows, filters)


def _gradient(x: _Array, w: _Array, labels: _Array) -> _Results:
    got = grad(_loss)(_single(w), _single(x), _core.asarray(labels))
    yield "a gradient", got, _loss_and_gradient(x, w, labels)[1]


def _training(x: _Array, w: _Array, labels: _Array) -> _Results:
    weight, lr = _single(w), 0.5
    optimizer = SGD([weight], lr=lr)

    def step(x: Tensor, labels: Tensor) -> Any:
        loss, gradient = value_and_grad(_loss)(weight, x, labels)
        optimizer.update([gradient])
        return loss

    compiled = jit(step)
    for number in range(1, 4):
        loss, gradient = _loss_and_gradient(x, w, labels)
        w = w - lr * gradient
        yield f"the loss of step {number}", compiled(_single(x), _core.asarray(labels)), loss
        yield f"the weight after step {number}", weight, w


_CHECKS: dict[str, Callable[[_Array, _Array, _Array], _Results]] = {
    "values": _values,
    "gradient": _gradient,
    "compiled training": _training,
}
