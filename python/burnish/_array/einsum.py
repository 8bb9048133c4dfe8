"""`einsum`, as a sequence of matrix products."""

from __future__ import annotations

import heapq
import itertools
import math
import re
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from burnish import _core
from burnish._array.common import cast, compiled, promoted, widened
from burnish._array.matrices import diagonal
from burnish._base._sizes import example, is_always, stretches
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["einsum"]

# A letter, or for an axis under an ellipsis, its place counted from the ellipsis's end.
Label = str | int

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor, with a label for each axis."""

    x: Tensor
    labels: list[Label]

    def grouped(self, *groups: list[Label]) -> Tensor:
        """Return the tensor with one axis for each group of labels."""
        order = [[self.labels.index(label) for label in group] for group in groups]
        sizes = [math.prod(self.x.shape[axis] for axis in axes) for axes in order]
        return _core.permute_dims(self.x, [*itertools.chain(*order)]).reshape(sizes)


def _split(text: str) -> tuple[str, bool, str]:
    """Return the letters before the ellipsis, whether there is one, and the letters after it."""
    match = _TERM.fullmatch(text)
    if match is None:
        reason = f"expected subscripts of letters and at most one '...', got {text!r}"
        raise ArgumentError("", reason, {"subscripts": text})
    return match[1], bool(match[2]), match[3]


def _parse(subscripts: str, operands: list[Tensor]) -> tuple[list[_Term], list[Label]]:
    """Return the labelled operands, and the labels of the result."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands):
        reason = (
            f"the subscripts {subscripts!r} expected {len(texts)} operands, got {len(operands)}"
        )
        raise ArgumentError("", reason, {"subscripts": subscripts})
    terms, widest = [], 0
    for place, (text, x) in enumerate(zip(texts, operands, strict=True)):
        before, dots, after = _split(text)
        hidden = x.ndim - len(before + after)
        if hidden < 0 or (hidden and not dots):
            count = f"{'at least ' * dots}{len(before + after)}"
            reason = f"{text!r} expected {count} axes in operand {place}, got shape {x.shape}"
            raise ShapeError("", reason, {"operand": place, "shape": x.shape})
        terms.append(_Term(x, [*before, *range(-hidden, 0), *after]))
        widest = max(widest, hidden)
    uses = Counter(filter(str.isalpha, inputs))
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in uses if uses[letter] == 1))
    before, dots, after = _split(output)
    letters = before + after
    if len(set(letters)) < len(letters) or not set(letters) <= set(uses):
        reason = f"expected an output of distinct labels from {inputs!r}, got {output!r}"
        raise ArgumentError("", reason, {"subscripts": subscripts})
    if widest and not dots:
        reason = f"'...' stands for {widest} axes, so the output expected it too, got {output!r}"
        raise ArgumentError("", reason, {"subscripts": subscripts})
    return terms, [*before, *range(-widest, 0), *after]


def _sizes(terms: list[_Term]) -> dict[Label, int]:
    """Return the size of each label. A size of 1 broadcasts, but not within one operand."""
    sizes: dict[Label, int] = {}
    for place, (x, labels) in enumerate(terms):
        own: dict[Label, int] = {}
        for label, size in zip(labels, x.shape, strict=True):
            known = own.get(label, sizes.get(label, 1))
            if label in own:
                full = size if size == known else None
            elif is_always(known, 1):
                full = size
            else:
                full = known if stretches(size, known) else size if known == 1 else None
            if full is None:
                name = repr(label) if isinstance(label, str) else f"axis {label} of '...'"
                reason = f"expected size {known} for {name}, got {size} in operand {place}"
                details = {"operand": place, "shape": x.shape}
                raise ShapeError("", f"{reason}, of shape {x.shape}", details)
            own[label], sizes[label] = size, sizes[label] if label in own else full
    return sizes


def _distinct(term: _Term) -> _Term:
    """Drop each axis of size 1, and take the diagonal of axes that share a label."""
    shape = term.x.shape
    axes = [axis for axis, size in enumerate(shape) if not is_always(size, 1)]
    labels, x = [term.labels[axis] for axis in axes], term.x.reshape([shape[axis] for axis in axes])
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        x = diagonal(x, axis1=first, axis2=second)
        del labels[second]
        labels.append(labels.pop(first))
    return _Term(x, labels)


def _summed(term: _Term, kept: set[Label]) -> _Term:
    """Sum over each label that is not `kept`. The dtype stays, so a sum of bools is `any`."""
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    if axes:
        x = x.any(axes) if x.dtype.kind == "b" else x.sum(axes, x.dtype)
    return _Term(x, [label for label in labels if label in kept])


def _product(a: _Term, b: _Term, kept: set[Label], sizes: dict[Label, int]) -> _Term:
    """Multiply two terms, and sum over the labels that they share and that are not `kept`."""
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in kept]
    inner = [label for label in shared if label not in kept]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    left, right = a.grouped(batch, rows, inner), b.grouped(batch, inner, columns)
    if not inner:
        x = left * right
    elif batch and not rows and not columns:
        # Many dot products make one pass, where `matmul` would start a kernel for each.
        x = _summed(_Term(left * right.mT, [0, 1, 2]), {0}).x
    else:
        x = left @ right
    labels = batch + rows + columns
    return _Term(x.reshape([sizes[label] for label in labels]), labels)


def _contracted(given: list[_Term], output: list[Label], sizes: dict[Label, int]) -> _Term:
    """Multiply all the terms, taking first each pair whose product frees the most memory."""
    uses = Counter(itertools.chain(output, *(term.labels for term in given)))
    terms: dict[int, _Term] = {}
    pairs: list[tuple[bool, int, int, int]] = []
    keys = itertools.count()

    def kept(*group: _Term) -> set[Label]:
        within = Counter(itertools.chain(*(term.labels for term in group)))
        return {label for label in within if uses[label] > within[label]}

    def add(term: _Term) -> None:
        # No other product changes what a pair keeps, so its cost is worked out once.
        key = next(keys)
        for other_key, other in terms.items():
            growth = math.prod(sizes[n] for n in kept(term, other)) - term.x.size - other.x.size
            is_outer = set(term.labels).isdisjoint(other.labels)
            heapq.heappush(pairs, (is_outer, example(growth), other_key, key))
        terms[key] = term

    for term in given:
        add(_summed(term, kept(term)))
    while len(terms) > 1:
        *_, first, second = heapq.heappop(pairs)
        if first in terms and second in terms:
            a, b = terms.pop(first), terms.pop(second)
            product = _product(a, b, kept(a, b), sizes)
            uses.subtract(a.labels + b.labels)
            uses.update(product.labels)
            add(product)
    return terms.popitem()[1]


@compiled
def einsum(subscripts: str, /, *operands: _TensorLike, optimize: object = True) -> Tensor:
    """A sum of products, in NumPy's notation: `"ij,jk->ik"` is a matrix product.

    A label that the output lacks is summed over, one that an operand repeats takes a diagonal, and
    `...` stands for axes that broadcast. With no `->`, the output has the labels that occur once,
    in alphabetical order. Operands are always multiplied in pairs, in an order that keeps the
    products small, so `optimize` has no effect.

    >>> x = bn.asarray([[1, 2], [3, 4]])
    >>> bn.einsum("ij,jk->ik", x, x).tolist(), bn.einsum("ii", x).item()
    ([[7, 10], [15, 22]], 5)
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum: subscripts must be a str, got {type(subscripts).__name__}")
    inputs = promoted(*operands) if operands else []
    terms, output = _parse(subscripts, inputs)
    sizes, dtype = _sizes(terms), inputs[0].dtype
    if dtype.kind == "f":
        terms = [_Term(widened(x), labels) for x, labels in terms]
    result = _contracted([_distinct(term) for term in terms], output, sizes)
    groups = [[label] if label in result.labels else [] for label in output]
    return cast(result.grouped(*groups), dtype)
