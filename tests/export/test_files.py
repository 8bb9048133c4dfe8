"""The format of program files, and what the reader refuses."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import torch

import burnish as bn
from burnish import nn
from burnish._export.inspection import describe
from export import mutations
from export.files import FUNCTIONS, RELATIONS, node, of_nodes, pack, sealed, unpack
from export.values import close, floats
from ops.compare import raises

TESTS = Path(__file__).parents[1]
FORMAT = (TESTS.parent / "docs" / "program-format.md").read_text("utf-8")
N, F32, I64 = {"size": 0}, "float32", "int64"
RULE = {"op": "take", "wraps": False, "refusal": None}
EXACT = {"precision": "highest"}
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


def test_kernels_and_loops_of_version_1_run_and_are_saved_as_version_2(tmp_path):
    def expected(x):
        x = torch.tensor(x, requires_grad=True)
        weight = torch.arange(4.0).reshape(2, 1, 2) / 4 - 0.3
        y = torch.max_pool1d(torch.conv1d(x[:, None], weight), 2)[:, None]
        torch.nn.functional.scaled_dot_product_attention(y, y, y).sum().backward()
        gradient, x, total = x.grad, x.detach(), x[-1].detach()
        for row in x:
            total = total * 0.5 + row
        return gradient, total / len(x) ** 0.5, torch.fft.fft(x), x[:, 1:].reshape(-1, 2, 2).det()

    old = bn.load_program(TESTS / "formats" / "program-v1-kernels.burnish")
    old.save(tmp_path / "new.burnish")
    assert (tmp_path / "new.burnish").read_bytes()[8:12] == (2).to_bytes(4, "little")
    for program in (old, bn.load_program(tmp_path / "new.burnish")):
        for x in (floats(1, 5), floats(6, 5)):
            for pair in zip(program(x), expected(x), strict=True):
                close(*pair)


def test_a_file_of_version_2_runs():
    """It has two free sizes, a composite, a condition, state, and a case for a batch of 1."""
    program = bn.load_program(TESTS / "formats" / "program-v2.burnish")
    assert program.inputs == {"x": (bn.float32, (None, None, 3))}
    for batch, length in [(1, 1), (1, 7), (6, 1), (3, 100)]:
        x, weight = floats(batch, length, 3), np.arange(6).reshape(3, 2) / 4
        scores = scipy.special.softmax(x[:, ::2] @ weight, axis=-1) / length**0.5
        close(program(x)["scores"], scores if batch > 1 else -scores)
    with raises(bn.ShapeError, "program", ["length <= 100"]):
        program(floats(2, 101, 3))
    assert program.state_dict()["calls"].item() == 5 + 4


def test_the_documented_example_runs(load):
    description = json.loads(FORMAT.split("```json")[1].split("```")[0])
    program = load(pack(description, {"w": np.array([[1], [10]], np.float32)}))
    assert program([[2, 1]] * 4).tolist() == [[6.0]] * 4
    with raises(bn.ShapeError, "program", ["batch <= 512"]):
        program(bn.ones((513, 2)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_of_sizes_is_pythons(load, name):
    assert f"`{name}`" in FORMAT.split("## Sizes")[1].split("## Graphs")[0]
    fill = node({"fill": {"size": 2}}, [], "float64", [])
    first = ["sub", N, 9] if name != "sqrt" else ["add", N, 9]
    description = of_nodes([(F32, [N])], fill, steps=[first, [name, {"size": 1}, 4]])
    operand = FUNCTIONS[first[0]](3, 9)
    assert load(pack(description, {}))(bn.ones(3)).item() == FUNCTIONS[name](operand, 4)


def test_a_call_takes_the_first_case_whose_conditions_hold(load):
    def giving(number, *condition):
        fill = node({"fill": number}, [], I64, [])
        return of_nodes([(F32, [N])], fill, conditions=[condition])

    conditions = [(N, 2), (N, 3), (1, N), (N, 3)]
    each = [giving(at, a, RELATIONS[at], b) for at, (a, b) in enumerate(conditions)]
    program = load(pack(each[0] | {"cases": [it["cases"][0] for it in each]}, {}))
    assert program.conditions == [["n == 2"], ["n != 3"], ["n > 1"], ["n <= 3"]]
    assert [program(bn.ones(n)).item() for n in (1, 2, 3)] == [1, 0, 2]


@pytest.mark.parametrize(("op", "count"), [("unary", 1), ("binary", 2)])
def test_each_documented_function_is_read(load, op, count):
    (row,) = [line for line in FORMAT.splitlines() if line.startswith(f"| `{op}` |")]
    names = " ".join(row.split("|")[3].split("`")[1::2]).split()
    assert len(names) > 15
    for name in names:
        dtype = "uint64" if name in ("not", "and", "or", "xor", "shl", "shr", "philox") else F32
        result = "bool" if name in ("eq", "ne", "lt", "le") else dtype
        made = node({op: name}, [0] * count, result, [1])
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
        (sealed(good[16:], version=3), ["version 3", "upgrade"]),
        (sealed(good[16:], version=1), ["damaged"]),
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
    body = {"nodes": [node({"input": 0}, [], F32, [])], "outputs": [0]}
    for _ in range(levels):
        nodes = [node("call", [0], "bool", [], body=body), node({"result": 0}, [1], F32, [])]
        body = {"nodes": [body["nodes"][0], *nodes], "outputs": [2]}
    return body["nodes"][1:]


V4, X = (F32, [4]), (F32, [1, 1, 4])
IDENTITY = {"nodes": [node({"input": 0}, [], *V4)], "outputs": [0]}
FORGED = {
    "a longer operand": ([V4, (F32, [3])], node({"binary": "add"}, [0, 1], *V4)),
    "a wider operand": ([V4], node({"unary": "exp"}, [0], "float64", [4])),
    "a slice past the end": ([V4], node("slice", [0], F32, [2], starts=[3], steps=[1])),
    "a slice before the start": ([V4], node("slice", [0], F32, [3], starts=[1], steps=[-1])),
    "a step that wraps": ([V4], node("slice", [0], F32, [3], starts=[0], steps=[-(2**63)])),
    "an update past the end": ([V4, V4], node("update", [0, 1], *V4, starts=[1], steps=[1])),
    "a larger reshape": ([V4], node("reshape", [0], F32, [5])),
    "a size that wraps": ([V4], node("reshape", [0], F32, [2**62 + 1, 4])),
    "an axis twice": ([(F32, [2, 2])], node({"permute": [0, 0]}, [0], F32, [2, 2])),
    "a wider bitcast": ([V4], node("bitcast", [0], "float64", [4])),
    "a short concat": ([V4, V4], node("concat", [0, 1], F32, [7], axis=0)),
    "narrow indices": ([V4, ("int8", [4])], node("gather", [0, 1], *V4, axis=0, rule=RULE)),
    "unequal depths": ([(F32, [2, 3])] * 2, node("matmul", [0, 1], F32, [2, 3], **EXACT)),
    "a short block": ([("uint8", [33])], node("dequantize", [0], F32, [32], scheme="q8_0")),
    "a long pool": ([X], node("pool", [0], *X, kind="sum", window=WINDOW)),
    "a small weight": (
        [X, (F32, [1, 1, 2])],
        node("conv", [0, 1], F32, [1, 1, 2], kind="forward", window=WINDOW, **EXACT),
    ),
    "endless planning": (
        [(F32, [1, 1, 1, 1]), (F32, [1, 1, 2**15, 2**15])],
        node(
            *("conv", [0, 1], F32, [1, 1, 2**15, 2**15]),
            window=dict(size=[2**15] * 2, stride=[2**15] * 2, dilation=[1, 1], padding=[0, 0]),
            **{"kind": "input_grad", **EXACT},
        ),
    ),
    "a later node": ([V4], node("cast", [1], *V4)),
    "a missing tensor": ([], node({"tensor": "nowhere"}, [], *V4)),
    "a fraction in an integer": ([], node({"fill": 0.5}, [], I64, [4])),
    "an unknown operation": ([V4], node("system", [0], *V4)),
    "a negative size": ([], node({"fill": 1}, [], F32, [-1]), node({"fill": 1}, [], *V4)),
    "an undefined size": ([], node({"fill": 1}, [], F32, [N])),
    "a composite that lies": (
        [V4],
        node("composite", [0], "bool", [], name="softmax", attributes={}, body=IDENTITY),
        node({"result": 0}, [1], F32, [5]),
    ),
    "a result too many": (
        [V4],
        node("call", [0], "bool", [], body=IDENTITY),
        node({"result": 1}, [1], *V4),
    ),
    "a scan past the end": (
        [(F32, [3, 4])],
        node(
            "scan", [0], "bool", [], body=IDENTITY, carries=0, sequences=1, length=5, reverse=False
        ),
        node({"result": 0}, [1], F32, [5, 4]),
    ),
    "endless nesting": ([(F32, [])], *_deep(60)),
}


@pytest.mark.parametrize("name", FORGED)
def test_a_sealed_file_with_a_false_claim_is_refused(load, name):
    with raises(bn.FormatError, "load_program", ["damaged"]) as caught:
        load(pack(of_nodes(*FORGED[name]), {}))
    # The others must get past the parser, or they would test no rule.
    assert ("node " in caught.value.reason) != (name in ("an unknown operation", "endless nesting"))


@pytest.mark.parametrize(
    ("sizes", "example", "mentions"),
    [
        ({"steps": [["add", {"size": 1}, 1]]}, [2], "does not come before"),
        ({"conditions": [[{"size": 2}, "eq", 1]]}, [2], "does not come before"),
        ({"steps": [["exec", N, 1]]}, [2], "exec"),
        ({"steps": [["div", N, 1]]}, [2], "no integer"),
        ({"steps": [["floor_div", N, 0]]}, [2], "not defined"),
        ({"steps": [["sub", N, 3]]}, [2], "negative"),
        ({"steps": [["mul", N, 2**61]]}, [2], "overflows"),
        ({"conditions": [[N, "lt", 2]]}, [2], "breaks its own conditions"),
        ({"symbols": ["m"]}, [2], "other free sizes"),
        ({}, [], "other free sizes"),
        ({}, [0], "other free sizes"),
    ],
)
def test_false_sizes_are_refused(load, sizes, example, mentions):
    ones = node({"fill": 1}, [], F32, [{"size": 1}])
    description = of_nodes([(F32, [N])], ones, steps=[["add", N, 1]])
    assert load(pack(description, {}))(bn.ones(2)).shape == (3,)
    description["cases"][0]["sizes"] |= sizes
    description["cases"][0]["example"] = example
    with raises(bn.FormatError, "load_program", [mentions]):
        load(pack(description, {}))


def test_each_case_is_checked_before_any_runs(load):
    good, bad = (of_nodes([V4], node("reshape", [0], F32, [n])) for n in (4, 5))
    for cases in ([], good["cases"] + bad["cases"]):
        with raises(bn.FormatError, "load_program", ["damaged"]):
            load(pack(good | {"cases": cases}, {}))


@pytest.mark.parametrize(
    ("step", "mentions"),
    [
        (["sub", 3, N], "negative"),
        (["mul", N, 2**60], "overflows"),
        (["floor_div", 4, {"size": 1}], "not defined"),
    ],
)
def test_a_size_with_no_value_raises_at_that_call(load, step, mentions):
    steps = [["sub", 5, N], step, ["min", {"size": 2}, 1]]
    ones = node({"fill": 1}, [], F32, [{"size": 3}])
    program = load(pack(of_nodes([(F32, [N])], ones, steps=steps), {}))
    assert program(bn.ones(2)).tolist() == [1]
    with raises(bn.ShapeError, "program", ["n = 5", mentions]):
        program(bn.ones(5))


def test_too_many_cases_are_refused(load):
    description = of_nodes([V4], node("reshape", [0], F32, [4]))
    with raises(bn.FormatError, "load_program", ["257 cases", "256"]):
        load(pack(description | {"cases": description["cases"] * 257}, {}))


def test_a_long_name_is_cut_short_in_each_condition(load):
    text = json.dumps(of_nodes([(F32, [N])], conditions=[[N, "lt", 9]]))
    program = load(pack(json.loads(text.replace('"n"', f'"{"n" * 50_000}"')), {}))
    assert program.conditions == [[f"{'n' * 200} < 9"]]


def test_inspect_keeps_a_files_text_short_and_plain(load, tmp_path):
    steps = [["max", {"size": at}, {"size": at}] for at in range(200)]
    description = of_nodes([(F32, [N])], steps=steps, conditions=[[{"size": 200}, "lt", 9]])
    load(pack(json.loads(json.dumps(description).replace('"n"', '"\\u001b[2J"')), {}))
    text = describe(str(tmp_path / "given.burnish"), tensors=True)
    assert "free sizes: \\x1b[2J" in text and "\x1b" not in text and len(text) < 2000


def test_a_tensor_has_to_be_what_the_graph_says(load, good):
    description, tensors = unpack(good)
    for weight in (tensors["weight"][:1], tensors["weight"].astype(np.float16)):
        with raises(bn.FormatError, "load_program", ["should give float32(2, 3)"]):
            load(pack(description, tensors | {"weight": weight}))


def test_a_claim_that_is_false_only_for_a_large_batch_raises_at_that_call(load):
    part = node("slice", [1], F32, [N], starts=[0], steps=[1])
    program = load(pack(of_nodes([(F32, [N]), V4], part), {}))
    assert program(bn.ones(3), bn.arange(4.0)).tolist() == [0, 1, 2]
    with raises(bn.ShapeError, "program", ["n = 5"]):
        program(bn.ones(5), bn.arange(4.0))


def test_limits_of_attention_are_kept_within_the_keys(load, device):
    types = [(F32, [1, 2, 1]), (F32, [1, 3, 1]), (F32, [1, 3, 1]), (I64, [1, 2, 1])]
    attention = node("attention", [0, 1, 2, 3], "bool", [], scale=1.0, **EXACT)
    output = node({"result": 0}, [4], *types[0])
    program, values = load(pack(of_nodes(types, attention, output), {})), [[[1], [2], [6]]]
    assert program([[[0], [0]]], values, values, [[[-5], [2**40]]]).tolist() == [[[0], [3]]]


def test_a_huge_result_costs_nothing_to_load_and_raises_when_run(load):
    ones = node({"fill": 1}, [], F32, [2**25, 1])
    row = node("reshape", [0], F32, [1, 2**25])
    product = node("matmul", [0, 1], F32, [2**25, 2**25], **EXACT)
    program = load(pack(of_nodes([], ones, row, product), {}))
    with raises(bn.OutOfMemory, "program"):
        program()


def test_the_fuzzer_starts_from_every_operation(tmp_path):
    table = FORMAT.split("## Graphs")[1].split("## Version 1")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    documented = {name.strip("` ") for cell in cells for name in cell.split(",")} - {"op", "while"}
    trees = [description for description, _ in mutations.seeds(tmp_path)]
    ops = [each["op"] for graph in mutations.graphs(trees) for each in graph["nodes"]]
    assert {op if isinstance(op, str) else next(iter(op)) for op in ops} == documented


@pytest.mark.slow
def test_changed_files_are_refused_or_run_safely(tmp_path):
    command = [sys.executable, "-m", "export.mutations", "0", "2500", tmp_path]
    outcomes = json.loads(subprocess.check_output(command, cwd=TESTS, timeout=600))
    assert outcomes["refused"] > 500 and outcomes["ran"] > 250
    assert outcomes["version 1 refused"] > 100 and outcomes["version 1 ran"] > 10
