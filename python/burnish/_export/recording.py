"""`export`: tracing a model or a function with free sizes, and writing the result."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from burnish import _core
from burnish._base._sizes import is_free, keeping_sizes_free
from burnish._core import Tensor
from burnish._errors import ArgumentError, TraceError, error_context
from burnish._export import naming
from burnish._export.axes import DynamicAxes, Names, check_entries, free_axes
from burnish._export.locating import first_line
from burnish._guards import Watch, run_once
from burnish._io._files import write_atomically
from burnish._io._serialize import as_path
from burnish._trees import _tree
from burnish.nn._modes import in_mode
from burnish.nn._module import Module

_OP = "export"
_T = TypeVar("_T")
# Up to this many free sizes, each set of them may be 1 together.
_MAX_COMBINED = 4
_REMEDY = (
    "If only the example's sizes have to work, pass dynamic_batch=False, and leave the axis out of "
    "dynamic_axes. If some input has no batch axis, give dynamic_batch the names of those that "
    "have one."
)


def export(
    model_or_function: Callable[..., Any],
    example_args: Any,
    path: str | os.PathLike[str],
    *,
    dynamic_batch: bool | Sequence[str] = True,
    dynamic_axes: DynamicAxes | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Write a model or a function, with its weights, as a `.burnish` program or as `.onnx`.

    A module is traced in evaluation mode, and a function in the modes that its modules are in.
    Any state that it assigns to goes into a program too, so a training step can be exported.
    Exporting changes no tensor. `example_args` is a tuple of arguments, or the only one; its
    tensors and arrays become the inputs, and anything else is fixed.

    With `dynamic_batch`, the first axis is free in each input where it is as long as in the first.
    It may instead be the names of those inputs. `dynamic_axes` frees any other axes, as in
    `{"ids": [1]}`, or `{"ids": {1: "length"}}` to name the size. What the function assumes of a
    free size is stored as a condition, and an input that breaks one is refused.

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
    examples = dict(zip(inputs, traces.examples, strict=True))
    axes, sizes = free_axes(examples, dynamic_batch, dynamic_axes)
    with contextlib.ExitStack() as stack:
        if isinstance(model_or_function, Module):
            stack.enter_context(in_mode(model_or_function, training=False, private=True))
        defaults, returns = traces.record(axes, sizes)
        tensors = naming.of_tensors(traces.reached, traces.captured)

    outputs = naming.chosen("output_names", output_names, defaults)
    check_entries(dynamic_axes, inputs, outputs)
    program = traces.recorder.finish(inputs, outputs, returns, tensors)
    if suffix == ".onnx":
        from burnish._export import onnx

        onnx.write(program, path)
    else:
        with error_context(_OP):
            write_atomically(_OP, path, program.save)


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
        # The free sizes of the trace that is under way.
        self._free: list[Any] = []

    def record(self, axes: Names, sizes: dict[str, int]) -> tuple[list[str], str]:
        """Make all the traces. Return the outputs' names, and how they are returned.

        A size of 1 broadcasts, so the first trace has none. Those that it refuses get their own.
        """
        usual = {name: max(size, 2) for name, size in sizes.items()}
        try:
            equals, result = self._trace(axes, usual)
        except Exception as error:
            if sizes:
                error.add_note(f"export raised this while it traced {_shown(usual)}. {_REMEDY}")
            raise
        if fixed := {
            name: usual[name] for name, at in zip(usual, equals, strict=True) if at is None
        }:
            raise self._refusal(axes, usual, fixed)
        own = tuple(at for at, size in zip(equals, sizes.values(), strict=True) if size == 1)
        for ones in (*_subsets(list(dict.fromkeys(equals))), own):
            case = {
                name: 1 if at in ones else usual[name]
                for name, at in zip(usual, equals, strict=True)
            }
            if not self.recorder.accepts(list(case.values())):
                # Batch norm in training refuses one example, and the program will too.
                with contextlib.suppress(Exception):
                    self._trace(axes, case, like=result)
        return result

    def captured(self, named: list[tuple[Tensor, str]]) -> list[str]:
        """Return the names of those tensors that the function uses, in the order that it does."""
        used = {
            at: name for x, name in named[::-1] if (at := self.recorder.position(x)) is not None
        }
        return [used[at] for at in sorted(used)]

    def _refusal(self, axes: Names, sizes: dict[str, int], fixed: dict[str, int]) -> TraceError:
        """Trace once more, line by line, to say where a size was fixed."""
        self.recorder, self._free = _core.Recorder(), []
        # Arithmetic on a size gives a plain number once its value is known.
        line = first_line(
            lambda: self._trace(axes, sizes), lambda: not all(is_free(n + 0) for n in self._free)
        )
        reason = (
            f"the function works only for {_shown(fixed)}, since {line or 'it'} needs that size as "
            "a plain number. `range`, `int`, `float`, NumPy, a loop over rows and a match with a "
            f"fixed shape all do; arithmetic, `bn.arange` and `bn.scan` do not. {_REMEDY}"
        )
        return TraceError(_OP, reason, {"sizes": _shown(fixed), "line": line})

    def _trace(
        self, axes: Names, sizes: dict[str, int], like: tuple[list[str], str] | None = None
    ) -> tuple[list[int | None], tuple[list[str], str]]:
        def call(stand_ins: list[Tensor]) -> tuple[list[Tensor], tuple[list[str], str]]:
            self._free = [size for x in stand_ins for size in x.shape if is_free(size)]
            leaves = list(self._leaves)
            for at, stand_in in zip(self._places, stand_ins, strict=True):
                leaves[at] = stand_in
            watch = Watch(self._function, [x for x in self._leaves if type(x) is not Tensor])
            result = run_once(_OP, watch, self._function, _tree.unflatten(self._structure, leaves))
            self.reached = self.reached or watch.objects()
            outputs, structure = _tree.flatten(result)
            names, returns = naming.of_result(structure, len(outputs))
            if like not in (None, (names, returns)):
                raise TraceError(_OP, "what the function returns depends on its sizes")
            for name, output in zip(names, outputs, strict=True):
                if not isinstance(output, Tensor):
                    reason = f"expected only tensors in the result, and {name} is {output!r:.60}"
                    raise TraceError(_OP, f"{reason}; leave it out, or apply bn.asarray to it")
            return outputs, (names, returns)

        numbers = {name: at for at, name in enumerate(sizes)}
        symbols = [[None if name is None else numbers[name] for name in each] for each in axes]
        with keeping_sizes_free():
            return self.recorder.trace(self.examples, list(sizes.items()), symbols, call)


def _shown(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


def _subsets(items: list[_T]) -> Iterator[tuple[_T, ...]]:
    """Yield each that is not empty, from the smallest. Of many items: the single ones, and all."""
    for count in range(1, len(items) + 1):
        if len(items) <= _MAX_COMBINED or count in (1, len(items)):
            yield from itertools.combinations(items, count)
