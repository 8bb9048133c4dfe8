"""Inference of the wide benchmark's networks, beside ONNX Runtime.

Every side takes and gives NumPy arrays, or from C their bytes. The peer's file is from PyTorch's
exporter, and like ours has fixed sizes.
"""

import hashlib
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import burnish as bn
import from_c
from effort import Effort, on_cpu
from networks.network import Batch, Module, Network
from rows import Row
from timing import Absent, Side, compare
from trainers import our_network, their_network, weights_of

_HERE = Path(__file__).parent
CACHE = _HERE.parent / "build" / "onnx"

# Makes our side, from a model and its inputs.
Way = Callable[[Module, Batch], Side]


def under_jit(model: Module, inputs: Batch) -> Side:
    compiled = bn.jit(model)
    return on_cpu(lambda: np.asarray(compiled(*inputs)))


def from_a_program(model: Module, inputs: Batch) -> Side:
    with tempfile.TemporaryDirectory() as folder:
        program = bn.load_program(_export(model, inputs, folder))
    return on_cpu(lambda: np.asarray(program(*inputs)))


def through_c(model: Module, inputs: Batch) -> Side:
    with tempfile.TemporaryDirectory() as folder:
        path = _export(model, inputs, folder)
        ((_, shape),) = bn.load_program(path).outputs.values()
        return from_c.side(path, inputs, shape)


def _export(model: Module, inputs: Batch, folder: str) -> Path:
    bn.export(model, inputs, path := Path(folder) / "model.burnish", dynamic_batch=False)
    return path


def _trained(name: str, seed: int) -> Network:
    """A new batch norm changes nothing, and signals would fade before they reach the result."""
    network, rng = our_network(name, seed), np.random.default_rng(seed)
    ranges = {"running_mean": (-0.1, 0.1), "running_var": (0.15, 0.4)}
    for key, buffer in network.model.buffers().items():
        if bounds := ranges.get(key.rpartition(".")[2]):
            buffer.assign(rng.uniform(*bounds, buffer.shape).astype(np.float32))
    network.model.eval()
    return network


def _cases(name: str, network: Network) -> Iterator[tuple[str, Batch]]:
    for batch in (1, network.sizes[0]):
        inputs = network.batch((batch, *network.sizes[1:]))[:-1]
        yield f"{name} x{batch}", tuple(map(np.ascontiguousarray, inputs))


def _onnx_file(name: str, seed: int, network: Network, inputs: Batch) -> Path:
    """Exporting is slow, so a network's files are kept until its weights or its code change."""
    weights, digest = weights_of(network), hashlib.sha256(str(seed).encode())
    sources = sorted((_HERE / "networks").glob("*.py"))
    for part in (*map(Path.read_bytes, sources), *(w.tobytes() for w in weights.values())):
        digest.update(part)
    path = CACHE / name / digest.hexdigest()[:16] / f"{len(inputs[0])}.onnx"
    if not path.parent.exists():
        shutil.rmtree(CACHE / name, ignore_errors=True)
        path.parent.mkdir(parents=True)
    if not path.exists():
        import torch

        model, unfinished = their_network(name, seed, weights).model.eval(), path.with_suffix("")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, tuple(map(torch.from_numpy, inputs)), unfinished, dynamo=False)
        unfinished.rename(path)
    return path


def _peer(path: Path, inputs: Batch) -> Side:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = bn.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return Side(partial(session.run, None, feed), lambda _: None, lambda results: results[0])


def our_sides(name: str, seed: int, way: Way) -> dict[str, Side]:
    network = _trained(name, seed)
    return {label: way(network.model, inputs) for label, inputs in _cases(name, network)}


def calls(name: str, seed: int, effort: Effort, way: Way) -> list[list[Row]]:
    """Return a row for one example, and one for the batch of a training step."""
    network, rows = _trained(name, seed), []
    if not network.onnx:
        raise Absent("PyTorch cannot export it")
    for label, inputs in _cases(name, network):
        ours, theirs = way(network.model, inputs), None
        result = ours.result()
        if effort.with_peer:
            theirs = _peer(_onnx_file(name, seed, network, inputs), inputs)
            compare(result, theirs.result(), "float32")
        rows.append(effort.row(label, ours, theirs))
    return [rows]
