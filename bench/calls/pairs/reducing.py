"""Reductions, running totals, sorting, searching and sets."""

from calls.pair import Pair, alike, first, unlike


def _each_way(name: str, operand: str = "x", peer: str = "", options: str = "") -> list[Pair]:
    """Return a reduction of the whole matrix, of its columns and of its rows."""
    return [
        Pair(f"bn.{name}({operand}{axis})", f"torch.{peer or name}({operand}{dim}{options})")
        for axis, dim in [("", ""), (", axis=0", ", 0"), (", axis=1", ", 1")]
    ]


PAIRS = [
    *_each_way("sum"),
    *_each_way("mean"),
    *_each_way("max", peer="amax"),
    *_each_way("argmax"),
    *_each_way("var", options=", correction=0"),
    *alike("bn.sum(image, axis=(0, 2, 3))", "bn.sum(points, axis=1)", "bn.sum(points, axis=0)"),
    *alike("bn.sum(mask)", "bn.prod(factors, axis=1)", "bn.argmin(x, axis=1)"),
    *alike("bn.std(x, axis=1, correction=1)", "bn.logsumexp(x, axis=1)", "bn.logsumexp(x, axis=0)"),
    *alike("bn.any(mask, axis=1)", "bn.all(mask)", "bn.all(ones)", "bn.count_nonzero(sparse)"),
    *alike("bn.cumsum(x, axis=0)", "bn.cumsum(x, axis=1)", "bn.cumprod(factors, axis=1)"),
    *alike("bn.diff(x)", "bn.bincount(bins)", "bn.bincount(bins, v)", "bn.allclose(ones, twin)"),
    *alike("bn.quantile(x, 0.37, axis=1)", "bn.searchsorted(ascending, x)", "bn.argwhere(sparse)"),
    *alike("bn.isin(ties, wanted)", "bn.unique(ties)"),
    *unlike(
        {
            "bn.min(x, axis=1)": "torch.amin(x, 1)",
            "bn.cumulative_sum(v)": "torch.cumsum(v, 0)",
            "bn.cumulative_prod(factors, axis=0)": "torch.cumprod(factors, 0)",
            "bn.median(odd, axis=1)": "torch.median(odd, 1).values",
            "bn.array_equal(ones, twin)": "torch.equal(ones, twin)",
            "bn.sort(v)": "torch.sort(v).values",
            "bn.sort(x)": "torch.sort(x).values",
            "bn.argsort(x)": "torch.argsort(x, stable=True)",
            "bn.argsort(places)": "torch.argsort(places, stable=True)",
            "bn.nonzero(mask)": "torch.nonzero(mask, as_tuple=True)",
            "bn.unique_values(bins)": "torch.unique(bins)",
            "bn.unique_counts(ties)": "torch.unique(ties, return_counts=True)",
            "bn.unique_inverse(ties)": "torch.unique(ties, return_inverse=True)",
            "bn.unique_all(bins)": "np.unique_all(bins)",
        }
    ),
    # PyTorch does not say which of two equal elements it picks.
    *(Pair(f"bn.topk({call})", observe=first) for call in ("v, 10", "x, 2", "x, c // 4")),
]
