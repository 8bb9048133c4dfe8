"""`Module.summary`: true shapes and counts, from a call that leaves no trace."""

import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import burnish as bn
from burnish import nn
from nn.modules.models import tied, values


def rows(model, example):
    """Return the cells after the name, for each row of the table."""
    body = re.split(r"\n-+\n", model.summary(example))[1]
    cells = [re.split(r"  +", line) for line in body.splitlines()]
    return {name: rest for name, *rest in cells}


def cnn(n):
    features = n.Sequential(n.Conv2d(3, 40, 3, 2), n.BatchNorm2d(40), n.ReLU(), n.MaxPool2d(2))
    return n.Sequential(features, n.Flatten(), n.Linear(240, 10))


def test_shapes_and_counts_are_pytorchs():
    theirs, expected = cnn(torch.nn).eval(), {}
    for name, module in theirs.named_modules():
        own = sum(p.numel() for p in module.parameters(recurse=False))
        row = expected[name or "(model)"] = [type(module).__name__] + [f"{own:,}"] * bool(own)
        module.register_forward_hook(lambda m, x, y, row=row: row.insert(1, str(tuple(y.shape))))
    theirs(torch.ones(1, 3, 13, 10))
    assert list(rows(cnn(nn), bn.ones((1, 3, 13, 10))).items()) == list(expected.items())

    total = sum(p.numel() for p in theirs.parameters())
    assert cnn(nn).summary(bn.ones((1, 3, 13, 10))).splitlines()[-2:] == [
        f"Parameters: {total:,} ({total:,} trainable, 0 frozen)",
        f"Buffers: {sum(b.numel() for b in theirs.buffers())}",
    ]


def test_tied_parameters_and_shared_modules_count_once():
    model = tied()
    model.append(model[0].freeze())
    assert rows(model, bn.ones((5, 3))) == {
        "(model)": ["Sequential", "(5, 3)"],
        "0": ["Linear", "(5, 3) in 2 calls", "12", "frozen"],
        "1": ["ReLU", "(5, 3)"],
        "2": ["Linear", "(5, 3)", "3", "weight is 0.weight"],
        "3": ["Linear", "the same as 0"],
    }
    assert model.summary(bn.ones(3)).endswith("Parameters: 15 (3 trainable, 12 frozen)")


def test_several_inputs_and_outputs_and_compiled_or_unused_parts():
    class Model(nn.Module):
        def __init__(self):
            self.embed = nn.Embedding(7, 2)
            self.rnn = nn.LSTM(2, 3, batch_first=True)
            self.head = bn.jit(nn.Linear(3, 1))
            self.spare = nn.Linear(1, 1)

        def forward(self, tokens, options):
            steps, _ = self.rnn(self.embed(tokens))
            return {"all": self.head(steps), "last": self.head(steps[:, options["step"]])}

    model, example = Model(), (np.zeros((4, 5), np.int64), {"step": -1})
    model(*example)
    lstm = sum(p.numel() for p in torch.nn.LSTM(2, 3).parameters())
    assert rows(model, example) == {
        "(model)": ["Model", "[(4, 5, 1), (4, 1)]"],
        "embed": ["Embedding", "(4, 5, 2)", "14"],
        "rnn": ["LSTM", "[(4, 5, 3), (1, 4, 3), (1, 4, 3)]", str(lstm)],
        "head": ["Linear", "(4, 5, 1) or (4, 1) in 2 calls", "4"],
        "spare": ["Linear", "not called", "2"],
    }


@pytest.mark.parametrize("example", [np.ones((5, 2)), pd.DataFrame({"a": [1] * 5, "b": 0.5})])
def test_host_data_takes_the_models_dtype_and_device(device, example):
    model = nn.Linear(2, 1)
    with bn.use_device("cpu"):
        assert rows(model, example) == {"(model)": ["Linear", "(5, 1)", "3"]}


class Restless(nn.Module):
    """Changes everything that it can reach."""

    def __init__(self):
        self.norm, self.drop = nn.BatchNorm1d(2), nn.Dropout().eval()
        self.register_buffer("calls", bn.zeros(()))
        self.cache, self.notes = [], SimpleNamespace(count=0)

    def forward(self, x, error=None):
        self.calls += 1
        self.cache.append(x)
        self.notes.count += 1
        self.last = x
        x += bn.random.normal(x.shape)
        if error:
            raise error
        return self.drop(self.norm(x))


@pytest.mark.parametrize("error", [None, KeyboardInterrupt()])
def test_nothing_is_changed_even_if_the_model_raises(error):
    model, x = Restless(), bn.ones((3, 2))
    before = values(model), x.tolist(), bn.random.get_state().tolist()
    if error:
        with pytest.raises(KeyboardInterrupt) as caught:
            model.summary((x, error))
        assert caught.value is error
    else:
        model.summary(x)
    assert (values(model), x.tolist(), bn.random.get_state().tolist()) == before
    assert [module.training for module in model.modules()] == [True, True, False]
    assert (model.cache, model.notes.count, hasattr(model, "last")) == ([], 0, False)


def test_a_compiled_step_is_not_retraced_after_a_summary(capsys):
    model = cnn(nn)
    run, x = bn.jit(lambda x: print("traced") or model(x)), bn.ones((2, 3, 13, 10))
    run(x)
    model.summary(x)
    run(x)
    assert (capsys.readouterr().out, model[0][1].num_batches_tracked.item()) == ("traced\n", 2)


def test_an_example_stays_on_the_tape():
    leaf = bn.asarray([1.0, 2.0], requires_grad=True)
    doubled = leaf * 2
    nn.ReLU().summary(leaf)
    nn.ReLU().summary(doubled)
    assert (doubled + leaf).sum().backward()[leaf].tolist() == [3, 3]


def test_bad_input():
    with pytest.raises(bn.ShapeError, match=r"\(5, 3\)"):
        nn.Linear(2, 1).summary(bn.ones((5, 3)))
    with pytest.raises(bn.TraceError, match="outside jit"):
        bn.jit(nn.Linear(2, 1).summary)(bn.ones(2))
