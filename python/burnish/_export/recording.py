"""`export`: tracing a model or a function at several batch sizes, and writing the result."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError, TraceError, error_context
from burnish._export import naming
from burnish._guards import Watch, run_once
from burnish._io._files import write_atomically
from burnish._io._serialize import as_path
from burnish._trees import _tree
from burnish.nn._modes import in_mode
from burnish.nn._module import Module

_OP = "export"
# Three of these fix a formula in the batch size, and the last and the example's own test it.
_PROBES = (2, 3, 5, 1009)


def export(
    model_or_function: Callable[..., Any],
    example_args: Any,
    path: str | os.PathLike[str],
    *,
    dynamic_batch: bool | Sequence[str] = True,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Write a model or a function, with its weights, as a `.burnish` program or as `.onnx`.

    A module is traced in evaluation mode, and a function in the modes that its modules are in.
    Any state that it assigns to goes into a program too, so a training step can be exported.
    Exporting changes no tensor. `example_args` is a tuple of arguments, or the only one; its
    tensors and arrays become the inputs, and anything else is fixed.

    With `dynamic_batch`, the first axis is free in each input where it is as long as in the first.
    It may instead be the names of those inputs. The function is then traced at several sizes.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> bn.export(model, bn.ones((1, 4)), "model.burnish", input_names=["features"])
    >>> bn.load_program("model.burnish")
    Program('features': float32(?, 4) -> 'output': float32(?, 2), device='cpu')
    """
    if not callable(model_or_function):
        kind = type(model_or_function).__name__
        raise TypeError(f"{_OP}: expected a module or a function, got {kind}")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{_OP}: the third argument must be a path, got {type(path).__name__}")
    path = as_path(_OP, path)
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in (".burnish", ".onnx"):
        reason = f"expected a path that ends in .burnish or .onnx, got {path}"
        raise ArgumentError(_OP, reason, {"path": path})
    if _core.in_transform():
        raise TraceError(_OP, "call it outside jit, grad and vmap")

    args = tuple(example_args) if type(example_args) in (tuple, list) else (example_args,)
    traces = _Traces(model_or_function, args)
    inputs = naming.chosen("input_names", input_names, traces.input_names)
    batched = _batched(dynamic_batch, dict(zip(inputs, traces.examples, strict=True)))
    with contextlib.ExitStack() as stack:
        if isinstance(model_or_function, Module):
            stack.enter_context(in_mode(model_or_function, training=False, private=True))
        defaults, returns = traces.record(batched)
        tensors = naming.of_tensors(traces.reached, traces.captured)

    outputs = naming.chosen("output_names", output_names, defaults)
    program = traces.recorder.finish(inputs, outputs, returns, tensors)
    if suffix == ".onnx":
        from burnish._export import onnx

        onnx.write(json.loads(program.description()), dict(program.snapshot()), path)
    else:
        with error_context(_OP):
            write_atomically(_OP, path, program.save)


def _batched(dynamic_batch: bool | Sequence[str], examples: dict[str, Tensor]) -> list[bool]:
    """Return, for each input, whether its first axis is the batch."""
    lengths = {name: x.shape[0] for name, x in examples.items() if x.ndim}
    if isinstance(dynamic_batch, bool | np.bool_):
        first = next(iter(lengths.values()), None)
        names = [name for name, length in lengths.items() if dynamic_batch and length == first]
    elif isinstance(dynamic_batch, Mapping):
        reason = "only the first axis can vary, so dynamic_batch takes a list of names, not a dict"
        raise ArgumentError(_OP, reason, {"argument": "dynamic_batch"})
    else:
        names = [dynamic_batch] if isinstance(dynamic_batch, str) else list(dynamic_batch)
    if unknown := [name for name in names if name not in lengths]:
        reason = f"dynamic_batch names {unknown}; the inputs with a first axis are {list(lengths)}"
        raise ArgumentError(_OP, reason, {"argument": "dynamic_batch"})
    sizes = {name: lengths[name] for name in names}
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        raise ShapeError(_OP, f"expected one batch size of at least 1 in the examples, got {sizes}")
    return [name in sizes for name in examples]


class _Traces:
    """A function, its example arguments, and its traces so far."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._function = function
        self._leaves, self._structure = _tree.flatten(args)
        self._places = [i for i, x in enumerate(self._leaves) if isinstance(x, Tensor | np.ndarray)]
        names = naming.of_arguments(function, args)
        self.input_names = [names[at] for at in self._places]
        # As in a call, arrays join the tensors that are passed, or else the model's.
        held = function.parameters().values() if isinstance(function, Module) else ()
        device = next((x.device for x in (*self._leaves, *held) if isinstance(x, Tensor)), None)
        given = (self._leaves[at] for at in self._places)
        self.examples = [
            x if isinstance(x, Tensor) else _core.asarray(x, device=device) for x in given
        ]
        self.recorder = _core.Recorder()
        # The objects that the function can get at.
        self.reached: list[Any] = []

    def record(self, batched: list[bool]) -> tuple[list[str], str]:
        """Make all the traces. Return the outputs' names, and how they are returned."""
        own = next((x.shape[0] for x, free in zip(self.examples, batched, strict=True) if free), 1)
        result = self._trace(own, batched)
        for batch in _PROBES if any(batched) else ():
            try:
                if batch != own and self._trace(batch, batched) != result:
                    raise TraceError(_OP, "what the function returns depends on the batch size")
            except Exception as error:
                error.add_note(
                    f"export raised this while it tried a batch of {batch}. If only a batch of "
                    f"{own} has to work, pass dynamic_batch=False. If some input has no batch "
                    "axis, give dynamic_batch the names of those that have one."
                )
                raise
        if own != 1:
            # Batch norm in training refuses one example, and the program will too.
            with contextlib.suppress(Exception):
                self._trace(1, batched)
        return result

    def captured(self, named: list[tuple[Tensor, str]]) -> list[str]:
        """Return the names of those tensors that the function uses, in the order that it does."""
        recorder = _core.Recorder()
        outputs, returns = self._trace(1, [False] * len(self.examples), recorder)
        inputs = [f"input_{at}" for at in range(len(self.examples))]
        return [name for name, _ in recorder.finish(inputs, outputs, returns, named).handles()]

    def _trace(
        self, batch: int, batched: list[bool], recorder: _core.Recorder | None = None
    ) -> tuple[list[str], str]:
        def call(stand_ins: list[Tensor]) -> tuple[list[Tensor], tuple[list[str], str]]:
            leaves = list(self._leaves)
            for at, stand_in in zip(self._places, stand_ins, strict=True):
                leaves[at] = stand_in
            watch = Watch(self._function, [x for x in self._leaves if type(x) is not Tensor])
            result = run_once(_OP, watch, self._function, _tree.unflatten(self._structure, leaves))
            self.reached = self.reached or watch.objects()
            outputs, structure = _tree.flatten(result)
            names, returns = naming.of_result(structure, len(outputs))
            for name, output in zip(names, outputs, strict=True):
                if not isinstance(output, Tensor):
                    reason = f"expected only tensors in the result, and {name} is {output!r:.60}"
                    raise TraceError(_OP, f"{reason}; leave it out, or apply bn.asarray to it")
            return outputs, (names, returns)

        like = [
            _core.broadcast_to(x[:1], (batch, *x.shape[1:])) if free else x
            for x, free in zip(self.examples, batched, strict=True)
        ]
        return (recorder or self.recorder).trace(batch, like, call)
