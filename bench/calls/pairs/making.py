"""Calls that make a tensor, change its dtype, or draw random numbers."""

import numpy as np

from calls.operands import Array
from calls.pair import Pair, alike, unlike


def _shapes(results: list[Array]) -> list[Array]:
    return [np.array(result.shape) for result in results]


_DRAWS = {
    "bn.random.normal((r, c), dtype=dtype)": "torch.randn((r, c), dtype=dtype)",
    "bn.random.uniform((r, c), dtype=dtype)": "torch.rand((r, c), dtype=dtype)",
    "bn.random.integers((r, c), high=100)": "torch.randint(100, (r, c))",
    "bn.random.bernoulli((r, c), p=0.3)": "torch.empty((r, c), dtype=torch.bool).bernoulli_(0.3)",
    "bn.random.permutation(n)": "torch.randperm(n)",
    "bn.random.categorical(logits=x)": "torch.multinomial(torch.softmax(x, -1), 1)[:, 0]",
}

PAIRS = [
    *alike("bn.zeros((r, c), dtype=dtype)", "bn.ones((r, c), dtype=dtype)"),
    *alike("bn.full((r, c), 2.5, dtype=dtype)", "bn.eye(r, dtype=dtype)", "bn.arange(n)"),
    *alike("bn.zeros_like(x)", "bn.ones_like(x)", "bn.full_like(x, 2.5)"),
    *alike("bn.linspace(0, 1, n, dtype=dtype)", "bn.asarray(x, copy=True)"),
    *alike("bn.asarray([0.5] * c, dtype=dtype)", "row.tolist()", "scalar.item()"),
    *alike("bn.frombuffer(bytearray(4 * n), dtype=bn.int32)"),
    Pair("bn.empty((r, c), dtype=dtype)", observe=_shapes),
    Pair("bn.empty_like(x)", observe=_shapes),
    *unlike(
        {
            "bn.bitcast(naturals, bn.uint32)": "naturals.view(torch.uint32)",
            "bn.astype(x, bn.float64)": "x.to(torch.float64, copy=True)",
            "bn.astype(x, bn.bfloat16)": "x.to(torch.bfloat16, copy=True)",
            "bn.astype(x, bn.int32)": "x.to(torch.int32)",
            "bn.astype(ints, dtype)": "ints.to(dtype)",
        }
    ),
    *(Pair(ours, theirs, random=True) for ours, theirs in _DRAWS.items()),
]
