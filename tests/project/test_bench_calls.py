"""The benchmark of eager calls: that it covers every op, and compares like with like."""

import importlib
import json
import sys
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def calls(bench_scripts, monkeypatch):
    names = ("grid", "pair", "pairs", "scope", "__main__")
    modules = {name.strip("_"): importlib.import_module(f"calls.{name}") for name in names}
    monkeypatch.setattr(modules["grid"], "SETTLE_SECONDS", 0)
    threads = torch.get_num_threads()
    yield SimpleNamespace(**modules, measure=sys.modules["calls"].measure)
    torch.set_num_threads(threads)
    for name in [name for name in sys.modules if name.partition(".")[0] == "calls"]:
        del sys.modules[name]


@pytest.fixture
def untimed(calls, monkeypatch):
    """Gives the results of a run that only checks, of these pairs or of all."""
    monkeypatch.setattr(calls.grid, "_seconds", lambda statement, variables: 1.0)

    def run(*pairs, size="small", **options):
        if pairs:
            monkeypatch.setattr(calls.grid, "PAIRS", [calls.pair.Pair(*pair) for pair in pairs])
        return calls.grid.run(0, sizes=[size], **options)

    return run


def test_every_op_is_timed(calls):
    assert not calls.pairs.untimed(), "add a pair to bench/calls/pairs"


def test_an_op_without_a_pair_is_noticed(calls, monkeypatch):
    others = [pair for pair in calls.pairs.PAIRS if "topk" not in pair.ours]
    monkeypatch.setattr(calls.pairs, "PAIRS", others)
    assert calls.pairs.untimed() == {"topk"}


def test_both_sides_of_every_pair_compute_the_same(calls, untimed):
    results = untimed(dtypes=["float32"])
    assert not results.failures
    assert [case.call for case in results.cases] == [pair.name for pair in calls.pairs.PAIRS]


@pytest.mark.quick
@pytest.mark.parametrize(
    "pair",
    [
        ("bn.exp(x)", "torch.expm1(x)"),
        ("bn.sum(x, axis=0)", "torch.sum(x, 0, True)"),
        ("bn.argmax(x, axis=0)", "torch.argmin(x, 0)"),
        ("out += y", "out -= y"),
        ("x / 0", "x / 1"),
        ("bn.split(x, 2, axis=1)", "x[:, : c // 2]"),
        ("bn.random.normal(n)", "torch.rand(n)", list, True),
    ],
    ids=lambda pair: pair[0],
)
def test_sides_that_differ_are_not_timed(untimed, pair):
    results = untimed(pair, size="middling", dtypes=["float32"])
    assert (len(results.failures), results.cases) == (1, [])


def test_a_peer_that_overflows_in_16_bits_is_compared_in_32(untimed):
    overflowing = "torch.sum(positive) / n"
    pairs = [("bn.mean(positive)", overflowing), ("bn.max(positive)", overflowing)]
    results = untimed(*pairs, size="middling", dtypes=["float16"])
    assert ([case.call for case in results.cases], len(results.failures)) == (["mean(positive)"], 1)


def test_a_view_is_not_counted_against_a_copy(calls, untimed):
    pairs = [("x.T",), ("x.T", "x.T.contiguous()"), ("x + y",), ("out += y",)]
    cases = untimed(*pairs, dtypes=["float32"]).cases
    assert [case.lazy for case in cases] == [False, True, False, False]
    assert len(*calls.measure(0, sizes=["small"])) == 3


def test_a_call_is_timed_in_the_dtypes_and_layouts_that_bear_on_it(untimed):
    found = {}
    for case in untimed(("-x",), ("-v",), ("-ints",), ("bn.linalg.inv(square)",)).cases:
        found.setdefault(case.call, set()).add(f"{case.dtype} {case.layout[0]}")
    wide = {"float32 c", "float32 t", "float32 s", "float64 c"}
    assert found == {
        "-x": {*wide, "float16 c", "bfloat16 c"},
        "-v": {*wide, "float16 c", "bfloat16 c"} - {"float32 t"},
        "-ints": {"integer c", "integer t", "integer s"},
        "linalg.inv(square)": wide,
    }


def test_the_samples_of_successive_seeds_make_up_all_the_calls(calls, untimed):
    untimed(("-x",), ("x + y",), ("x * y",), dtypes=["float32"])
    samples = (calls.measure(seed, sizes=["small"], one_in=2)[0] for seed in (0, 1))
    names = [[row.name.partition(":")[0] for row in rows] for rows in samples]
    assert names == [["-x", "x * y"], ["x + y"]]


def test_a_layout_changes_the_strides_and_not_the_values(calls):
    scope, pair = calls.scope.Scope("small", "float32", 0), calls.pair.Pair("x + y")
    plain = scope.variables(pair, "torch", "contiguous")["x"]
    for layout in ("transposed", "sliced"):
        variables = scope.variables(pair, "torch", layout)
        assert torch.equal(variables["x"], plain)
        assert (variables["x"].is_contiguous(), variables["y"].is_contiguous()) == (False, True)


def test_the_command_prints_means_and_writes_every_case(calls, monkeypatch, capsys, tmp_path):
    file = tmp_path / "calls.json"
    options = ["^(exp|flip)\\(x[^+]*$", "--sizes", "small", "--dtypes", "float64", "--json", file]
    monkeypatch.setattr(sys, "argv", ["calls", *map(str, options)])
    assert calls.main.main() == 0
    cases = json.loads(file.read_text())["cases"]
    assert [case["call"] for case in cases] == ["exp(x)", "flip(x, axis=1)"]
    output = capsys.readouterr().out
    assert f"Mean of 1: {cases[0]['peer'] / cases[0]['ours']:.2f}" in output
    assert "the peer makes: `flip(x, axis=1)`" in output
