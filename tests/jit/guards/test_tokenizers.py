"""A model's tokenizer keeps native state, which matters only to a function that uses it."""

import pytest
from tokenizers import Tokenizer, models

import burnish as bn
from burnish import nn


class Model(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(2, 2)]
        self.tokenizer = bn.models.Tokenizer(Tokenizer(models.BPE({"a": 0, "b": 1}, [])))

    def forward(self, x, name="weight"):
        return x @ getattr(self.layers[0], name)


def test_a_computed_name_in_a_layer_leaves_the_replay():
    compiled, x = bn.jit(Model()), bn.ones(2)
    compiled(x), compiled(x)
    assert compiled.explain(x).startswith("python: not run again")


@pytest.mark.parametrize(
    "count",
    [
        lambda tokenizer: len(tokenizer.encode("ab")),
        lambda tokenizer, name="backend": len(getattr([tokenizer][0], name).encode("ab")),
        lambda tokenizer, name="_backend": len(getattr(tokenizer, name).encode("ab")),
    ],
)
def test_a_function_that_uses_the_tokenizer_sees_it_change(count):
    model, x = Model(), bn.ones(2)
    compiled = bn.jit(lambda x: model(x).sum() * 0 + count(model.tokenizer))
    assert [compiled(x).item() for _ in range(3)] == [2, 2, 2]
    model.tokenizer.backend.add_tokens(["ab"])
    assert compiled(x).item() == 1
