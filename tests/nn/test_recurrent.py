"""LSTM and GRU over long, empty and divided sequences."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import burnish as bn
from burnish import nn
from nn.layer_table import Made
from nn.twins import Call, Drawn, X, assert_close, assert_twins, flat, rng, to_torch, twin_layers

kinds = pytest.mark.parametrize("name", ["LSTM", "GRU"])


@kinds
def test_the_program_does_not_grow_with_the_sequence(name):
    layer = getattr(nn, name)(3, 4, 2, bidirectional=True)

    def plan(length):
        grad = bn.jit(bn.grad(lambda layer, x: layer(x)[0].sum()))
        return grad.explain(layer, bn.ones((length, 2, 3))).splitlines()

    assert len(plan(5000)) == len(plan(5))


@kinds
def test_jit_with_lengths_and_batches_that_change(name):
    ours, theirs = twin_layers(Made(name, 3, 4, bidirectional=True))
    compiled = bn.jit(lambda x: ours(x)[0])
    for length, batch in [(5, 2), (6, 3), (1, 3), (9, 1), (1, 1)]:
        x = rng().normal(size=(length, batch, 3)).astype(np.float32)
        assert_close(compiled(bn.asarray(x)), theirs(to_torch(x))[0])


@kinds
def test_a_long_sequence(name):
    assert_twins(*twin_layers(Made(name, 3, 4)), Call(X(300, 2, 3)))


@kinds
def test_the_state_carries_a_sequence_on(name, device):
    ours, theirs = twin_layers(Made(name, 3, 5))
    x = rng().normal(size=(12, 2, 3)).astype(np.float32)
    first, state = ours(x[:6])
    second, state = ours(x[6:], state)
    expected = flat(theirs(to_torch(x)))
    for y, wanted in zip(flat([bn.concat([first, second]), state]), expected, strict=True):
        assert_close(y, wanted)


@kinds
def test_an_empty_sequence_hands_the_state_back(name):
    layer = getattr(nn, name)(3, 5)
    _, state = layer(bn.ones((4, 2, 3)))
    output, after = layer(bn.ones((0, 2, 3)), state)
    assert output.shape == (0, 2, 5)
    assert [x.tolist() for x in flat(after)] == [x.tolist() for x in flat(state)]


@kinds
def test_saturated_gates_have_finite_gradients(name):
    grads = bn.grad(lambda layer: layer(bn.full((6, 2, 3), 1e30))[0].sum())(getattr(nn, name)(3, 5))
    assert all(np.isfinite(g.numpy()).all() for g in grads.values())


@kinds
def test_a_compiled_call_sees_new_weights(name):
    ours, theirs = twin_layers(Made(name, 3, 5))
    layer, x = getattr(nn, name)(3, 5), rng().normal(size=(6, 2, 3)).astype(np.float32)
    compiled = bn.jit(layer)
    compiled(x)
    layer.load_state_dict(ours.state_dict())
    assert_close(compiled(x)[0], theirs(to_torch(x))[0])


def packing(layer):
    """Make PyTorch's `layer` take `lengths`, by packing its input and padding its output."""
    plain, first = layer.forward, layer.batch_first

    def forward(x, hx=None, *, lengths):
        output, state = plain(rnn.pack_padded_sequence(x, lengths, first, False), hx)
        return rnn.pad_packed_sequence(output, first, total_length=x.shape[first])[0], state

    layer.forward = forward
    return layer


@kinds
@pytest.mark.parametrize("steps", [1, 6])
def test_lengths_give_what_packing_gives(name, steps, device):
    lengths = Drawn(lambda rng: rng.integers(1, steps + 1, 7))
    state = (X(4, 7, 5), X(4, 7, 5)) if name == "LSTM" else X(4, 7, 5)
    for build, arguments in (
        (Made(name, 3, 5), [X(steps, 7, 3)]),
        (Made(name, 3, 5, 2, batch_first=True, bidirectional=True), [X(7, steps, 3), state]),
    ):
        ours, theirs = twin_layers(build)
        assert_twins(ours, packing(theirs), Call(*arguments, lengths=lengths))


@kinds
def test_padding_may_hold_anything(name):
    ours, theirs = twin_layers(Made(name, 3, 5, bidirectional=True))
    x = rng().normal(size=(6, 3)).astype(np.float32)
    x[4:] = np.nan
    grads = bn.grad(lambda layer: layer(x, lengths=4)[0].sum())(ours)
    slopes = torch.autograd.grad(theirs(to_torch(x[:4]))[0].sum(), [*theirs.parameters()])
    for grad, slope in zip(grads.values(), slopes, strict=True):
        assert_close(grad, slope)


@kinds
def test_a_length_of_zero_hands_the_state_back(name):
    layer, x = getattr(nn, name)(3, 5), bn.ones((4, 2, 3))
    _, state = layer(x)
    output, after = layer(x, state, lengths=np.uint8([0, 0]))
    assert not output.any()
    assert [x.tolist() for x in flat(after)] == [x.tolist() for x in flat(state)]


@kinds
@pytest.mark.parametrize(
    ("lengths", "error", "text"),
    [
        ([4, 5], bn.ArgumentError, "lengths must lie between 0 and"),
        ([-1, 2], bn.ArgumentError, "lengths must lie between 0 and"),
        ([1, 2, 3], bn.ShapeError, r"expected lengths of shape \(2,\), got \(3,\)"),
        ([1.0, 2.0], bn.DTypeError, ".*lengths"),
    ],
)
def test_bad_lengths(name, lengths, error, text):
    layer = getattr(nn, name)(3, 5)
    for call in (layer, bn.jit(layer)):
        with pytest.raises(error, match=f"{name}: {text}"):
            call(bn.ones((4, 2, 3)), lengths=bn.asarray(lengths))


TRACED = {
    "jit": bn.jit,
    "checkpoint": bn.checkpoint,
    "scan": lambda f: lambda x: bn.scan(lambda c, row: (c, f(row)), 0, x[None])[1][0],
    "vmap in jit": lambda f: bn.jit(lambda x: bn.vmap(f)(bn.stack([x, -x]))[0]),
}


@kinds
@pytest.mark.parametrize("how", TRACED)
def test_a_traced_layer_has_the_same_two_derivatives(name, how):
    ours, theirs = twin_layers(Made(name, 3, 4, bidirectional=True))
    x = rng().normal(size=(5, 2, 3)).astype(np.float32)
    slope = bn.grad(lambda x: TRACED[how](lambda x: ours(x)[0])(x).sum())
    given = to_torch(x).requires_grad_()
    (first,) = torch.autograd.grad(theirs(given)[0].sum(), given, create_graph=True)
    assert_close(slope(bn.asarray(x)), first)
    (second,) = torch.autograd.grad((first**2).sum(), given)
    assert_close(bn.grad(lambda x: (slope(x) ** 2).sum())(bn.asarray(x)), second)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_each_turn_of_a_gradient_has_one_product(kind):
    layer, x = kind(3, 5, device="cpu"), bn.ones((7, 2, 3), device="cpu")
    plan = bn.jit(bn.grad(lambda m: m(x)[0].sum())).explain(layer)
    in_loops = [line for line in plan.splitlines() if line.startswith(" " * 6)]
    assert sum("matmul" in line for line in in_loops) == 2


def test_eager_code_traces_a_loop_once_for_each_shape(monkeypatch):
    layer, x = nn.LSTM(3, 5), bn.ones((7, 2, 3))
    gradient = bn.grad(lambda m: m(x)[0].sum())
    # Each thread has its own cache. This one's may be nearly full, and then starts afresh.
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(gradient, layer).result()["weight_hh_l0"].tolist()
        monkeypatch.setattr(bn._core, "scan", None)
        assert thread.submit(gradient, layer).result()["weight_hh_l0"].tolist() == first
