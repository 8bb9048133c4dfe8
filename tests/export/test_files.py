"""The format of program files, and what the reader refuses."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from export import mutations
from export.files import node, of_nodes, pack, sealed, unpack
from ops.compare import raises

TESTS = Path(__file__).parents[1]
FORMAT = (TESTS.parent / "docs" / "program-format.md").read_text("utf-8")
N, F32, I64 = {"batch": [0, 1]}, "float32", "int64"
CHECK = {"wraps": False, "name": "take", "refusal": None}
WINDOW = {"size": [3], "stride": [1], "dilation": [1], "padding": [0]}


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "given.burnish").write_bytes(data)
        return bn.load_program(tmp_path / "given.burnish")

    return load


@pytest.fixture
def good(tmp_path):
    bn.export(nn.Linear(3, 2), bn.ones((2, 3)), tmp_path / "good.burnish")
    return (tmp_path / "good.burnish").read_bytes()


def test_a_file_of_version_1_runs():
    """It holds `calls += 1; return {"scores": tanh(x @ weight).cumsum(1), "mean": x.mean(0)}`."""
    program = bn.load_program(TESTS / "formats" / "program-v1.burnish")
    assert program.inputs == {"x": (bn.float32, (None, 3))}
    for batch in (1, 6):
        x = np.linspace(-1, 1, 3 * batch, dtype=np.float32).reshape(batch, 3)
        result, weight = program(x), np.arange(6).reshape(3, 2) / 4
        np.testing.assert_allclose(result["scores"], np.tanh(x @ weight).cumsum(1), atol=1e-6)
        np.testing.assert_allclose(result["mean"], x.mean(0), atol=1e-6)
    assert program.state_dict()["calls"].item() == 5 + 2


def test_a_file_that_follows_the_documentation_runs(load):
    description = of_nodes(
        [(F32, [N, 2])],
        node("tensor", [], F32, [2, 1], name="w"),
        node("matmul", [0, 1], F32, [N, 1], tf32=False),
        node("fill", [], F32, [N, 1], value={"batch": [0, 4], "power": -0.5}),
        node("binary", [2, 3], F32, [N, 1], function="mul"),
    )
    program = load(pack(description, {"w": np.array([[1], [10]], np.float32)}))
    assert program([[2, 1]] * 4).tolist() == [[3.0]] * 4


@pytest.mark.parametrize(("op", "count"), [("unary", 1), ("binary", 2)])
def test_each_documented_function_is_read(load, op, count):
    (row,) = [line for line in FORMAT.splitlines() if line.startswith(f"| `{op}` |")]
    names = " ".join(row.split("|")[3].split("`")[1::2]).split()
    assert len(names) > 15
    for name in names:
        dtype = "uint64" if name in ("not", "and", "or", "xor", "shl", "shr", "philox") else F32
        result = "bool" if name in ("eq", "ne", "lt", "le") else dtype
        made = node(op, [0] * count, result, [1], function=name)
        assert load(pack(of_nodes([(dtype, [1])], made), {}))([1]).dtype.name == result


def test_any_changed_bit_and_any_cut_is_refused(load, good):
    for at in range(len(good)):
        flipped = good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :]
        for data in (flipped, good[:at]):
            with raises(bn.FormatError, "load_program", ["given.burnish"]):
                load(data)


def test_other_files_are_named(load, good, tmp_path):
    bn.save(tmp_path / "weights", nn.Linear(2, 2))
    bn.export(nn.Linear(2, 2), bn.ones((1, 2)), tmp_path / "m.onnx")
    for data, mentions in [
        (sealed(good[16:], version=2), ["version 2", "upgrade"]),
        (good[:-1], ["truncated"]),
        (good + b"\n", ["bytes"]),
        (b"", ["empty"]),
        (gzip.compress(good), ["compressed"]),
        (b"version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
        ((tmp_path / "weights").read_bytes(), ["bn.load"]),
        ((tmp_path / "m.onnx").read_bytes(), ["ONNX"]),
        (sealed((2**62).to_bytes(8, "little") + b"{}"), ["header"]),
        (sealed((tmp_path / "weights").read_bytes()), ["damaged"]),
    ]:
        with raises(bn.FormatError, "load_program", mentions):
            load(data)
    for path in (tmp_path / "absent", tmp_path):
        with raises(bn.FileError, "load_program", [str(path)]):
            bn.load_program(path)


def _deep(levels):
    body = {"nodes": [node("input", [], F32, [], index=0)], "outputs": [0]}
    for _ in range(levels):
        nodes = [node("call", [0], "bool", [], body=body), node("result", [1], F32, [], index=0)]
        body = {"nodes": [body["nodes"][0], *nodes], "outputs": [2]}
    return body["nodes"][1:]


V4, X = (F32, [4]), (F32, [1, 1, 4])
FORGED = {
    "a longer operand": ([V4, (F32, [3])], node("binary", [0, 1], *V4, function="add")),
    "a wider operand": ([V4], node("unary", [0], "float64", [4], function="exp")),
    "a slice past the end": ([V4], node("slice", [0], F32, [2], starts=[3], steps=[1])),
    "a slice before the start": ([V4], node("slice", [0], F32, [3], starts=[1], steps=[-1])),
    "a step that wraps": ([V4], node("slice", [0], F32, [3], starts=[0], steps=[-(2**63)])),
    "an update past the end": ([V4, V4], node("update", [0, 1], *V4, starts=[1], steps=[1])),
    "a larger reshape": ([V4], node("reshape", [0], F32, [5])),
    "a size that wraps": ([V4], node("reshape", [0], F32, [2**62 + 1, 4])),
    "an axis twice": ([(F32, [2, 2])], node("permute", [0], F32, [2, 2], axes=[0, 0])),
    "a wider bitcast": ([V4], node("bitcast", [0], "float64", [4])),
    "a short concat": ([V4, V4], node("concat", [0, 1], F32, [7], axis=0)),
    "narrow indices": ([V4, ("int8", [4])], node("gather", [0, 1], *V4, axis=0, check=CHECK)),
    "unequal depths": ([(F32, [2, 3])] * 2, node("matmul", [0, 1], F32, [2, 3], tf32=False)),
    "a short block": ([("uint8", [33])], node("dequantize", [0], F32, [32], scheme="q8_0")),
    "a long pool": ([X], node("pool", [0], *X, kind="sum", window=WINDOW)),
    "a small weight": (
        [X, (F32, [1, 1, 2])],
        node("conv", [0, 1], F32, [1, 1, 2], kind="forward", window=WINDOW, groups=1, tf32=False),
    ),
    "endless planning": (
        [(F32, [1, 1, 1, 1]), (F32, [1, 1, 2**15, 2**15])],
        node(
            *("conv", [0, 1], F32, [1, 1, 2**15, 2**15]),
            window=dict(size=[2**15] * 2, stride=[2**15] * 2, dilation=[1, 1], padding=[0, 0]),
            **{"kind": "input_grad", "groups": 1, "tf32": False},
        ),
    ),
    "a later node": ([V4], node("cast", [1], *V4)),
    "a missing tensor": ([], node("tensor", [], *V4, name="nowhere")),
    "a fraction in an integer": ([], node("fill", [], I64, [4], value=0.5)),
    "an unknown operation": ([V4], node("system", [0], *V4)),
    "endless nesting": ([(F32, [])], *_deep(60)),
}


@pytest.mark.parametrize("name", FORGED)
def test_a_sealed_file_with_a_false_claim_is_refused(load, name):
    with raises(bn.FormatError, "load_program", ["damaged"]):
        load(pack(of_nodes(*FORGED[name]), {}))


def test_a_tensor_has_to_be_what_the_graph_says(load, good):
    description, tensors = unpack(good)
    for weight in (tensors["weight"][:1], tensors["weight"].astype(np.float16)):
        with raises(bn.FormatError, "load_program", ["should give float32(2, 3)"]):
            load(pack(description, tensors | {"weight": weight}))


def test_a_claim_that_is_false_only_for_a_large_batch_raises_at_that_call(load):
    part = node("slice", [1], F32, [N], starts=[0], steps=[1])
    program = load(pack(of_nodes([(F32, [N]), V4], part), {}))
    assert program(bn.ones(3), bn.arange(4.0)).tolist() == [0, 1, 2]
    with raises(bn.ShapeError, "program", ["a batch of 5"]):
        program(bn.ones(5), bn.arange(4.0))


def test_limits_of_attention_are_kept_within_the_keys(load, device):
    types = [(F32, [1, 2, 1]), (F32, [1, 3, 1]), (F32, [1, 3, 1]), (I64, [1, 2, 1])]
    attention = node("attention", [0, 1, 2, 3], *types[0], part="output", scale=1.0, tf32=False)
    program, values = load(pack(of_nodes(types, attention), {})), [[[1], [2], [6]]]
    assert program([[[0], [0]]], values, values, [[[-5], [2**40]]]).tolist() == [[[0], [3]]]


def test_a_huge_result_costs_nothing_to_load_and_raises_when_run(load):
    ones = node("fill", [], F32, [2**25, 1], value=1)
    row = node("reshape", [0], F32, [1, 2**25])
    product = node("matmul", [0, 1], F32, [2**25, 2**25], tf32=False)
    program = load(pack(of_nodes([], ones, row, product), {}))
    with raises(bn.OutOfMemory, "program"):
        program()


def test_the_fuzzer_starts_from_every_operation(tmp_path):
    table = FORMAT.split("## Graphs")[1]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    documented = {name.strip("` ") for cell in cells for name in cell.split(",")} - {"op", "while"}
    trees = [description for description, _ in mutations.seeds(tmp_path)]
    held = {holder[key] for holder, key in mutations.places(trees) if key == "op"}
    assert held == documented | {"result"}


@pytest.mark.slow
def test_changed_files_are_refused_or_run_safely(tmp_path):
    command = [sys.executable, "-m", "export.mutations", "0", "2500", tmp_path]
    outcomes = json.loads(subprocess.check_output(command, cwd=TESTS, timeout=600))
    assert outcomes["refused"] > 500 and outcomes["ran"] > 250
