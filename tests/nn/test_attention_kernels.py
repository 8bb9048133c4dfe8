"""The tiled attention kernels, against the formula in PyTorch's float64."""

import re

import numpy as np
import pytest
import torch

import burnish as bn
from burnish.nn.functional import scaled_dot_product_attention as attend
from plans import Plan

# Heads, shared heads, queries, keys, and the widths of a key and a value. Tiles have 16 to 64
# queries, 16 to 256 keys and 16 to 128 columns.
SIZES = [
    (1, 1, 1, 1, 1, 1),
    (4, 2, 1, 300, 24, 24),
    (2, 2, 64, 64, 64, 64),
    (3, 1, 67, 530, 17, 35),
    (2, 2, 131, 70, 130, 140),
]
EPS = {"float32": 2.0**-23, "float64": 2.0**-52}


def draw(sizes, dtype="float32", batch=2):
    heads, shared, queries, keys, width, value_width = sizes
    rng = np.random.default_rng(sizes)
    shapes = [(heads, queries, width), (shared, keys, width), (shared, keys, value_width)]
    shapes.append((heads, queries, value_width))
    return [rng.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def formula(q, k, v, seen, bias=0.0):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT / q.shape[-1] ** 0.5 + bias).masked_fill(~seen, -torch.inf)
    is_blind = ~seen.any(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0) @ v


def expected(arrays, seen, bias=0.0):
    *inputs, g = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays)
    y = formula(*inputs, torch.tensor(seen), torch.tensor(bias, dtype=torch.float64))
    return [x.detach().numpy() for x in (y, *torch.autograd.grad(y, inputs, g))]


def with_gradients(q, k, v, g, **options):
    y, pull = bn.vjp(lambda *inputs: attend(*inputs, enable_gqa=True, **options), q, k, v)
    return [y, *pull(g)]


def assert_close(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        # Each element passes through three sums of up to some hundreds of terms.
        allowed = 64 * EPS[ours.dtype.name] * max(1, np.abs(theirs).max())
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=0, atol=allowed)


def causal_case(sizes):
    """One example has queries that see nothing, and the other is cut short."""
    queries, keys = sizes[2:4]
    offsets, lengths = np.array([-2, keys - queries]), np.array([keys, keys - keys // 3])
    rows, columns = np.ogrid[:queries, :keys]
    each = (slice(None), None, None, None)
    seen = (columns <= rows + offsets[each]) & (columns < lengths[each])
    return {"is_causal": True, "q_offset": offsets, "kv_lengths": lengths}, seen


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_ragged_sizes(device, sizes):
    arrays, (options, seen) = draw(sizes), causal_case(sizes)
    compiled = bn.jit(with_gradients)
    assert_close(compiled(*arrays, **options), expected(arrays, seen))
    tensors = map(bn.asarray, arrays)
    assert_close(with_gradients(*tensors), expected(arrays, np.ones_like(seen)))


def test_float64(device):
    if bn.float64 not in bn.device_info(device)["dtypes"]:
        pytest.skip(f"{device} has no float64")
    arrays, (options, seen) = draw(SIZES[3], "float64"), causal_case(SIZES[3])
    assert_close(with_gradients(*map(bn.asarray, arrays), **options), expected(arrays, seen))


def check_mask(arrays, seen, kind, rng):
    bias = rng.standard_normal(seen.shape).astype(np.float32) * (kind == "float")
    mask = seen if kind == "bool" else np.where(seen, bias, np.float32(-np.inf))
    got = with_gradients(*map(bn.asarray, arrays), attn_mask=mask)
    assert_close(got, expected(arrays, seen, bias))


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_masks(device, kind):
    arrays, rng = draw(SIZES[3]), np.random.default_rng(0)
    seen = rng.random((2, 1, 67, 530)) < 0.5
    # No key at all, and none in the first tiles.
    seen[:, :, 5], seen[:, :, 6, :300] = False, False
    check_mask(arrays, seen, kind, rng)


def test_a_huge_finite_mask_over_a_whole_row_leaves_it_uniform(device):
    q, k, v, g = draw(SIZES[3])
    mask = np.full((1, 1, 1, 1), np.finfo(np.float32).min)
    y, _, _, by_value = with_gradients(*map(bn.asarray, (q, k, v, g)), attn_mask=mask)
    mean = np.broadcast_to(v.mean(2, keepdims=True), y.shape)
    share = np.broadcast_to(g.sum((1, 2), keepdims=True) / 530, v.shape)
    assert_close([y, by_value], [mean, share])


def test_any_strides(device):
    arrays, (options, seen) = draw(SIZES[3]), causal_case(SIZES[3])
    arrays[1][1] = arrays[1][0]
    q, k, v, g = arrays
    views = [
        bn.asarray(q.swapaxes(2, 3).copy()).swapaxes(2, 3),
        bn.broadcast_to(bn.asarray(k[:1]), k.shape),
        bn.asarray(v[:, :, ::-1, ::-1].copy())[:, :, ::-1, ::-1],
        bn.asarray(g.repeat(2, axis=3))[..., ::2],
    ]
    assert_close(with_gradients(*views, **options), expected(arrays, seen))


def test_keys_past_their_length_may_hold_anything(device):
    arrays, (options, seen) = draw(SIZES[3]), causal_case(SIZES[3])
    wanted, length = expected(arrays, seen), options["kv_lengths"][1]
    arrays[1][1, :, length:], arrays[2][1, :, length:] = np.inf, np.nan
    assert_close(bn.jit(with_gradients)(*arrays, **options), wanted)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_score_that_is_not_finite_spoils_just_the_queries_that_see_it(device, bad):
    q, k, v, _ = draw(SIZES[2])
    q[..., 0], k[0, 1, 40, 0] = 1, bad
    y = attend(q, k, v, is_causal=True).numpy()
    spoilt = np.zeros(y.shape, bool)
    spoilt[0, 1, 40:] = True
    np.testing.assert_array_equal(np.isnan(y), spoilt)


def assert_close_in_float16(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype == bn.float16
        # The weights, the output and the scores' gradients are rounded, and then the result.
        allowed = 2 * 2.0**-10 * np.abs(theirs).max()
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=0, atol=allowed)


def test_float16_with_tiles_that_fill_tensor_cores(device):
    sizes = (2, 1, 67, 35, 17, 19)
    arrays, (options, seen) = draw(sizes, "float16"), causal_case(sizes)
    wanted, length = expected(arrays, seen), options["kv_lengths"][1]
    arrays[1][1, :, length:], arrays[2][1, :, length:] = np.inf, np.nan
    assert_close_in_float16(bn.jit(with_gradients)(*arrays, **options), wanted)


def test_float16_with_the_widest_tiles(device):
    arrays = draw((1, 1, 35, 70, 24, 130), "float16")
    wanted = expected(arrays, np.ones((35, 70), bool))
    assert_close_in_float16([attend(*arrays[:3])], wanted[:1])


def test_gradients_are_written_straight_into_a_packed_projection(device):
    def pack(parts):
        return np.concatenate([x.swapaxes(1, 2).reshape(2, 13, -1) for x in parts], axis=2)

    def gradient(packed, g):
        def attend_packed(x):
            parts = x[..., :20], x[..., 20:30], x[..., 30:]
            heads = (part.reshape(2, 13, -1, 5).swapaxes(1, 2) for part in parts)
            return attend(*heads, enable_gqa=True)

        return bn.vjp(attend_packed, packed)[1](g)

    arrays = draw((4, 2, 13, 13, 5, 5))
    inputs, wanted = (pack(arrays[:3]), arrays[3]), expected(arrays, np.ones((13, 13), bool))
    assert_close(bn.jit(gradient)(*inputs), [pack(wanted[1:])])
    last = Plan(gradient, *inputs).launches[-1]
    assert (last.kind, len({write.place for write in last.writes})) == ("attention_grad", 1)


def test_second_derivatives_and_the_gradient_of_a_mask():
    arrays = draw((4, 2, 5, 7, 3, 2), "float64")
    arrays.append(np.random.default_rng(0).standard_normal((5, 7)))
    seen = torch.ones(5, 7, dtype=torch.bool).tril(1)

    def penalty(q, k, v, g, bias):
        options = {"attn_mask": bias, "is_causal": True, "q_offset": 1}
        return sum((x * x).sum() for x in with_gradients(q, k, v, g, **options))

    inputs = q, k, v, g, bias = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = formula(q, k, v, seen, bias)
    firsts = torch.autograd.grad(y, (q, k, v), g, create_graph=True)
    seconds = torch.autograd.grad(sum((x * x).sum() for x in (y, *firsts)), inputs)
    gradient = bn.grad(penalty, argnums=(0, 1, 2, 3, 4))
    for f in (gradient, bn.jit(gradient), bn.checkpoint(gradient)):
        assert_close(f(*map(bn.asarray, arrays)), [x.numpy() for x in seconds])


def test_vmap():
    arrays = draw((4, 2, 5, 5, 3, 2))
    got = bn.vmap(lambda *x: with_gradients(*x, is_causal=True))(*map(bn.asarray, arrays))
    assert_close(got, expected(arrays, np.tri(5, dtype=bool)))


def test_no_matrix_of_scores_is_built():
    arrays = draw((2, 2, 2048, 2048, 8, 8), batch=1)
    plan = bn.jit(with_gradients).explain(*arrays, is_causal=True)
    assert re.findall(r"\d\. (attention\w*)", plan) == ["attention", "attention_grad"]
    assert int(re.search(r"memory: (\d+)", plan)[1]) < 2048 * 2048


def test_results_do_not_depend_on_the_threads():
    arrays, before, results = draw(SIZES[3]), bn.get_num_threads(), []
    try:
        for threads in (1, 3):
            bn.set_num_threads(threads)
            results.append([x.tobytes() for x in with_gradients(*map(bn.asarray, arrays))])
    finally:
        bn.set_num_threads(before)
    assert results[0] == results[1]
