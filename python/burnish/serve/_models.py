"""A function, a module and a program, behind one way of calling them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from burnish import _core
from burnish._base._devices import use_device
from burnish._base._sizes import keeping_sizes_free
from burnish._core import Device, DType, Tensor
from burnish._errors import DTypeError, ShapeError
from burnish._export.axes import BATCH
from burnish._export.program import Program
from burnish._guards import Watch
from burnish._jit import jit
from burnish._trees import _tree
from burnish.data._frames import is_frame, is_series
from burnish.nn._modes import in_mode
from burnish.nn._module import Module
from burnish.serve._independence import dependence
from burnish.serve._sizes import ANY_BATCH, Case, Linear, Signature

# For each argument of a call: its keyword, or its position if it has none.
Names = tuple[int | str, ...]


class Outputs(NamedTuple):
    """What a call returned, with its tensors on the CPU."""

    leaves: list[Tensor]
    structure: _tree.Structure


class Model:
    """A function of a batch, which is called as it is."""

    # Whether a call runs the user's Python, whose graph and effects only a call can show.
    has_python = True

    def __init__(self, function: Callable[..., Any], device: Device) -> None:
        self._function, self.device = function, device
        # What answers requests, while `_function` is what is traced and watched.
        self._runnable = function

    def watch(self) -> Watch:
        """Return what tells, after a `run` with it, whether the model's Python had an effect."""
        return Watch(self._function, [], is_proving=False)

    def run(self, names: Names, inputs: list[Tensor], watch: Watch | None = None) -> Outputs:
        """Call the model, and wait for its results and for any error that the device has kept."""
        with self._turn(), use_device(self.device):
            try:
                # New handles, since the model may assign to them and these may have to run again.
                copies = [x.to(self.device).copy() for x in inputs]
                with watch or nullcontext():
                    leaves, structure = _call(self._runnable, names, copies)
                self._check(leaves, inputs)
                return Outputs([_core.asarray(x, device="cpu") for x in leaves], structure)
            finally:
                # Left on the device, an error would be raised for the next batch.
                _core.synchronize(self.device)

    def trace(
        self, names: Names, inputs: list[Tensor], watches: list[Watch], max_rows: int
    ) -> str | None:
        """Trace it with a free batch, which changes nothing, and return why not to merge, if so.

        The watch of each trace is added to `watches`.
        """
        forms = []

        def traced(stand_ins: list[Tensor]) -> tuple[list[Tensor], list[str]]:
            watches.append(watch := self.watch())
            try:
                with watch:
                    leaves, structure = _call(self._function, names, [x.copy() for x in stand_ins])
            finally:
                # A traced tensor that was left in a cache would break the model's later calls.
                watch.undo()
            forms.append((structure, [x.ndim for x in leaves]))
            return [_core.asarray(x) for x in leaves], [f"output_{i}" for i in range(len(leaves))]

        recorder = _core.Recorder()
        remedy = "if no row affects another and it has no side effects, pass independent_rows=True"
        try:
            with self._turn(), use_device(self.device), keeping_sizes_free():
                axes: list[list[int | None]] = [[0, *[None] * (x.ndim - 1)] for x in inputs]
                like = [x.to(self.device) for x in inputs]
                # A size of 1 broadcasts, so it is traced only if the general graph refuses it.
                _, outputs = recorder.trace(like, [(BATCH, 2)], axes, traced)
                if not recorder.accepts([1]):
                    recorder.trace(like, [(BATCH, 1)], axes, traced)
            program = recorder.finish([f"input_{name}" for name in names], outputs, "tuple", [])
            reason = dependence(Signature(program), {}, max_rows)
        # It has just run on one such row, so any error comes of the trace or of the second row.
        except BaseException as error:
            return f"the model cannot be traced ({type(error).__name__}: {error}); {remedy}"
        if program.writes():
            return "the model writes state, or draws random numbers"
        if forms[0] != forms[-1]:
            return "what the model returns for one row has another form than for several"
        return reason and f"{reason}; {remedy}"

    def as_batch(self, name: int | str, example: object) -> Tensor:
        """Return a copy of one argument of an example, as a batch of one."""
        return _copy(example, self._dtype(name))[None]

    def as_example(self, outputs: Outputs) -> Any:
        """Return the result for a batch of one without its batch axis."""
        return _tree.unflatten(outputs.structure, [_only_row(x) for x in outputs.leaves])

    def _dtype(self, name: int | str) -> DType | None:
        return None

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
        self._runnable = jit(module)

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


class ProgramModel(Model):
    """An exported program, which says what it takes and gives."""

    has_python = False

    def __init__(self, program: Program) -> None:
        super().__init__(program, program.device)
        self.program, self.signature = program, Signature(program._core)
        self._have_rows = self.signature.outputs_of_rows()
        # The name of the input that each keyword and each position stands for.
        self._names = {key: name for at, name in enumerate(program.inputs) for key in (at, name)}

    def obstacle(self) -> str | None:
        """Return why no requests can be merged, even if the user vouches for their rows."""
        signature = self.signature
        if self.program.writes:
            return "the program writes state"
        if not signature.symbols:
            return "the program has a fixed batch"
        for kind, ports in (("input", signature.inputs), ("output", signature.outputs)):
            for name, shape in ports.items():
                if not signature.has_batch(shape) or signature.batch & {*shape[1:]}:
                    return f"the {kind} {name!r} does not have the batch on axis 0 alone"
        return None

    def has_other_free_sizes(self) -> bool:
        """Whether requests of several shapes are valid, each with an answer to `dependence`."""
        return len(self.signature.symbols) > len(self.signature.batch)

    def symbols(self, names: Names, inputs: list[Tensor]) -> dict[str, Linear] | None:
        """Return the free sizes of a request, or `None` if it is one that the program refuses."""
        given = zip(names, inputs, strict=True)
        symbols = self.signature.bind({self._names.get(key, ""): x.shape for key, x in given})
        return symbols if symbols is not None and self.signature.case(symbols) else None

    def dependence(self, symbols: Mapping[str, Linear], max_rows: int) -> str | None:
        """Return why rows with these free sizes must not be merged, if they must not."""
        return dependence(self.signature, symbols, max_rows)

    def goes_one_way(self, symbols: Mapping[str, Linear], max_rows: int) -> bool:
        """Whether all batches of 2 to `max_rows` such rows take the same graph."""
        general = self.signature.with_batch(symbols, ANY_BATCH)
        return isinstance(self.signature.case(general, range(2, max_rows + 1)), Case)

    def as_batch(self, name: int | str, example: object) -> Tensor:
        if name not in self._names:
            # The program names the mistake.
            return _copy(example, None)
        dtype = self.program.inputs[self._names[name]].dtype
        if dtype.kind in "iuf" and _is_plain(example) and _copy(example, None).dtype.kind == "i":
            copy = _core.asarray(example, dtype, device="cpu")
        else:
            copy = _copy(example, dtype if dtype.kind == "f" else None)
        return (
            copy[None]
            if self.signature.has_batch(self.signature.inputs[self._names[name]])
            else copy
        )

    def as_example(self, outputs: Outputs) -> Any:
        leaves = [
            _only_row(x) if has_rows and len(x) == 1 else x
            for x, has_rows in zip(outputs.leaves, self._have_rows, strict=True)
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
