"""Matmul, convolution and attention on the default device, checked against NumPy's float64.

A `kind` is a dtype, or `tf32` for float32 that may be rounded. Operands are made and results are
widened on the CPU, so that the device compiles only the kernels under test. PyTorch is not used,
since it would load NVIDIA's libraries in place of the simulated ones.
"""

from functools import partial

import numpy as np
from numpy.testing import assert_allclose

import burnish as bn
from burnish.nn import functional as F

KINDS = ("float32", "tf32", "float16", "bfloat16")
# As a share of the largest result. TF32 misses the bound of float32 about thirty times over.
TOLERANCES = {"float32": 1e-5, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 1.6e-2}

# The shapes of the two operands for a product of (m, k) and (k, n), and how to multiply them.
LAYOUTS = {
    "plain": lambda m, k, n: ((m, k), (k, n), lambda a, b: a @ b),
    "left transposed": lambda m, k, n: ((k, m), (k, n), lambda a, b: a.T @ b),
    "right transposed": lambda m, k, n: ((m, k), (n, k), lambda a, b: a @ b.T),
    "both transposed": lambda m, k, n: ((k, m), (n, k), lambda a, b: a.T @ b.T),
    "sliced": lambda m, k, n: ((m + 1, k + 3), (k, n + 5), lambda a, b: a[1:, 3:] @ b[:, 1:-4]),
    "narrowed": lambda m, k, n: ((m, k + 8), (k, n + 5), lambda a, b: a[:, 8:] @ b[:, :-5]),
    "batched": lambda m, k, n: ((2, m, k), (2, k, n), lambda a, b: a @ b),
    "broadcast": lambda m, k, n: ((m, k), (2, k, n), lambda a, b: a @ b),
    "stepped": lambda m, k, n: ((m, 2 * k), (k, n), lambda a, b: a[::-1, ::2] @ b),
    "crossed": lambda m, k, n: ((2, 1, m, k), (1, 2, k, n), lambda a, b: a @ b),
}

rng = np.random.default_rng(0)
contract = partial(np.einsum, optimize=True)


def precision(kind):
    setting = "tf32" if kind == "tf32" else "highest"
    return bn.precision(matmul=setting, conv=setting)


def exact(tensor):
    return tensor.to("cpu").astype("float64").numpy()


def draw(kind, shape, non_finite=False):
    """A tensor on the default device, and its exact values."""
    values = rng.normal(size=shape)
    if non_finite:
        values.flat[[1, values.size // 2, -1]] = np.nan, np.inf, -np.inf
    tensor = bn.asarray(values, device="cpu").astype("float32" if kind == "tf32" else kind)
    return tensor.to(bn.default_device()), exact(tensor)


def gradients(f, dy, *operands):
    """They are compiled, since an eager gradient works on halves as float32."""
    return bn.jit(lambda dy, *operands: bn.vjp(f, *operands)[1](dy))(dy, *operands)


def assert_close(found, expected, kind, what, slack=1):
    """NaNs and infinities have to be in the same places too."""
    assert found.dtype.name == ("float32" if kind == "tf32" else kind), what
    bound = slack * TOLERANCES[kind] * np.abs(expected[np.isfinite(expected)]).max()
    assert_allclose(exact(found), expected, rtol=0, atol=bound, err_msg=f"{what}, in {kind}")


@np.errstate(invalid="ignore")
def check_matmul(kind, sizes, layout="plain", non_finite=False):
    left, right, multiply = LAYOUTS[layout](*sizes)
    (a, exact_a), (b, exact_b) = draw(kind, left, non_finite), draw(kind, right)
    with precision(kind):
        assert_close(multiply(a, b), multiply(exact_a, exact_b), kind, layout)


@np.errstate(invalid="ignore")
def check_layer(kind, sizes, *, bias, relu):
    """A compiled linear layer, whose input has a NaN that relu has to keep."""
    m, k, n = sizes
    x, w, b = draw(kind, (m, k), non_finite=True), draw(kind, (n, k)), draw(kind, (n,))

    def layer(x, w, b, rectify=F.relu):
        y = x @ w.T + b if bias else x @ w.T
        return rectify(y) if relu else y

    expected = layer(x[1], w[1], b[1], lambda y: np.maximum(y, 0))
    with precision(kind):
        found = bn.jit(layer)(x[0], w[0], b[0])
    assert_close(found, expected, kind, f"a layer with {bias=} and {relu=}")


def _convolve(x, w, dy, stride, padding, dilation, groups):
    """The output and the gradients of `x` and `w`, one tap at a time."""
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)])
    y, dx, dw = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(w)
    x_of, y_of, dx_of, dy_of = (
        a.reshape(len(a), groups, -1, *a.shape[2:]) for a in (padded, y, dx, dy)
    )
    w_of, dw_of = (a.reshape(groups, -1, *a.shape[1:]) for a in (w, dw))
    for tap in np.ndindex(w.shape[2:]):
        axes = zip(tap, dilation, stride, y.shape[2:], strict=True)
        window = (..., *(slice(t * d, t * d + s * size, s) for t, d, s, size in axes))
        y_of += contract("ngchw,goc->ngohw", x_of[window], w_of[..., *tap])
        dx_of[window] += contract("ngohw,goc->ngchw", dy_of, w_of[..., *tap])
        dw_of[..., *tap] = contract("ngohw,ngchw->goc", dy_of, x_of[window])
    inside = (slice(p, p + size) for p, size in zip(padding, x.shape[2:], strict=True))
    return y, dx[..., *inside], dw


@np.errstate(invalid="ignore")
def check_convolution(
    kind,
    image,
    filters,
    stride=(1, 1),
    padding=(0, 0),
    dilation=(1, 1),
    groups=1,
    non_finite=False,
    channels_last=False,
):
    """All three directions."""

    def draw_image(shape, non_finite=False):
        order = np.array([0, 2, 3, 1] if channels_last else range(4))
        drawn = draw(kind, np.take(shape, order), non_finite)
        return [each.transpose(np.argsort(order).tolist()) for each in drawn]

    (x, exact_x), (w, exact_w) = draw_image(image, non_finite), draw(kind, filters)
    settings = (stride, padding, dilation, groups)

    def convolve(x, w):
        return F.conv2d(x, w, None, *settings)

    with precision(kind):
        y = convolve(x, w)
        dy, exact_dy = draw_image(y.shape)
        found = (y, *gradients(convolve, dy, x, w))
    expected = _convolve(exact_x, exact_w, exact_dy, *settings)
    for name, *pair in zip(("y", "dx", "dw"), found, expected, strict=True):
        assert_close(*pair, kind, f"{name} of a convolution with {settings}")


def _attend(q, k, v, dy, visible, softcap):
    """The output and the gradients of `q`, `k` and `v`."""
    scale, shared = q.shape[-1] ** -0.5, q.shape[1] // k.shape[1]
    k, v = k.repeat(shared, 1), v.repeat(shared, 1)
    scores = q @ k.swapaxes(2, 3) * scale
    if softcap:
        scores, scale = softcap * np.tanh(scores / softcap), scale / np.cosh(scores / softcap) ** 2
    weights = np.exp(scores) * visible
    weights /= np.maximum(weights.sum(3, keepdims=True), 1e-300)
    y = weights @ v
    scores = weights * (dy @ v.swapaxes(2, 3) - (dy * y).sum(3, keepdims=True)) * scale
    dk, dv = (
        a.reshape(len(a), -1, shared, *a.shape[2:]).sum(2)
        for a in (scores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ dy)
    )
    return y, scores @ k, dk, dv


def check_attention(
    kind,
    watch,
    queries,
    keys,
    *,
    causal=False,
    masked=False,
    lengths=None,
    window=None,
    softcap=None,
):
    """Both directions, each inside `watch()`. The shapes are (examples, heads, length, width)."""
    operands, exact_operands = zip(*(draw(kind, s) for s in (queries, keys, keys)), strict=True)
    dy, exact_dy = draw(kind, queries)
    rows, columns = queries[2], keys[2]
    visible, options = np.ones((rows, columns), bool), {"enable_gqa": queries[1] != keys[1]}
    if masked:
        visible = rng.random(visible.shape) < 0.7
        if rows > 1:
            visible[min(3, rows - 1)] = False  # This query sees no key, and gives zeros.
        options["attn_mask"] = bn.asarray(visible)
    if causal:
        visible = visible & np.tri(rows, columns, columns - rows, bool)
        options |= {"is_causal": True, "q_offset": columns - rows or None}
    if window:
        assert causal
        visible = visible & ~np.tri(rows, columns, columns - rows - window, bool)
    options |= {"window": window, "softcap": softcap}
    if lengths:
        visible = visible & (np.arange(columns) < np.reshape(lengths, (-1, 1, 1, 1)))
        options["kv_lengths"] = bn.asarray(lengths)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, **options)

    with precision(kind):
        with watch():
            y = attend(*operands)
        with watch():
            found = (y, *gradients(attend, dy, *operands))
    expected = _attend(*exact_operands, exact_dy, visible, softcap)
    for name, *pair in zip(("y", "dq", "dk", "dv"), found, expected, strict=True):
        # The weights and their gradients are rounded on the way, as well as the result.
        assert_close(*pair, kind, f"{name} of attention", slack=2)
