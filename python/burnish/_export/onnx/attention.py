"""Attention, by way of the whole matrix of scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from burnish._export.onnx import reductions, views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.formulas import Size, quotient
from burnish._export.onnx.products import multiply
from burnish._export.onnx.shapes import ranked
from burnish._export.onnx.source import Node


class _Attention:
    """What the output and the gradients share.

    The queries of the heads that share a key are rows of one matrix. Without `limits`, some query
    sees each key, and each query sees some key unless the mask hides it.
    """

    def __init__(
        self,
        operands: list[Value],
        scale: float,
        mask: Value | None,
        limits: Value | None,
        is_causal: bool = False,
        softcap: float | None = None,
    ) -> None:
        self.query, self.key, self.value = query, key, value = operands
        self.heads, self.shared = query.shape[-3], key.shape[-3]
        self.length, self.last = query.shape[-2], query.rank - 1
        self.group, self.scale = quotient(self.heads, self.shared), query.like(scale)

        places = views.positions(key.builder, key.shape[-2])
        column = views.reshape(places, (key.shape[-2], 1))
        visible = places <= column if is_causal else None
        self.sees_any = key.builder.constant(True, "bool")
        if limits is not None:
            columns = views.with_rank(limits, key.rank)
            limits = views.narrow(columns, self.last, 0, 1)
            visible, self.sees_any = places < limits, limits > 0
            if columns.shape[-1] != 1:
                starts = views.narrow(columns, self.last, 1, 1)
                visible, self.sees_any = visible & (starts <= places), starts < limits
            # A probability of 0 would not cancel a NaN in a key or a value that no query sees.
            is_seen = column < self._longest(limits)
            self.key, self.value = is_seen.select(key, 0), is_seen.select(value, 0)

        scores = self.by_head(multiply(self.grouped(query), views.swap_last(key)) * self.scale)
        self.slopes = self.scale
        if softcap is not None:
            shares = (scores * query.like(1 / softcap)).apply("Tanh")
            scores = shares * query.like(softcap)
            self.slopes = self.grouped(query.like(1) - shares * shares) * self.scale
        if mask is not None:
            allowed = mask if mask.dtype == "bool" else ~mask.equals(-math.inf)
            counted = allowed if visible is None else allowed & visible
            scores, visible = (scores, counted) if allowed is mask else (scores + mask, visible)
            self.sees_any = reductions.any_over(views.with_rank(counted, key.rank), [self.last])
        self.scores = scores if visible is None else visible.select(scores, -math.inf)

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

    def gradients(self, cotangent: Value, deltas: Value) -> list[Value]:
        """Return those by the query, the key and the value."""
        chances = self.grouped(self.sees_any.select(self.chances(), 0))
        cotangent = self.grouped(cotangent)
        by_chances = multiply(cotangent, views.swap_last(self.value))
        by_products = chances * (by_chances - self.grouped(deltas)) * self.slopes
        return [
            self.by_head(multiply(by_products, self.key)),
            multiply(views.swap_last(by_products), self.grouped(self.query)),
            multiply(views.swap_last(chances), cotangent),
        ]


def _of_primitive(node: Node, inputs: Sequence[Value], masks: Sequence[Value]) -> _Attention:
    # The limits and the mask stay compact.
    operands = views.whole(node, inputs[:3])
    mask, softcap = masks[0] if masks else None, node.keys.get("softcap")
    return _Attention(operands, node["scale"], mask, inputs[3], softcap=softcap)


def forward(node: Node, *inputs: Value) -> list[Value]:
    # Only the gradients take the statistics, and ours work the probabilities out again instead.
    return [_of_primitive(node, inputs, inputs[4:]).output(), inputs[0].like(math.nan)]


def gradients(node: Node, *inputs: Value) -> list[Value]:
    whole = views.whole(node, inputs)
    return _of_primitive(node, inputs, inputs[7:]).gradients(whole[4], whole[6])


def layer(node: Node, *inputs: Value) -> Value | None:
    """Return the composite, if it needs no limits but those of a causal mask."""
    primitive = next((each for each in node["body"].nodes if each.op == "attention"), None)
    if primitive is None or node["has_kv_lengths"] or primitive.inputs[3].shape[-1] != 1:
        return None
    queries, keys = (each.shape[-2] for each in primitive.inputs[:2])
    if node["has_q_offset"] and not (inputs[-1].is_all(0) and queries == keys):
        return None
    operands, mask = views.whole(primitive, inputs[:3]), inputs[3] if node["has_mask"] else None
    softcap = primitive.keys.get("softcap")
    output = _Attention(operands, node["scale"], mask, None, node["causal"], softcap).output()
    return views.reshape(output, node["body"].outputs[0].shape)
