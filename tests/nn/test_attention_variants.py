"""Attention's window, soft cap and dropout, against the formula in PyTorch's float64."""

import re

import numpy as np
import pytest
import torch

import burnish as bn
from burnish.nn.functional import scaled_dot_product_attention as attend
from counted import Counted
from cpu.common import thread_count
from nn.test_attention_kernels import SIZES, assert_close, draw, with_gradients
from ops.compare import raises

SMALL = (4, 2, 6, 6, 3, 2)


def formula(q, k, v, seen, softcap=None, bias=0.0, factors=1.0):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    seen, bias, factors = map(torch.tensor, (seen, bias, factors))
    is_blind = ~seen.any(-1, keepdim=True)
    scores = (scores + bias).masked_fill(~seen, -torch.inf).masked_fill(is_blind, 0)
    return (scores.softmax(-1).masked_fill(is_blind, 0) * factors) @ v


def expected(arrays, *how, **more):
    *inputs, g = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays)
    y = formula(*inputs, *how, **more)
    return [x.detach().numpy() for x in (y, *torch.autograd.grad(y, inputs, g))]


def visible(sizes, window=None, is_causal=False, q_offset=0, kv_lengths=None, softcap=None):
    queries, keys = sizes[2:4]
    rows, columns = np.ogrid[:queries, :keys]
    behind = rows + np.reshape(q_offset, (-1, 1, 1, 1)) - columns
    seen = columns < np.reshape(keys if kv_lengths is None else kv_lengths, (-1, 1, 1, 1))
    return seen & (np.abs(behind) < (window or np.inf)) & ((behind >= 0) | (not is_causal))


def check(sizes, run=with_gradients, dtype="float32", **options):
    arrays = draw(sizes, dtype)
    wanted = expected(arrays, visible(sizes, **options), options.get("softcap"))
    assert_close(run(*map(bn.asarray, arrays), **options), wanted)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("window", [1, 2, 17, 270, 2**62])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_windows(sizes, window, is_causal):
    queries, keys = sizes[2:4]
    # The first example's first queries, and the last of the second, may see nothing.
    places = {"q_offset": np.array([-3, keys - queries]), "kv_lengths": [keys, keys - keys // 10]}
    check(sizes, window=window, is_causal=is_causal, **places)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("softcap", [0.3, 5, 1e6])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_soft_caps(sizes, softcap, dtype):
    check(sizes, dtype=dtype, softcap=softcap)


def test_both_on_each_device(device):
    options = {"window": 40, "softcap": 1.5, "is_causal": True, "q_offset": np.array([20, 463])}
    check(SIZES[3], bn.jit(with_gradients), kv_lengths=np.array([530, 500]), **options)
    check(SMALL, window=2)


@pytest.mark.parametrize("offset", [-(2**63), -600, 600, 2**63 - 1])
def test_a_window_far_from_the_keys_gives_zeros(offset):
    results = with_gradients(*map(bn.asarray, draw(SIZES[3])), window=9, q_offset=offset)
    assert not any(x.any() for x in results)


def test_a_cap_bounds_scores_of_any_size():
    q, k, v, g = draw(SIZES[3])
    arrays = [np.sign(q) * 2.0**30, np.sign(k) * 2.0**30, v, g]
    got = with_gradients(*map(bn.asarray, arrays), softcap=2)
    assert_close(got, expected(arrays, visible(SIZES[3]), 2))


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize("shape", [(2, 3, 67, 530), (2, 1, 1, 530), (67, 1)], ids=str)
@pytest.mark.parametrize("order", ["rows", "columns"])
def test_a_mask_comes_after_the_cap_and_within_the_window(order, shape, kind):
    arrays, rng = draw(SIZES[3]), np.random.default_rng(0)
    allowed = rng.random(shape) < 0.7
    bias = 3 * rng.standard_normal(shape).astype(np.float32) * (kind == "float")
    mask = allowed if kind == "bool" else np.where(allowed, bias, np.float32(-np.inf))
    mask = bn.asarray(mask) if order == "rows" else bn.asarray(mask.swapaxes(-1, -2).copy()).mT
    options = {"window": 150, "q_offset": 300, "softcap": 0.8}
    got = with_gradients(*map(bn.asarray, arrays), attn_mask=mask, **options)
    assert_close(got, expected(arrays, allowed & visible(SIZES[3], **options), 0.8, bias))


def test_a_key_that_is_not_finite_spoils_just_the_queries_whose_window_holds_it():
    q, k, v, _ = draw(SIZES[2])
    k[0, 1, 20, 0] = np.nan
    spoilt = np.zeros((2, 2, 64, 64), bool)
    spoilt[0, 1, 20:25] = True
    y = attend(q, k, v, is_causal=True, window=5, softcap=3)
    np.testing.assert_array_equal(np.isnan(y.numpy()), spoilt)


def test_second_derivatives():
    arrays, options = draw(SMALL, "float64"), {"window": 3, "softcap": 0.7}

    def penalty(*inputs):
        return sum((x * x).sum() for x in with_gradients(*inputs, **options))

    inputs = q, k, v, g = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = formula(q, k, v, visible(SMALL, **options), 0.7)
    firsts = torch.autograd.grad(y, (q, k, v), g, create_graph=True)
    seconds = torch.autograd.grad(sum((x * x).sum() for x in (y, *firsts)), inputs)
    gradient = bn.grad(penalty, argnums=(0, 1, 2, 3))
    for f in (gradient, bn.jit(gradient)):
        assert_close(f(*map(bn.asarray, arrays)), [x.numpy() for x in seconds])


def test_vmap():
    arrays, offsets, options = draw(SMALL), np.array([0, 2]), {"window": 2, "softcap": 0.7}
    mapped = bn.vmap(lambda offset, *x: with_gradients(*x, q_offset=offset, **options))
    seen = visible(SMALL, q_offset=offsets, **options)
    assert_close(mapped(*map(bn.asarray, [offsets, *arrays])), expected(arrays, seen, 0.7))


@pytest.mark.parametrize(
    "options",
    [{"window": 3}, {"window": 3, "is_causal": True, "softcap": 0.7}, {"softcap": 0.7}],
    ids=str,
)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_files_with_a_free_length(has_gradients, options, tmp_path):
    # Other tests here run under qemu, where importing ONNX Runtime crashes.
    from export.onnx.runtime import Exported, assert_same, in_python

    def function(*inputs):
        return with_gradients(*inputs, **options)[: None if has_gradients else 1]

    names = ["q", "k", "v", "g"]
    axes = {"input_names": names, "dynamic_axes": {name: {2: "length"} for name in names}}
    examples = draw(SMALL, batch=5)
    bn.export(function, tuple(examples), tmp_path / "a.burnish", **axes)
    forms = bn.load_program(tmp_path / "a.burnish"), Exported(function, examples, tmp_path, **axes)
    for length in 2, 11:
        sizes = (4, 2, length, length, 3, 2)
        arrays = draw(sizes, batch=3)
        wanted = expected(arrays, visible(sizes, **options), options.get("softcap"))
        got = in_python(function, arrays)
        assert_close(map(bn.asarray, got), wanted[: len(got)])
        for form in forms:
            assert_same(bn.tree.leaves(form(*arrays)), got, 64)


@pytest.mark.parametrize("options", [{"window": 99, "softcap": 3}, {"dropout_p": 0.1}], ids=str)
def test_no_matrix_of_scores_is_built(options):
    plan = bn.jit(with_gradients).explain(*draw((2, 2, 2048, 2048, 8, 8), batch=1), **options)
    assert re.findall(r"\d\. (attention\w*)", plan) == ["attention", "attention_grad"]
    assert int(re.search(r"memory: (\d+)", plan)[1]) < 2048 * 2048


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"window": 0}, bn.ArgumentError),
        ({"window": -1}, bn.ArgumentError),
        ({"window": 1.5}, TypeError),
        ({"window": 2**64}, bn.ArgumentError),
        *(({"softcap": it}, bn.ArgumentError) for it in (0, -1, np.inf, np.nan)),
        ({"softcap": "1"}, TypeError),
    ],
    ids=str,
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        attend(*draw(SMALL)[:3], enable_gqa=True, **options)


def test_a_window_needs_an_offset_for_unequal_lengths():
    with raises(bn.ArgumentError, "scaled_dot_product_attention", ["q_offset"]):
        attend(*draw(SIZES[4])[:3], window=3)


def kept(sizes, p, batch=2):
    """Which probabilities the next draw keeps. Equal scores and an identity of values show them."""
    heads, shared, queries, keys = sizes[:4]
    q, k = bn.zeros((batch, heads, queries, 1)), bn.zeros((batch, shared, keys, 1))
    v = bn.broadcast_to(bn.eye(keys), (batch, shared, keys, keys))
    shares = attend(q, k, v, dropout_p=p, enable_gqa=True).numpy() * keys * (1 - p)
    np.testing.assert_allclose(shares, shares > 0, rtol=1e-5)
    return shares > 0


@pytest.mark.parametrize("p", [0.02, 0.5, 0.9])
def test_dropout_has_its_rate_and_is_independent_along_each_axis(p):
    first, second = (kept((4, 2, 67, 300), p) for _ in range(2))
    scores = (first - (1 - p)) / np.sqrt(p * (1 - p))

    def assert_noise(terms):
        assert abs(terms.mean()) < 5 / np.sqrt(terms.size)

    assert_noise(scores)
    assert_noise(scores * (second - (1 - p)) / np.sqrt(p * (1 - p)))
    for axis, lag in (0, 1), (1, 1), (1, 2), (2, 1), (2, 64), (3, 1), (3, 16), (3, 256):
        along = np.moveaxis(scores, axis, 0)
        assert_noise(along[lag:] * along[:-lag])


def check_dropout(sizes, run, **options):
    arrays = draw(sizes)
    bn.random.seed(5)
    factors = kept(sizes, 0.3) / 0.7
    bn.random.seed(5)
    got = run(*map(bn.asarray, arrays), dropout_p=0.3, **options)
    seen = visible(sizes, **options)
    assert_close(got, expected(arrays, seen, options.get("softcap"), factors=factors))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_the_gradient_drops_what_the_output_dropped(sizes):
    check_dropout(sizes, with_gradients)
    options = {"is_causal": True, "q_offset": sizes[3] // 2, "window": 40, "softcap": 2}
    check_dropout(sizes, bn.jit(with_gradients), **options)
    check_dropout(sizes, bn.checkpoint(with_gradients))


def test_each_device_drops_the_same(device):
    with bn.use_device("cpu"):
        bn.random.seed(5)
        on_the_cpu = kept(SMALL, 0.3)
    bn.random.seed(5)
    np.testing.assert_array_equal(kept(SMALL, 0.3), on_the_cpu)
    check_dropout(SMALL, bn.jit(with_gradients), is_causal=True)


def test_the_second_derivative_drops_the_same():
    q, k, v, g = arrays = draw(SMALL, "float64")
    bn.random.seed(5)
    factors = kept(SMALL, 0.3) / 0.7
    inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = formula(*inputs[:3], visible(SMALL), factors=factors)
    firsts = torch.autograd.grad(y, inputs[:3], inputs[3], create_graph=True)
    (second,) = torch.autograd.grad(sum((x * x).sum() for x in (y, *firsts)), inputs[0])
    bn.random.seed(5)
    got = bn.grad(lambda q: sum((x * x).sum() for x in with_gradients(q, k, v, g, dropout_p=0.3)))
    assert_close([got(bn.asarray(q))], [second.numpy()])


def test_dropout_differs_between_compiled_calls_and_mapped_examples():
    q, v = bn.zeros((3, 9, 1)), bn.eye(9)

    def dropped(q):
        return attend(q, q, v, dropout_p=0.5)

    compiled = bn.jit(dropped)
    results = [*(compiled(q[0]) for _ in range(5)), *bn.vmap(dropped)(q)]
    assert len({x.tobytes() for x in results}) == 8


def test_dropout_of_everything_gives_zeros():
    assert not any(x.any() for x in with_gradients(*map(bn.asarray, draw(SMALL)), dropout_p=1.0))


def test_a_changing_rate_is_compiled_twice_at_most():
    q, v = bn.zeros((40, 1)), bn.eye(40)
    compiled = Counted(lambda p: attend(q, q, v, dropout_p=p))
    for p in 0.1, 0.3, 0.5, 0.7, 0.9:
        assert abs(np.mean(compiled(p).numpy() == 0) - p) < 0.07
    assert compiled.compilations <= 2


def test_results_do_not_depend_on_the_threads():
    results = []
    for count in 1, 3:
        bn.random.seed(5)
        with thread_count(count):
            options = {"window": 99, "q_offset": 300, "softcap": 2, "dropout_p": 0.2}
            got = with_gradients(*map(bn.asarray, draw(SIZES[3])), **options)
        results.append([x.tobytes() for x in got])
    assert results[0] == results[1]
