"""LSTM and GRU, as single steps and over whole sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from burnish import _core
from burnish._array.common import (
    cast,
    check_integers,
    compiled,
    index_tensor,
    named,
    tensor,
    widened,
)
from burnish._base import _arguments
from burnish._base._sizes import is_free
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish._transforms.control import scan
from burnish.nn import functional
from burnish.nn._common import Maker, check_floats, check_shapes, layer_count, settings
from burnish.nn._module import Module

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

__all__ = ["GRU", "LSTM", "GRUCell", "LSTMCell"]

# `(h,)` for a GRU, and `(h, c)` for an LSTM.
_State = tuple[Tensor, ...]
# Those of one cell, by their names without its suffix.
_Weights = dict[str, Tensor]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [x[..., i * size : (i + 1) * size] for i in range(count)]


def _lstm(from_input: Tensor, from_state: Tensor, state: _State) -> _State:
    # Sums of slices join the cell's kernel, where a slice of the sum would come from another.
    admit, forget, new, show = map(_core.add, _gates(from_input, 4), _gates(from_state, 4))
    cell = _core.sigmoid(forget) * state[1] + _core.sigmoid(admit) * _core.tanh(new)
    return _core.sigmoid(show) * _core.tanh(cell), cell


def _gru(from_input: Tensor, from_state: Tensor, state: _State) -> _State:
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = (
        _gates(from_input, 3),
        _gates(from_state, 3),
    )
    new = _core.tanh(new_x + _core.sigmoid(reset_x + reset_h) * new_h)
    return (new + _core.sigmoid(keep_x + keep_h) * (state[0] - new),)


def _from_input(x: Tensor, weights: _Weights) -> Tensor:
    return functional.linear(x, weights["weight_ih"], weights.get("bias_ih"))


def _step(from_input: Tensor, state: _State, weights: _Weights) -> _State:
    """Return the next state, in the dtype of this one."""
    # The gradient of a loop takes a weight's share of bare products out of it.
    from_state, dtype = widened(state[0] @ weights["weight_hh"].T), state[0].dtype
    if "bias_hh" in weights:
        from_state = from_state + weights["bias_hh"]
    rule = _lstm if len(state) == 2 else _gru
    h, *rest = rule(widened(from_input), from_state, state)
    if "weight_hr" in weights:
        h = cast(h, dtype) @ weights["weight_hr"].T
    return tuple(cast(part, dtype) for part in (h, *rest))


def _sweep(
    x: Tensor, present: Tensor | None, start: _State, weights: _Weights, reverse: bool
) -> tuple[_State, Tensor]:
    """Return the last state and the outputs of one direction of one layer."""
    if len(start) == 2 and "bias_ih" in weights and "bias_hh" in weights:
        # An LSTM's biases meet at once. So the loop need add none, nor sum the gradient of one.
        weights = dict(weights)
        weights["bias_ih"] = weights["bias_ih"] + weights.pop("bias_hh")

    def turn(state: _State, given: list[Tensor]) -> tuple[_State, Tensor]:
        new = _step(given[0], state, weights)
        if present is None:
            return new, new[0]
        kept = tuple(_core.where(given[1], *pair) for pair in zip(new, state, strict=True))
        return kept, _core.where(given[1], new[0], 0)

    # One matmul gives the input's share of every step.
    steps, length = [_from_input(x, weights), *([] if present is None else [present])], x.shape[0]
    # A decoder calls with one step at a time, which is not worth tracing a loop for. Nor is an
    # empty batch, whose loop would not count as reaching the weights.
    is_empty = any(not is_free(size) and size == 0 for size in x.shape[1:])
    if (not is_free(length) and length == 1) or (is_empty and length):
        end, output = turn(start, [each[0] for each in steps])
        return end, _core.broadcast_to(output[None], (length, *output.shape))
    return scan(turn, start, steps, reverse=reverse)


def _flat_sweep(
    x: Tensor, present: Tensor | None, start: _State, reverse: bool, **weights: Tensor
) -> list[Tensor]:
    end, output = _sweep(x, present, start, weights, reverse)
    return [*end, output]


def _whole_step(x: Tensor, state: _State, **weights: Tensor) -> _State:
    return _step(_from_input(x, weights), state, weights)


# Eager code would trace and compile the loop on each call, and twice more for its gradient.
_compiled_sweep = compiled(_flat_sweep, list)
_compiled_step = compiled(_whole_step, tuple)


def _named_sweep(
    x: Tensor, present: Tensor | None, start: _State, weights: _Weights, reverse: bool
) -> tuple[_State, Tensor]:
    """`_sweep` as the composite `lstm` or `gru`, if it is one that an exporter may claim."""
    if not _core.is_tracing():
        *end, output = _compiled_sweep(x, present, start, reverse, **weights)
        return tuple(end), output
    if present is not None or "weight_hr" in weights:
        return _sweep(x, present, start, weights, reverse)

    def define(inputs: list[Tensor]) -> list[Tensor]:
        state, rest = inputs[1 : 1 + len(start)], inputs[1 + len(start) :]
        own = dict(zip(weights, rest, strict=True))
        end, output = _sweep(inputs[0], None, tuple(state), own, reverse)
        return [*end, output]

    name, inputs = "lstm" if len(start) == 2 else "gru", [x, *start, *weights.values()]
    *end, output = _core.composite(name, {"reverse": reverse}, define, inputs)
    return tuple(end), output


def _is_present(op: str, lengths: _TensorLike, x: Tensor) -> Tensor:
    """Return which steps of `x`, whose first axis is time, are not padding, as (L, .., 1)."""
    ends, steps = index_tensor(lengths, x.device), x.shape[0]
    check_integers(ends, "lengths")
    check_shapes(x.shape[1:-1], lengths=ends)
    ends = cast(ends, _core.int64)
    reason = "lengths must lie between 0 and the input's number of steps"
    ends = ends + _core.require(op, (ends >= 0) & (ends <= steps), reason)
    times = _core.arange(steps, device=x.device).reshape((steps,) + (1,) * (x.ndim - 1))
    return times < ends[..., None]


class _Recurrent(Module):
    """The weights of one cell share a suffix, such as `_l0`."""

    _is_lstm: ClassVar[bool]

    def __init__(self, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        super().__init__()
        op = type(self).__name__
        self.input_size = _arguments.integer(op, "input_size", input_size, low=1)
        self.hidden_size = _arguments.integer(op, "hidden_size", hidden_size, low=1)
        self.bias = bias
        self._proj_size = _arguments.integer(op, "proj_size", proj_size, low=0)
        limit = self.hidden_size if self._is_lstm else 1
        if self._proj_size >= limit:
            expected = f"below hidden_size, {limit}" if self._is_lstm else "0 except in an LSTM"
            reason = f"proj_size must be {expected}, got {proj_size}"
            raise ArgumentError(op, reason, {"proj_size": proj_size})

    def _draw(self, make: Maker, suffix: str, inputs: int) -> None:
        rows = (4 if self._is_lstm else 3) * self.hidden_size
        shapes: dict[str, tuple[int, ...] | None] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, self._proj_size or self.hidden_size),
            "bias_ih": (rows,) if self.bias else None,
            "bias_hh": (rows,) if self.bias else None,
        }
        if self._proj_size:
            shapes["weight_hr"] = (self._proj_size, self.hidden_size)
        for name, shape in shapes.items():
            setattr(self, name + suffix, shape and make.uniform(shape, self.hidden_size))

    def _weights(self, suffix: str) -> _Weights:
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
        found = {name: getattr(self, name + suffix, None) for name in names}
        return {name: weight for name, weight in found.items() if weight is not None}

    def _read(self, input: _TensorLike, weight: Tensor, layouts: dict[int, str]) -> Tensor:
        x = tensor(input, weight.device)
        check_floats(x, weight=weight)
        if x.ndim not in layouts or x.shape[-1] != self.input_size:
            shapes = " or ".join(f"({axes}{self.input_size})" for axes in layouts.values())
            reason = f"expected an input of {shapes}, got shape {x.shape}"
            raise ShapeError("", reason, {"input": x.shape})
        return x

    def _start(self, hx: Any, axes: tuple[int, ...], weight: Tensor) -> _State:
        """Return the given state, or zeros. Under `autocast` too, it has the weights' dtype."""
        shapes = {"h": (*axes, self._proj_size or self.hidden_size)}
        if self._is_lstm:
            shapes["c"] = (*axes, self.hidden_size)
        if hx is None:
            return tuple(
                _core.zeros(s, weight.dtype, device=weight.device) for s in shapes.values()
            )
        op, got = type(self).__name__, type(hx).__name__
        if self._is_lstm and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"{op}: the state must be a pair (h, c), got {got}")
        if not self._is_lstm and isinstance(hx, tuple):
            raise TypeError(f"{op}: the state must be h alone, got {got}")
        state = [tensor(part, weight.device) for part in (hx if self._is_lstm else [hx])]
        for (name, shape), part in zip(shapes.items(), state, strict=True):
            check_floats(part, weight=weight)
            check_shapes(shape, **{f"the state {name}": part})
        return tuple(cast(part, weight.dtype) for part in state)


class _Cell(_Recurrent):
    weight_ih: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._draw(Maker(type(self).__name__, device, dtype), "", self.input_size)

    def _run(self, input: _TensorLike, hx: object) -> _State:
        x = self._read(input, self.weight_ih, {2: "batch, ", 1: ""})
        state = self._start(hx, x.shape[:-1], self.weight_ih)
        return _compiled_step(x, state, **self._weights(""))

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}" + ("" if self.bias else ", bias=False")


class _Layers(_Recurrent):
    weight_ih_l0: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, proj_size)
        op = type(self).__name__
        self.num_layers = layer_count(op, num_layers)
        self.batch_first = batch_first
        self.dropout = _arguments.real(op, "dropout", dropout, at_most=1)
        self.bidirectional = bidirectional
        make, inputs = Maker(op, device, dtype), self.input_size
        for layer in range(self.num_layers):
            for suffix in self._suffixes(layer):
                self._draw(make, suffix, inputs)
            inputs = (self.proj_size or self.hidden_size) * len(self._suffixes(layer))

    @property
    def proj_size(self) -> int:
        return self._proj_size

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def _run(
        self, input: _TensorLike, hx: object, lengths: _TensorLike | None
    ) -> tuple[Tensor, _State]:
        batched = "batch, length, " if self.batch_first else "length, batch, "
        x = self._read(input, self.weight_ih_l0, {3: batched, 2: "length, "})
        is_swapped = self.batch_first and x.ndim == 3
        x = x.swapaxes(0, 1) if is_swapped else x
        present = None if lengths is None else _is_present(type(self).__name__, lengths, x)
        # A NaN in the padding would reach the weights' gradients.
        x = x if present is None else _core.where(present, x, 0)
        cells = self.num_layers * len(self._suffixes(0))
        start = self._start(hx, (cells, *x.shape[1:-1]), self.weight_ih_l0)
        ends: list[_State] = []
        for layer in range(self.num_layers):
            x = functional.dropout(x, self.dropout, self.training and layer > 0)
            outputs = []
            for suffix in self._suffixes(layer):
                own_start = tuple(part[len(ends)] for part in start)
                weights, reverse = self._weights(suffix), suffix.endswith("reverse")
                end, output = _named_sweep(x, present, own_start, weights, reverse)
                ends.append(end)
                outputs.append(output)
            x = _core.concat(outputs, -1) if self.bidirectional else outputs[0]
        state = tuple(_core.stack(parts) for parts in zip(*ends, strict=True))
        return x.swapaxes(0, 1) if is_swapped else x, state

    def extra_repr(self) -> str:
        defaults = {
            "proj_size": 0,
            "num_layers": 1,
            "bias": True,
            "batch_first": False,
            "dropout": 0,
            "bidirectional": False,
        }
        changed = [
            settings(self, name) for name in defaults if getattr(self, name) != defaults[name]
        ]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


class LSTMCell(_Cell):
    """One step of an `LSTM`: from (N, input_size) and a state `(h, c)` to the next state.

    >>> h, c = nn.LSTMCell(3, 5)(bn.ones((2, 3)))
    >>> h.shape, c.shape
    ((2, 5), (2, 5))
    """

    _is_lstm = True

    @named("LSTMCell")
    def forward(
        self, input: _TensorLike, hx: Sequence[_TensorLike] | None = None
    ) -> tuple[Tensor, Tensor]:
        h, c = self._run(input, hx)
        return h, c


class GRUCell(_Cell):
    """One step of a `GRU`: from (N, input_size) and a state to the next state.

    >>> nn.GRUCell(3, 5)(bn.ones((2, 3))).shape
    (2, 5)
    """

    _is_lstm = False

    @named("GRUCell")
    def forward(self, input: _TensorLike, hx: _TensorLike | None = None) -> Tensor:
        return self._run(input, hx)[0]


class LSTM(_Layers):
    """Long short-term memory over (L, N, input_size), (N, L, ..) with `batch_first`, or (L, ..).

    A call takes the first state `(h, c)`, by default zeros. It returns the last layer's `h` at each
    step, and the last state. A state has a first axis of `num_layers` times the directions.

    `lengths`, one for each sequence, stands for PyTorch's packing: the steps from there on are
    padding, which may hold anything, leaves the state alone and gives outputs of zero.

    >>> output, (h, c) = nn.LSTM(3, 5, bidirectional=True)(bn.ones((7, 4, 3)))
    >>> output.shape, h.shape
    ((7, 4, 10), (2, 4, 5))
    """

    _is_lstm = True

    @named("LSTM")
    def forward(
        self,
        input: _TensorLike,
        hx: Sequence[_TensorLike] | None = None,
        *,
        lengths: _TensorLike | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, (h, c) = self._run(input, hx, lengths)
        return output, (h, c)


class GRU(_Layers):
    """Gated recurrent units. They are called as an `LSTM` is, but the state is `h` alone.

    >>> output, h = nn.GRU(3, 5, num_layers=2, batch_first=True)(bn.ones((4, 7, 3)))
    >>> output.shape, h.shape
    ((4, 7, 5), (2, 4, 5))
    """

    _is_lstm = False

    @named("GRU")
    def forward(
        self,
        input: _TensorLike,
        hx: _TensorLike | None = None,
        *,
        lengths: _TensorLike | None = None,
    ) -> tuple[Tensor, Tensor]:
        output, (h,) = self._run(input, hx, lengths)
        return output, h
