"""Attention, by way of the whole matrix of scores."""

from __future__ import annotations

import math

from burnish._export.onnx import reductions, views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.products import multiply
from burnish._export.onnx.sizes import Size, ranked
from burnish._export.onnx.source import Node, fixed


class _Attention:
    """What the parts share. The queries of the heads that share a key are rows of one matrix."""

    def __init__(
        self, node: Node, operands: list[Value], limits: Value, mask: Value | None
    ) -> None:
        self.query, key, value = operands
        self.heads, self.shared = self.query.shape[-3], key.shape[-3]
        self.length, self.last = self.query.shape[-2], self.query.rank - 1
        self.group = 1
        if self.heads != self.shared:
            self.group = fixed(node, self.heads) // fixed(node, self.shared)
        self.scale = self.query.like(node["scale"])

        count = key.shape[-2]
        places, limits = views.positions(key.builder, count), views.with_rank(limits, key.rank)
        is_seen = views.reshape(places, (count, 1)) < self._longest(limits)
        # A probability of 0 would not cancel a NaN in a key or a value that no query sees.
        self.key, self.value = is_seen.select(key, 0), is_seen.select(value, 0)

        scores = self.by_head(multiply(self.grouped(self.query), views.swap_last(key)) * self.scale)
        is_unlimited = isinstance(count, int) and limits.is_all(count)
        visible = None if is_unlimited else places < limits
        counted = visible
        if mask is not None:
            allowed = mask if mask.dtype == "bool" else ~mask.equals(-math.inf)
            counted = allowed if visible is None else allowed & visible
            scores, visible = (scores, counted) if allowed is mask else (scores + mask, visible)
        self.scores = scores if visible is None else visible.select(scores, -math.inf)
        self.sees_any = limits > 0
        if mask is not None and counted is not None:
            self.sees_any = reductions.any_over(views.with_rank(counted, key.rank), [self.last])

    def _longest(self, limits: Value) -> Value:
        """Return how many keys of each shared head any query sees."""
        longest = reductions.over("ReduceMax", limits, [self.last - 1])
        if longest.shape[-3] == 1:
            return longest
        grouped = views.reshape(longest, (*longest.shape[:-3], self.shared, self.group, 1))
        return reductions.over("ReduceMax", grouped, [self.last - 1])

    def _regrouped(self, x: Value, heads: Size, rows: Size) -> Value:
        return views.reshape(x, (*ranked(x.shape, self.last + 1)[:-3], heads, rows, x.shape[-1]))

    def grouped(self, x: Value) -> Value:
        return self._regrouped(x, self.shared, self.group * self.length)

    def by_head(self, x: Value) -> Value:
        return self._regrouped(x, self.heads, self.length)

    def chances(self) -> Value:
        """Return the probabilities, which are NaN for a query that sees no key."""
        return self.scores.apply("Softmax", axis=-1)

    def output(self) -> Value:
        mixed = self.by_head(multiply(self.grouped(self.chances()), self.value))
        return self.sees_any.select(mixed, 0)

    def gradient(self, part: str, cotangent: Value, overlaps: Value) -> Value:
        chances = self.grouped(self.sees_any.select(self.chances(), 0))
        cotangent = self.grouped(cotangent)
        if part == "value_grad":
            return multiply(views.swap_last(chances), cotangent)
        by_chances = multiply(cotangent, views.swap_last(self.value))
        by_products = chances * (by_chances - self.grouped(overlaps)) * self.scale
        if part == "query_grad":
            return self.by_head(multiply(by_products, self.key))
        return multiply(views.swap_last(by_products), self.grouped(self.query))


def attention(node: Node, *inputs: Value) -> Value:
    part = node["part"]
    if part == "statistics":
        # Only the gradients take these, and ours work the probabilities out again instead.
        return inputs[0].like(math.nan)
    # The limits and the mask stay compact.
    whole, masks = views.whole(node, inputs), inputs[4:] if part == "output" else inputs[7:]
    shared = _Attention(node, whole[:3], inputs[3], masks[0] if masks else None)
    return shared.output() if part == "output" else shared.gradient(part, whole[4], whole[6])
