"""Making ONNX's protobuf of a built graph: what is kept, what is stored, and under which names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from burnish import _core
from burnish._export.onnx import dtypes, folding
from burnish._export.onnx.builder import ALIAS, Scope, Step, Value
from burnish._export.onnx.formulas import Size, atom

OPSET = 20
# The version of the format that came with that opset. A runtime refuses one that is newer than it.
_IR_VERSION = 9


def _reads(step: Step) -> Iterator[Value]:
    """Give what a step reads, and what the subgraphs in it give."""
    yield from (x for x in step.inputs if x is not None)
    for attribute in step.attributes.values():
        if isinstance(attribute, Scope):
            yield from attribute.outputs


def _is_small(x: Value) -> bool:
    return x.array is not None and x.array.size <= folding.SMALL


def _declared(size: Size | str) -> int | str | None:
    """A runtime takes sizes of one name to be equal, so a text that was cut short is no name."""
    if isinstance(size, int | str):
        return None if "…" in str(size) else size
    name = size.terms[-1][0][0] if len(size.terms) == 1 else None
    return name if isinstance(name, str) and size == atom(name) else None


class Model:
    """The `proto` of a graph. Each of `tensors` is an initializer that still lacks its data."""

    def __init__(self, onnx: Any, main: Scope) -> None:
        self._onnx = onnx
        self._names = {x: x.name for x in main.inputs}
        self._taken = {*self._names.values(), *main.output_names}
        self._counts: Counter[str] = Counter()
        self._uses: Counter[Value] = Counter()
        self._stored: dict[Value, None] = {}
        # How often a weight is read decides what is stored, and that decides what is read.
        self._mark(main, _is_small)
        self._live = self._mark(main, self._is_stored)

        graph = self._graph(main, "main")
        opsets = [onnx.helper.make_opsetid("", OPSET)]
        self.proto = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        self.proto.producer_name, self.proto.producer_version = "burnish", _core.__version__
        self.tensors: list[tuple[Any, dtypes.Array]] = []
        for x in self._stored:
            assert x.array is not None
            tensor = self.proto.graph.initializer.add(
                name=self._name(x), data_type=dtypes.CODES[x.dtype], dims=x.array.shape
            )
            self.tensors.append((tensor, x.array))

    def _is_stored(self, x: Value) -> bool:
        """A known value is stored, unless a large weight would then be in the file twice."""
        if x.array is None or x.step is None or _is_small(x):
            return x.array is not None
        large = [each for each in _reads(x.step) if not _is_small(each)]
        return all(self._uses[each] == 1 and self._is_stored(each) for each in large)

    def _mark(self, main: Scope, is_stored: Callable[[Value], bool]) -> set[Step]:
        """Return the steps that the outputs need, and note the uses and the stored values."""
        live: set[Step] = set()
        uses, stored, waiting = Counter[Value](), dict[Value, None](), list(main.outputs)
        while waiting:
            x = waiting.pop()
            uses[x] += 1
            if is_stored(x):
                stored[x] = None
            elif x.step is not None and x.step not in live:
                live.add(x.step)
                waiting.extend(_reads(x.step))
        self._uses, self._stored = uses, stored
        return live

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def _name(self, x: Value) -> str:
        if same := x.operands(ALIAS):
            return self._name(same[0])
        if x not in self._names:
            made = x.step.op.lower() if x.step else "value"
            self._names[x] = self._fresh(x.name or ("constant" if x in self._stored else made))
        return self._names[x]

    def _info(self, name: str, x: Value, shape: Sequence[Size | str] | None = None) -> Any:
        sizes = [*map(_declared, x.shape if shape is None else shape)]
        return self._onnx.helper.make_tensor_value_info(name, dtypes.CODES[x.dtype], sizes)

    def _node(
        self, op: str, inputs: list[str], outputs: list[str], name: str = "", **attributes: Any
    ) -> Any:
        name = self._fresh(name or op)
        return self._onnx.helper.make_node(op, inputs, outputs, name, **attributes)

    def _graph(self, scope: Scope, title: str) -> Any:
        steps = [step for step in scope.steps if step in self._live and step.op != ALIAS]
        made = {y for step in steps for y in step.outputs}
        names = scope.output_names or [self._fresh("result") for _ in scope.outputs]
        outputs = list(zip(names, scope.outputs, strict=True))
        for name, y in outputs:
            if y in made:
                self._names.setdefault(y, name)
        nodes = []
        for step in steps:
            attributes = {
                key: self._graph(value, self._fresh(key)) if isinstance(value, Scope) else value
                for key, value in step.attributes.items()
            }
            inputs = ["" if x is None else self._name(x) for x in step.inputs]
            results = [*map(self._name, step.outputs)]
            nodes.append(self._node(step.op, inputs, results, step.name, **attributes))
        # Each output has to be made in its own graph, and under its own name.
        for name, y in outputs:
            if self._name(y) != name:
                nodes.append(self._node("Identity", [self._name(y)], [name]))
        shapes: Sequence[Sequence[Size | str]] = scope.output_shapes or [
            y.shape for y in scope.outputs
        ]
        declared = [y for step in steps for y in step.outputs if y.is_declared]
        return self._onnx.helper.make_graph(
            nodes,
            title,
            [self._info(self._name(x), x) for x in scope.inputs],
            [self._info(name, y, shape) for (name, y), shape in zip(outputs, shapes, strict=True)],
            value_info=[self._info(self._name(y), y) for y in declared],
        )
