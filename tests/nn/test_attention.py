"""Attention at its edges: blind queries, caches of keys, moving positions and dropout."""

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from burnish.nn import functional as F
from counted import Counted
from nn.function_table import QKV, SQUARE, attention, rope
from nn.layer_table import Made, causal
from nn.twins import Call, X, assert_close, assert_twins, exactly, rng, to_torch, twin_layers
from ops.modes import everywhere

sdpa = F.scaled_dot_product_attention
SEEN = np.arange(5)[:, None] != np.full(7, 2)


def normal(*shapes):
    random = rng()
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": exactly(SEEN)},
        {"attn_mask": exactly(np.where(SEEN, 0.0, -np.inf))},
        {"is_causal": True, "q_offset": -3},
        {"kv_lengths": 0},
    ],
    ids=["bools", "floats", "q_offset", "kv_lengths"],
)
def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(options, device):
    call = Call(*QKV, **options)
    assert not call(sdpa, call.arrays(rng(), np.float32))[:, :, 2].any()
    # PyTorch's own gives zeros there too.
    assert_twins(sdpa, attention, call)


@everywhere
@pytest.mark.parametrize("need_weights", [True, False])
def test_an_example_that_is_all_padding_leaves_the_others_as_they_were(need_weights, run):
    (x,), padding = normal((5, 2, 8)), np.array([[False] * 5, [True] * 5])
    ours, theirs = twin_layers(Made("MultiheadAttention", 8, 2))

    def total(layer, x, padding):
        y, weights = layer(x, x, x, padding, need_weights)
        return y.sum(), (y, weights)

    ours.to(run(lambda: bn.zeros(())).device)
    grads, (y, weights) = run(bn.grad(total, has_aux=True), ours, x, padding)
    assert_close(y[:, :1], theirs(*[to_torch(x[:, :1])] * 3)[0])
    assert_close(y[:, 1], theirs.out_proj.bias.expand(5, 8))
    assert all(np.isfinite(g.numpy()).all() for g in grads.values())
    assert not need_weights or not weights[1].any()


@everywhere
def test_keys_past_their_length_may_hold_anything(run):
    q, k, v = normal((2, 4, 3, 8), (2, 2, 6, 8), (2, 2, 6, 5))
    lengths = np.array([2, 5])
    inputs = [to_torch(x).requires_grad_() for x in (q, k, v)]
    expected = attention(*inputs, enable_gqa=True, kv_lengths=to_torch(lengths))
    slopes = torch.autograd.grad(expected.sum(), inputs)
    k[0, :, 2:], k[1, :, 5:], v[0, :, 2:], v[1, :, 5:] = np.nan, np.inf, -np.inf, np.nan

    def total(q, k, v, lengths):
        y = sdpa(q, k, v, enable_gqa=True, kv_lengths=lengths)
        return y.sum(), y

    grads, y = run(bn.grad(total, argnums=(0, 1, 2), has_aux=True), q, k, v, lengths)
    for ours, theirs in zip([y, *grads], [expected, *slopes], strict=True):
        assert_close(ours, theirs)


def test_decoding_with_a_cache_traces_once_and_equals_the_whole_sequence(device):
    q, k, v = normal((2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8))
    turned = [rope(to_torch(x)) for x in (q, k)]
    expected = attention(*turned, to_torch(v), is_causal=True, enable_gqa=True)
    keys, values = bn.full((2, 2, 9, 8), np.nan), bn.full((2, 2, 9, 8), np.nan)

    @Counted
    def step(q, k, v, place):
        for cache, new in ((keys, F.rope(k, place)), (values, v)):
            cache.assign(bn.dynamic_update_slice(cache, new, (0, 0, place, 0)))
        positions = {"q_offset": place, "kv_lengths": place + 2}
        return sdpa(F.rope(q, place), keys, values, is_causal=True, enable_gqa=True, **positions)

    parts = [step(*(x[:, :, t : t + 2] for x in (q, k, v)), bn.asarray(t)) for t in (0, 2, 4)]
    assert_close(bn.concat(parts, axis=2), expected)
    assert step.runs == 1


@everywhere
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_scores_beyond_the_range_of_the_dtype_or_of_exp(dtype, run):
    q, k, v = (x.astype(dtype) for x in normal((3, 8), (4, 8), (4, 2)))
    expected = attention(to_torch(q * 500), to_torch(k * 500), to_torch(v))
    assert_close(run(sdpa, q * 500, k * 500, v), expected, roundings=1)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
@everywhere
def test_no_examples_no_queries_or_no_keys(batch, queries, keys, run):
    q, k, v = normal((batch, 2, queries, 8), (batch, 2, keys, 8), (batch, 2, keys, 5))
    grad = bn.grad(lambda *xs: ((y := sdpa(*xs)).sum(), y), argnums=(0, 1, 2), has_aux=True)
    grads, y = run(grad, q, k, v)
    for ours, shape in zip(
        [y, *grads], [(*q.shape[:-1], 5), q.shape, k.shape, v.shape], strict=True
    ):
        assert_close(ours, np.zeros(shape))


@pytest.mark.parametrize(
    ("made", "flag", "mask"),
    [
        (Made("TransformerEncoderLayer", 8, 2, 12, 0.0), "is_causal", "src_mask"),
        (Made("MultiheadAttention", 8, 2), "is_causal", "attn_mask"),
        (Made("MultiheadAttention", 8, 2, add_zero_attn=True), "is_causal", "attn_mask"),
        (Made("TransformerDecoderLayer", 8, 2, 12, 0.0), "memory_is_causal", "memory_mask"),
        (Made("Transformer", 8, 2, 1, 1, 12, 0.0), "tgt_is_causal", "tgt_mask"),
    ],
    ids=lambda given: getattr(given, "name", given),
)
def test_is_causal_needs_no_mask(made, flag, mask):
    ours, theirs = twin_layers(made)
    count = {"MultiheadAttention": 3, "TransformerEncoderLayer": 1}.get(made.name, 2)
    inputs, hidden = normal(*[(5, 3, 8)] * count), to_torch(causal(5).draw(None))
    y, expected = ours(*inputs, **{flag: True}), theirs(*map(to_torch, inputs), **{mask: hidden})
    assert_close(*((y[0], expected[0]) if count == 3 else (y, expected)))


def test_the_square_mask_is_pytorchs():
    ours, theirs = (p.Transformer.generate_square_subsequent_mask(4) for p in (nn, torch.nn))
    assert ours.tolist() == theirs.tolist()


def test_a_causal_mask_combines_with_another():
    def both(q, k, v, mask, is_causal):
        return attention(q, k, v, mask + torch.nn.Transformer.generate_square_subsequent_mask(5))

    assert_twins(sdpa, both, Call(*SQUARE, X(5, 5), is_causal=True))


def test_heads_stay_apart_when_they_share_no_batch_axis():
    call = Call(X(3, 6, 5, 8), X(2, 7, 8), X(1, 2, 7, 3), enable_gqa=True)
    assert_twins(sdpa, attention, call)
