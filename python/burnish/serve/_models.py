"""A function, a module and a program, behind one way of calling them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from burnish import _core
from burnish._base._devices import use_device
from burnish._core import Device, DType, Tensor
from burnish._errors import DTypeError, ShapeError
from burnish._export.program import Program
from burnish._guards import Watch
from burnish._jit import Jitted, jit
from burnish._trees import _tree
from burnish.data._frames import is_frame, is_series
from burnish.nn._modes import in_mode
from burnish.nn._module import Module

# For each argument of a call: its keyword, or its position if it has none.
Names = tuple[int | str, ...]


class Outputs(NamedTuple):
    """What a call returned, with its tensors on the CPU."""

    leaves: list[Tensor]
    structure: _tree.Structure


class Model:
    """A function of a batch, which is called as it is."""

    # Why its rows are known not to be independent, if they are.
    obstacle: str | None = None

    def __init__(self, function: Callable[..., Any], device: Device) -> None:
        self._function, self.device = function, device

    def watch(self) -> Watch:
        """Return what tells, after a `run` with it, whether the model's Python had an effect."""
        return Watch(self._function, [], is_proving=False)

    def run(self, names: Names, inputs: list[Tensor], watch: Watch | None = None) -> Outputs:
        """Call the model, and wait for its results and for any error that the device has kept."""
        with self._turn(), use_device(self.device):
            try:
                # New handles, since the model may assign to them and these may have to run again.
                copies = [x.to(self.device).copy() for x in inputs]
                function = self._select(inputs)
                with watch or nullcontext():
                    leaves, structure = _call(function, names, copies)
                self._check(leaves, inputs)
                return Outputs([_core.asarray(x, device="cpu") for x in leaves], structure)
            finally:
                # Left on the device, an error would be raised for the next batch.
                _core.synchronize(self.device)

    def trace(self, names: Names, inputs: list[Tensor], watch: Watch) -> str | None:
        """Trace the model, which changes no tensor, and return why it must not run twice, if so."""

        def traced(stand_ins: list[Tensor]) -> tuple[list[Tensor], list[str]]:
            with watch:
                leaves, _ = _call(self._function, names, [x.copy() for x in stand_ins])
            return [_core.asarray(x) for x in leaves], [f"output_{i}" for i in range(len(leaves))]

        recorder = _core.Recorder()
        try:
            with self._turn(), use_device(self.device):
                axes: list[list[int | None]] = [[None] * x.ndim for x in inputs]
                _, outputs = recorder.trace([x.to(self.device) for x in inputs], [], axes, traced)
            program = recorder.finish([f"input_{name}" for name in names], outputs, "tuple", [])
        # It has just run on these inputs, so any error comes of their being traced.
        except BaseException as error:
            return (
                f"the model cannot be traced ({type(error).__name__}: {error}); if no row affects "
                "another and it has no side effects, pass independent_rows=True"
            )
        return "the model writes state, or draws random numbers" if program.writes() else None

    def as_batch(self, name: int | str, example: object) -> Tensor:
        """Return a copy of one argument of an example, as a batch of one."""
        return _copy(example, self._dtype(name))[None]

    def as_example(self, outputs: Outputs) -> Any:
        """Return the result for a batch of one without its batch axis."""
        return _tree.unflatten(outputs.structure, [_only_row(x) for x in outputs.leaves])

    def _dtype(self, name: int | str) -> DType | None:
        return None

    def _select(self, inputs: list[Tensor]) -> Callable[..., Any]:
        return self._function

    def _turn(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _check(self, leaves: list[Any], inputs: list[Tensor]) -> None:
        for leaf in leaves:
            if not isinstance(leaf, Tensor | np.ndarray):
                reason = f"expected the model to return tensors, got {type(leaf).__name__}"
                raise DTypeError("Batcher", f"{reason}; return one with a row for each example")
        check_rows(leaves, len(inputs[0]))


class ModuleModel(Model):
    """A module, which is compiled in evaluation mode."""

    def __init__(self, module: Module) -> None:
        self._module = module
        parameters = list(module.parameters().values())
        tensors = [*parameters, *module.buffers().values()]
        super().__init__(module, tensors[0].device if tensors else _core.default_device())
        dtypes = {p.dtype for p in parameters}
        self._floats = dtypes.pop() if len(dtypes) == 1 else _core.float32
        # One for each size of batch, so that `jit` warns only of many shapes of example.
        self._jitted: dict[int, Jitted[..., Any]] = {}

    def as_batch(self, name: int | str, example: object) -> Tensor:
        if is_series(example) or is_frame(example):
            from burnish.train._tables import Tables

            example = Tables("Batcher", self._module).row(name, example)
        return super().as_batch(name, example)

    def _dtype(self, name: int | str) -> DType | None:
        return self._floats

    def _turn(self) -> AbstractContextManager[object]:
        # Outside the compiled function, which could not be replayed if it switched the modes.
        return in_mode(self._module, training=False, private=True)

    def _select(self, inputs: list[Tensor]) -> Callable[..., Any]:
        rows = len(inputs[0])
        if rows not in self._jitted:
            self._jitted[rows] = jit(self._function)
        return self._jitted[rows]


class ProgramModel(Model):
    """An exported program, which says what it takes and gives."""

    def __init__(self, program: Program) -> None:
        super().__init__(program, program.device)
        self.program, self.obstacle = program, _obstacle(program)
        self._inputs = {
            key: spec
            for position, (name, spec) in enumerate(program.inputs.items())
            for key in (position, name)
        }

    def as_batch(self, name: int | str, example: object) -> Tensor:
        if name not in self._inputs:
            # The program names the mistake.
            return _copy(example, None)
        dtype, shape = self._inputs[name]
        if dtype.kind in "iuf" and _is_plain(example) and _copy(example, None).dtype.kind == "i":
            copy = _core.asarray(example, dtype, device="cpu")
        else:
            copy = _copy(example, dtype if dtype.kind == "f" else None)
        return copy[None] if shape[:1] == (None,) else copy

    def as_example(self, outputs: Outputs) -> Any:
        leaves = [
            _only_row(x) if shape[:1] == (None,) and len(x) == 1 else x
            for x, (_, shape) in zip(outputs.leaves, self.program.outputs.values(), strict=True)
        ]
        return _tree.unflatten(outputs.structure, leaves)

    def _check(self, leaves: list[Any], inputs: list[Tensor]) -> None:
        pass


def wrap(model: object) -> Model:
    """Return the `Model` for what `Batcher` was given."""
    if isinstance(model, Program):
        return ProgramModel(model)
    if isinstance(model, Module):
        return ModuleModel(model)
    if not callable(model):
        got = type(model).__name__
        raise TypeError(f"Batcher: model must be a module, a function or a Program, got {got}")
    return Model(model, _core.default_device())


def check_rows(outputs: list[Tensor], rows: int) -> None:
    """Raise unless each output has a row for each row of the batch."""
    for x in outputs:
        if x.shape[:1] != (rows,):
            raise ShapeError(
                "Batcher",
                f"expected an output with the batch's {rows} rows on its first axis, got shape "
                f"{x.shape}; submit one example with no batch axis, and return a row for each",
                {"shape": x.shape, "rows": rows},
            )


def _call(
    function: Callable[..., Any], names: Names, inputs: list[Tensor]
) -> tuple[list[Any], _tree.Structure]:
    given = list(zip(names, inputs, strict=True))
    args = [x for name, x in given if isinstance(name, int)]
    kwargs = {name: x for name, x in given if isinstance(name, str)}
    return _tree.flatten(function(*args, **kwargs))


def _obstacle(program: Program) -> str | None:
    if program.writes:
        return "the program writes state"
    if not any(None in spec.shape for spec in program.inputs.values()):
        return "the program has a fixed batch"
    for kind, specs in (("input", program.inputs), ("output", program.outputs)):
        for name, (_, shape) in specs.items():
            if shape[:1] != (None,) or None in shape[1:]:
                return f"the {kind} {name!r} does not have the batch on axis 0 alone"
    return None


def _only_row(x: Tensor) -> Tensor:
    """Return it in memory of its own. A view would keep its whole batch for as long as it lives."""
    return _core.frombuffer(x.tobytes(), x.dtype, device="cpu").reshape(x.shape[1:])


def _is_plain(example: object) -> bool:
    """Whether it is Python's own numbers, which have no dtype."""
    return isinstance(example, int | float | list | tuple)


def _copy(example: object, floats: DType | None) -> Tensor:
    """Copy a tensor where it is, or host data to the CPU with its doubles as `floats`."""
    if isinstance(example, Tensor):
        return _core.asarray(_core.stop_gradient(example), copy=True)
    copy = _core.asarray(example, device="cpu", copy=True)
    is_double = copy.dtype == _core.float64 or (copy.dtype.kind == "f" and _is_plain(example))
    if floats is not None and is_double and copy.dtype != floats:
        return _core.asarray(example, floats, device="cpu", copy=True)
    return copy
