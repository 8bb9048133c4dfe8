"""Random programs whose launches the compiler is likely to join.

They add to those of `programs.py`: maps across views, reductions side by side, the tails of
products, and several updates of state in a row.
"""

import random

from ops.programs import LEAF_BOUND, Builder, Program, steps_of

EXTENTS = [
    (1, 2, 3),
    (2, 3, 4, 6),
    (8, 17),
    (2, 16, 33),
    (2, 128, 130),
    (1, 64, 300),
    (4, 50, 2100),
]


class Neighbours(Builder):
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.fixed_axes = None
        super().__init__(self.random.randrange, "float32", True, 2**23, EXTENTS)

    def axes(self, value):
        return self.fixed_axes or super().axes(value)

    def permute(self, a):
        axes = tuple(self.random.sample(range(a.rank), a.rank))
        return self.emit(f"xp.permute_dims({a}, {axes})", [a.shape[i] for i in axes], a.bound)

    def mapped(self, a):
        return self.pick([self.unary, self.binary, self.binary, self.add_positions])(a)

    def across_views(self, a):
        for _ in range(1 + self.below(2)):
            a = self.pick([self.reshape, self.reshape, self.permute])(a)
        return self.pick([self.mapped, self.mapped, self.reduce, self.normalise])(a)

    def siblings(self, a):
        operands, axes = [a, self.mapped(a), self.shaped(a.shape)], self.axes(a)
        self.fixed_axes = axes
        reduced = [self.reduce(operand) for operand in operands]
        self.fixed_axes = None
        return self.binary(self.pick(reduced))

    def tail(self, a):
        a = self.pick([self.matmul, self.convolve])(a)
        for _ in range(1 + self.below(3)):
            steps = [self.mapped, self.cast] + [self.across_views, self.concat] * bool(a.rank)
            a = self.pick(steps)(a)
        return a

    def updates(self, _):
        """All the new values are made before any is assigned, so they may be swaps."""
        leaves = self.random.sample(self.leaves, min(len(self.leaves), 3))
        values = [self.mapped(self.pick([x, self.shaped(x.shape)])) for x in leaves]
        values = [self.within(value, LEAF_BOUND) for value in values]
        for leaf, value in zip(leaves, values, strict=True):
            self.lines.append(f"{leaf} = xp.assign({leaf}, {value})")


def neighbours(seed):
    b = Neighbours(seed)
    for _ in range(1 + b.below(3)):
        b.any_leaf()
    for_scalars, for_arrays = steps_of(b, writes=True)
    for_arrays += [b.across_views] * 12 + [b.siblings, b.updates] * 5 + [b.tail] * 8
    for _ in range(b.pick([2, 3, 6])):
        operand = b.operand()
        b.pick(for_arrays if operand.rank else for_scalars)(operand)
    outputs = ", ".join(f"xp.copy({v})" if v in b.leaves else v.name for v in b.outputs())
    leaves = ", ".join(map(str, b.leaves))
    lines = [f"def program(xp, {leaves}):", *b.lines, f"return [{outputs}], [{leaves}]"]
    return Program("\n    ".join(lines), b.dtype, b.exact, [leaf.shape for leaf in b.leaves])
