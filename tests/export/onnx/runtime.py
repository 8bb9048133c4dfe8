"""Exporting a function, and comparing what ONNX Runtime makes of it with what Python does."""

import collections

import numpy as np
import onnx
import onnxruntime

import burnish as bn
from nn.twins import ROUNDINGS, flat

EXPORTED_BATCH, OTHER_BATCHES = 4, (1, 7)


class Exported:
    """A checked ONNX file. A call gives the list of its outputs."""

    def __init__(self, function, examples, folder, **options):
        self.path = str(folder / "model.onnx")
        bn.export(function, tuple(examples), self.path, **options)
        onnx.checker.check_model(self.path, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(self.path, settings, ["CPUExecutionProvider"])

    def __call__(self, *arrays):
        names = [given.name for given in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))

    @property
    def graph(self):
        return onnx.load(self.path).graph

    @property
    def operators(self):
        return collections.Counter(node.op_type for node in self.graph.node)


def in_python(function, arrays):
    return [np.asarray(y) for y in flat(function(*map(bn.asarray, arrays)))]


def assert_same(got, expected, roundings=ROUNDINGS):
    """Floats may be off by so many roundings of the largest finite one, and nothing else at all."""
    assert len(got) == len(expected)
    for y, wanted in zip(map(np.asarray, got), expected, strict=True):
        allowed = 0
        if wanted.dtype.kind == "f":
            size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            allowed = roundings * float(np.finfo(wanted.dtype).eps) * float(size)
        compare = np.testing.assert_allclose if allowed else np.testing.assert_array_equal
        compare(y, wanted, strict=True, **({"rtol": 0, "atol": allowed} if allowed else {}))


def check_batches(function, draw, folder, *, program=False, roundings=ROUNDINGS):
    """Export for one batch size, and compare at others. `draw(n)` gives the inputs for `n`.

    With `program`, the `.burnish` file has to agree too.
    """
    exported = Exported(function, draw(EXPORTED_BATCH), folder)
    forms = [exported]
    if program:
        bn.export(function, tuple(draw(EXPORTED_BATCH)), folder / "model.burnish")
        forms.append(bn.load_program(folder / "model.burnish"))
    for size in OTHER_BATCHES:
        arrays = draw(size)
        expected = in_python(function, arrays)
        for form in forms:
            assert_same(flat(form(*arrays)), expected, roundings)
    return exported


def normal(*shapes, dtype=np.float32):
    """Return a `draw` of normal numbers, with a batch axis before each of `shapes`."""
    rng = np.random.default_rng(0)
    return lambda size: [rng.normal(size=(size, *shape)).astype(dtype) for shape in shapes]
