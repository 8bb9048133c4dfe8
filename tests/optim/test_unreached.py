"""A parameter that the loss does not reach stays still, as in PyTorch. A shared one counts once."""

import copy
import operator
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim
from optim.twins import assert_same, modes

X = np.array([[1.0, -2.0], [0.5, 3.0]], np.float32)
SETTINGS = {"lr": 0.1, "weight_decay": 0.5}


def heads():
    """Return three layers in Burnish and in PyTorch."""
    torch.manual_seed(0)
    ours, theirs = (n.ModuleList(n.Linear(2, 1) for _ in range(3)) for n in (nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def gradient(model, head, x=X):
    return bn.grad(lambda m: (m[head](x) ** 2).mean())(model)


def train_in_pytorch(model, updates, factor=1.0):
    """Make an update for each group of heads, from the sum of their losses."""
    opt = torch.optim.AdamW(model.parameters(), **SETTINGS)
    for group in updates:
        opt.zero_grad()
        for head in group:
            (factor * model[head](torch.tensor(X)).square().mean()).backward()
        opt.step()
    return model


KEEPERS = {
    "itself": lambda g: g,
    "map": lambda g: bn.tree.map(lambda x: x * 2 / 2, g),
    "a map that makes NaN of zeros": lambda g: bn.tree.map(lambda x: x * x / x, g),
    "norm": lambda g: optim.clip_by_global_norm(g, 1e6),
    "value": lambda g: optim.clip_by_value(g, 1e6),
    "jit": bn.jit(lambda g: g),
    "checkpoint": bn.checkpoint(lambda g: g),
    "cond": lambda g: bn.cond(True, lambda: g, lambda: g),
    "all_reduce": bn.distributed.all_reduce,
    "copy": lambda g: copy.deepcopy(g.copy()),
    "in place": lambda g: [g.__setitem__(k, operator.imul(g[k], 1)) for k in g] and g,
}


@modes
@pytest.mark.parametrize("keep", KEEPERS)
def test_a_head_rests_with_its_momentum_and_count_while_another_is_used(wrap, keep):
    ours, theirs = heads()
    opt = optim.AdamW(ours, **SETTINGS)
    step = wrap(lambda head: opt.update(KEEPERS[keep](gradient(ours, head))))
    for head in (0, 1, 0):
        step(head)
    assert_same(ours, train_in_pytorch(theirs, [[0], [1], [0]]))
    if wrap is bn.jit:
        assert step.explain(0).startswith("python: not run again")


def test_the_mark_is_on_zeros_and_leaves_a_compiled_function():
    ours, _ = heads()
    compiled = bn.jit(lambda: gradient(ours, 1))
    by_dict = bn.grad(lambda p: p["1.weight"].sum() + p["1.bias"].sum())(ours.parameters())
    pulled = bn.vjp(lambda m: m[1](X), ours)[1](bn.ones((2, 1)))[0]
    each = bn.vmap(lambda x: gradient(ours, 1, x))(X)
    stored = pickle.loads(pickle.dumps(gradient(ours, 1)))
    for grads in (compiled(), compiled(), by_dict, pulled, each, stored):
        assert grads.unreached == ["0.weight", "0.bias", "2.weight", "2.bias"]
        assert not grads["0.weight"].any()


def test_a_compiled_update_follows_the_marks_of_each_argument():
    ours, theirs = heads()
    update = bn.jit(optim.AdamW(ours, **SETTINGS).update)
    for step, head in enumerate((0, 0, 1, 0)):
        grads = gradient(ours, head)
        shifts = {name: step * (name in grads.unreached) for name in grads}
        update(bn.tree.map(bn.add, grads, shifts))
    assert_same(ours, train_in_pytorch(theirs, [[0], [0], [1], [0]]))
    assert update.explain(gradient(ours, 0)).startswith("python: not run again")


def by_map(model):
    return bn.tree.map(bn.add, gradient(model, 0), gradient(model, 1))


def by_items(model):
    total = gradient(model, 0)
    for name, term in gradient(model, 1).items():
        total[name] = total[name] + term
    return total


def in_place(model):
    total = bn.tree.map(bn.zeros_like, gradient(model, 0))
    for head in (0, 1):
        for own, term in zip(total.values(), gradient(model, head).values(), strict=True):
            own += term
    return total


def by_scan(model):
    def turn(total, is_first):
        term = bn.cond(is_first, lambda: gradient(model, 0), lambda: gradient(model, 1))
        return bn.tree.map(bn.add, total, term), None

    zeros = bn.tree.map(bn.zeros_like, gradient(model, 0))
    return bn.scan(turn, zeros, bn.asarray([True, False]))[0]


@pytest.mark.parametrize("inside", ["nothing", "the sum", "the step"])
@pytest.mark.parametrize("add_up", [by_map, by_items, in_place, by_scan])
def test_a_sum_is_unreached_only_where_every_term_is(add_up, inside):
    ours, theirs = heads()
    opt = optim.AdamW(ours, **SETTINGS)
    total = bn.jit(add_up) if inside == "the sum" else add_up
    step = (bn.jit if inside == "the step" else lambda f: f)(lambda: opt.update(total(ours)))
    step(), step(), step()
    assert_same(ours, train_in_pytorch(theirs, [[0, 1]] * 3))


def test_a_branch_moves_only_what_it_reaches():
    ours, theirs = heads()
    opt = optim.AdamW(ours, **SETTINGS)
    branches = [lambda: gradient(ours, 0), lambda: gradient(ours, 1)]
    step = bn.jit(lambda first: opt.update(bn.cond(first, *branches)))
    for first in (True, False, True):
        step(bn.asarray(first))
    assert_same(ours, train_in_pytorch(theirs, [[0], [1], [0]]))


def test_a_plain_dict_of_gradients_is_a_term_and_the_parameters_are_not():
    ours, _ = heads()
    grads = gradient(ours, 0)
    assert bn.tree.map(bn.add, grads, dict(gradient(ours, 1))).unreached == []
    assert bn.tree.map(bn.add, grads, ours.parameters()).unreached == grads.unreached


def test_a_gradient_that_is_reached_and_zero_still_decays():
    ours, theirs = heads()
    optim.AdamW(ours, **SETTINGS).update(bn.grad(lambda m: 0 * m[0](X).sum())(ours))
    assert_same(ours, train_in_pytorch(theirs, [[0]], factor=0.0))


@pytest.mark.parametrize(
    ("accumulate", "updates"), [(1, [[0], [1], [0], [0]]), (2, [[0, 1], [0, 0]])]
)
def test_fit_skips_what_no_batch_of_an_update_reached(accumulate, updates):
    class Routed(nn.Module):
        def forward(self, x):
            return self.heads[len(x) // 4](x)

    model, (ours, theirs) = Routed(), heads()
    model.heads = ours
    batches = [(np.tile(X, (n, 1)), np.zeros((2 * n, 1), np.float32)) for n in (1, 2, 1, 1)]

    class Batches:
        def __iter__(self):
            return iter(batches)

    opt = optim.AdamW(model, **SETTINGS)
    options = {"loss": "mse", "epochs": 1, "accumulate": accumulate, "verbose": False}
    bn.train.fit(model, Batches(), optimizer=opt, **options)
    reference = torch.optim.AdamW(theirs.parameters(), **SETTINGS)
    for group in updates:
        reference.zero_grad()
        rows = [1 + head for head in group]
        for head, count in zip(group, rows, strict=True):
            (count / sum(rows) * theirs[head](torch.tensor(X)).square().mean()).backward()
        reference.step()
    assert_same(ours, theirs)


def test_only_an_outermost_grad_that_reaches_nothing_raises():
    model = nn.Linear(2, 1)
    output = model(X)
    with pytest.raises(bn.TraceError, match="none of the 2 trainable parameters"):
        bn.grad(lambda m: output.sum())(model)
    constant = bn.grad(lambda m: output.sum())
    outer = bn.grad(lambda m: constant(m)["bias"].sum() + 3 * m.bias.sum())
    assert outer(model)["bias"].tolist() == [3]
    assert bn.grad(lambda m, x: x.sum(), (0, 1))(model, X)[0].unreached == ["weight", "bias"]


@pytest.mark.parametrize("keep", ["itself", "map", "value", "jit", "cond", "all_reduce"])
def test_a_shared_parameter_is_clipped_and_updated_once(keep):
    def networks(n, layers):
        return [n.Sequential(layers[0], n.Tanh()), n.ModuleList([layers[0], layers[1]])]

    def loss(nets, x):
        return (nets[0](x) + nets[1][0](x) * nets[1][1](x)).sum()

    ours, theirs = heads()
    loss(networks(torch.nn, theirs), torch.tensor(X)).backward()
    norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
    torch.optim.SGD(theirs.parameters(), 0.1).step()

    nets = networks(nn, ours)
    grads = KEEPERS[keep](bn.grad(loss)(nets, X))
    assert_allclose(optim.global_norm(grads), norm, rtol=1e-6)
    optim.SGD(nets, 0.1).update(optim.clip_by_global_norm(grads, 0.5))
    assert_same(ours, theirs)


def test_the_gradients_of_two_batches_both_count_in_a_norm():
    ours, _ = heads()
    one = optim.global_norm(gradient(ours, 0)).item()
    assert optim.global_norm([gradient(ours, 0), gradient(ours, 0)]).item() == pytest.approx(
        2**0.5 * one
    )


def test_a_layer_that_the_optimizer_was_made_without_raises():
    ours, _ = heads()
    opt = optim.SGD(ours)
    ours.append(nn.Linear(2, 1))
    with pytest.raises(bn.ArgumentError, match=r"gained '3\.weight', '3\.bias'"):
        opt.update(gradient(ours, 3))


@pytest.mark.parametrize("given", [lambda m: m, lambda m: m.parameters()])
def test_so_does_fit_with_a_replaced_head(given):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    opt = optim.SGD(given(model))
    model[1] = nn.Linear(2, 1)
    with pytest.raises(bn.ArgumentError, match=r"gained '1\.weight'"):
        bn.train.fit(model, (X, X[:, :1]), loss="mse", optimizer=opt, epochs=1, verbose=False)


@modes
@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("groups", [[[0], [1], [0]], [[0, 1], [0, 0]]])
def test_a_sequence_of_parameters_skips_as_pytorch_does(wrap, kind, groups):
    ours, theirs = heads()
    params = kind(ours.parameters().values())
    opt = optim.AdamW(params, **SETTINGS)
    of_head = wrap(lambda at: bn.grad(lambda _: (ours[at](X) ** 2).mean())(params))
    update = wrap(lambda grads: opt.update(optim.clip_by_global_norm(grads, 1e9)))
    for group in groups:
        terms = [of_head(at) for at in group]
        assert type(terms[0]) is kind
        update(bn.tree.map(lambda *each: sum(each), *terms))
    assert_same(ours, train_in_pytorch(theirs, groups))


@modes
def test_an_unreached_gradient_in_a_list_counts_once_it_is_added_to(wrap):
    used, unused = params = [nn.Parameter(bn.ones(())) for _ in range(2)]
    opt = optim.SGD(params, lr=0.5, weight_decay=1)

    @wrap
    def step(extra):
        grads = bn.grad(lambda p: p[0] * 0)(params)
        grads[1] += extra
        opt.update(grads)

    step(bn.asarray(0.0))
    assert (used.item(), unused.item()) == (0.5, 1)
    step(bn.asarray(2.0))
    assert (used.item(), unused.item()) == (0.25, -0.5)
