"""A program that has been read from a file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from burnish import _core
from burnish._base._arguments import listed
from burnish._core import Device, DType, Tensor
from burnish._errors import ArgumentError
from burnish._io._files import write_atomically
from burnish._io._serialize import as_path
from burnish.data._frames import is_frame
from burnish.nn._loading import IncompatibleKeys, load_into

_CPU = Device("cpu")


class Port(NamedTuple):
    """The type of an input or an output. A size that is free, or depends on one, is `None`."""

    dtype: DType
    shape: tuple[int | None, ...]


class Program:
    """An exported model or function, as `load_program` returns it.

    Call it with a tensor or an array for each of `inputs`, in order or by name. It returns a
    tensor, a tuple or a dict, as the exported function did. It compiles once for each set of
    sizes, and any thread may call it.
    """

    __module__ = "burnish"

    def __init__(self, _program: "_core.Program", /) -> None:
        if not isinstance(_program, _core.Program):
            raise TypeError("Program: use bn.load_program(path) to get one")
        self._core = _program
        self._inputs, self._outputs = (
            {name: Port(dtype, tuple(shape)) for name, dtype, shape in ports}
            for ports in (_program.inputs(), _program.outputs())
        )
        self._dtypes = [port.dtype for port in self._inputs.values()]
        self._returns = _program.returns()

    @property
    def inputs(self) -> dict[str, Port]:
        """The `(dtype, shape)` of each input, by name. A free size is `None`."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, Port]:
        """The `(dtype, shape)` of each output, by name."""
        return dict(self._outputs)

    @property
    def writes(self) -> tuple[str, ...]:
        """The names of the tensors that each call replaces, as a training step does."""
        return tuple(self._core.writes())

    @property
    def conditions(self) -> list[list[str]]:
        """What the free sizes have to satisfy: all the conditions of any one of these lists."""
        return self._core.conditions()

    @property
    def device(self) -> Device:
        """Where it runs."""
        return self._core.device()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            rest = list(self._inputs)[len(args) :]
            if kwargs.keys() != set(rest):
                reason = f"expected the inputs {listed(rest)} by name, got {listed(kwargs)}"
                raise ArgumentError("program", reason)
            args = (*args, *(kwargs[name] for name in rest))
        outputs = self._run(args)
        if self._returns == "tensor":
            return outputs[0]
        if self._returns == "dict":
            return dict(zip(self._outputs, outputs, strict=True))
        return tuple(outputs)

    def _run(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Take and give flat lists."""
        if len(inputs) == len(self._dtypes):
            inputs = [*map(_as_input, inputs, self._dtypes)]
        return self._core.run(inputs)

    def state_dict(self) -> dict[str, Tensor]:
        """Return snapshots of its weights, constants and state. A model's have their own names."""
        return dict(self._core.snapshot())

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Assign to its tensors, as a module's method of this name does."""
        return load_into(dict(self._core.handles()), state_dict, strict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a `.burnish` file, atomically, with its tensors as they are now."""
        write_atomically("save", as_path("save", path), self._core.save)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {shown(port)}" for name, port in ports.items())
            for ports in (self._inputs, self._outputs)
        )
        return f"Program({inputs} -> {outputs}, device={str(self.device)!r})"


def shown(port: Port) -> str:
    """Return a type as in `float32(?, 784)`."""
    sizes = ["?" if size is None else str(size) for size in port.shape]
    return f"{port.dtype.name}({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def _as_input(x: Any, dtype: DType) -> Tensor:
    """Python's numbers have no width, so they take the input's, unless that drops a fraction."""
    if isinstance(x, Tensor):
        return x
    if type(x) is np.ndarray:
        return _core.asarray(x, device=_CPU)
    if is_frame(x):
        reason = "it knows no column's name; pass frame[columns].to_numpy(), in the trained order"
        raise TypeError(f"program: expected a tensor or an array, since {reason}")
    tensor = _core.asarray(x, device="cpu")
    is_python = isinstance(x, int | float | list | tuple)
    if is_python and (dtype.kind in "fc" or (tensor.dtype.kind == "i" and dtype.kind in "iu")):
        return _core.asarray(x, dtype, device="cpu")
    return tensor


def load_program(path: str | os.PathLike[str], *, device: Device | str | None = None) -> Program:
    """Read a `.burnish` file that `export` wrote, for the default device or for `device`.

    The file is checked whole, and no code in it is run. One that is truncated, altered or newer
    than this release raises `FormatError`.

    >>> bn.export(lambda x: x.sum(axis=1), bn.ones((2, 3)), "sums.burnish")
    >>> bn.load_program("sums.burnish")(bn.ones((4, 3))).tolist()
    [3.0, 3.0, 3.0, 3.0]
    """
    return Program(_core.read_program(as_path("load_program", path), device))
