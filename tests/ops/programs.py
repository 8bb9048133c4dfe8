"""A Hypothesis strategy for random tensor programs.

A program is the source of a Python function, so that a failure prints as code that can be run.
It computes with a namespace `xp` from `interpreters.py`.

The builder tracks a bound on every value, and brings a value back into range before it can lose
precision. So an exact program holds only whole numbers, and has one right answer in any order of
evaluation, even in float32. A smooth program has no kinks and stays well conditioned.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

LEAF_BOUND = 4
MAX_SIZE = 150_000
MAX_RANK = 4
EXTENTS = [
    *[(2, 3), (3, 4), (4,), (1, 2, 5), (0, 1, 3)],
    *[(8, 17), (2, 16, 33), (3, 65), (10, 129)],
    *[(2, 700), (37, 48), (3, 260), (370,), (3, 5000), (2, 70_000)],
]


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    bound: float

    def __str__(self):
        return self.name

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def rank(self):
        return len(self.shape)


@dataclass(frozen=True, repr=False)
class Program:
    """`program(xp, *leaves)` gives a list of outputs, and the leaves as it has left them."""

    source: str
    dtype: str
    exact: bool
    shapes: list

    def function(self):
        namespace = {}
        exec(self.source, namespace)
        return namespace["program"]

    def draw_leaves(self, rng):
        if self.exact:
            drawn = [rng.integers(-LEAF_BOUND, LEAF_BOUND + 1, shape) for shape in self.shapes]
        else:
            drawn = [rng.uniform(-2, 2, shape) for shape in self.shapes]
        return [np.array(array).astype(self.dtype) for array in drawn]

    def __repr__(self):
        return f"\n# {self.dtype} leaves of shapes {self.shapes}\n{self.source}\n"


def broadcasts(shape, target):
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(n in (1, m) for n, m in pairs)


def replaced(shape, axis, *extents):
    return (*shape[:axis], *extents, *shape[axis + 1 :])


class Builder:
    """Holds the lines so far. Each of its steps takes a value and adds lines that use it."""

    def __init__(self, below, dtype, exact, limit, extents):
        self.below, self.dtype, self.exact, self.limit = below, dtype, exact, limit
        self.floats = dtype.startswith("float")
        self.extents = self.pick(extents)
        self.lines, self.values, self.leaves = [], [], []

    def pick(self, options):
        options = list(options)
        return options[self.below(len(options))]

    def extent(self, others):
        """A length that keeps a tensor in size, given the product of its other lengths."""
        return self.pick([n for n in self.extents if n * others <= MAX_SIZE] or [1])

    def leaf(self, shape):
        value = Value(f"x{len(self.leaves)}", tuple(shape), LEAF_BOUND)
        self.leaves.append(value)
        self.values.append(value)
        return value

    def any_leaf(self):
        shape = []
        for _ in range(self.pick([2, 2, 3, 1, 4, 0])):
            shape.insert(self.below(len(shape) + 1), self.extent(max(math.prod(shape), 1)))
        return self.leaf(shape)

    def emit(self, expression, shape, bound):
        value = Value(f"v{len(self.lines)}", tuple(shape), bound)
        self.lines.append(f"{value} = {expression}")
        self.values.append(value)
        return value

    def within(self, value, bound):
        if value.bound <= max(bound, LEAF_BOUND):
            return value
        tamed = f"{value} % 7 - 3" if self.exact else f"xp.sin({value})"
        return self.emit(tamed, value.shape, 3 if self.exact else 1)

    def operand(self):
        """Mostly the newest value, for long chains, and otherwise any, for shared ones."""
        return self.values[-1] if self.below(5) < 3 else self.pick(self.values)

    def partner(self, shape):
        """A value that broadcasts to `shape`, by preference one that is already in use."""
        how = self.below(6)
        fitting = [v for v in reversed(self.values) if broadcasts(v.shape, shape)]
        alike = [v for v in reversed(self.values) if v.size == math.prod(shape) and v.rank]
        if how < 3 and fitting:
            return self.pick(fitting)
        if how < 5 and alike:
            return self.scrambled(self.pick(alike), shape)
        tail = shape[self.below(len(shape) + 1) :]
        return self.leaf([self.pick([n, n, 1]) for n in tail])

    def shaped(self, shape):
        value = self.partner(shape)
        if value.shape == shape:
            return value
        return self.emit(f"xp.broadcast_to({value}, {shape})", shape, value.bound)

    def scrambled(self, value, shape):
        """The same elements in other places, which an in-place kernel would trample."""
        value = self.pick([self.flip, self.permute])(value)
        if value.shape == shape:
            return value
        return self.emit(f"{value}.reshape({shape})", shape, value.bound)

    def axes(self, value):
        return tuple(axis for axis in range(value.rank) if self.below(2)) or (value.rank - 1,)

    def key(self, shape):
        """A basic index as text, and the shape that it selects."""
        parts, selected = [], []
        for n in shape:
            how = self.below(5) if n else 0
            if how == 4:
                parts.append(str(self.below(2 * n) - n))
                continue
            start, stop = (self.below(n // 2 + 1), n - self.below((n + 1) // 2)) if n else (0, 0)
            step = self.pick([2, 3, -1, -2]) if how == 3 else 1
            part = slice(None) if how < 2 else slice(start, stop, step)
            part = slice(stop, start or None, step) if step < 0 else part
            parts.append(":" if how < 2 else f"{part.start}:{part.stop}:{part.step}")
            selected.append(len(range(n)[part]))
        return f"xp.s_[{', '.join(parts) or '...'}]", tuple(selected)

    def outputs(self):
        """The values that nothing uses, less a few left as dead code, and some that are used."""
        mentions = Counter(re.findall(r"v\d+", " ".join(self.lines)))
        unused = [v for v in self.values[:-1] if mentions[v.name] == 1 and self.below(8) < 7]
        return [self.values[-1], *unused, *(self.pick(self.values) for _ in range(self.below(3)))]

    # Elementwise steps

    def unary(self, a):
        if not self.exact:
            forms = ["xp.tanh({0})", "xp.sin({0})", "xp.sigmoid({0})", "xp.exp(-{0} * {0})"]
            forms += ["1 / xp.sqrt(1 + {0} ** 2)", "xp.log(2 + xp.cos({0}))"]
            return self.emit(self.pick(forms).format(a), a.shape, 1.1)
        a = self.within(a, self.limit / 4)
        forms = ["-{0}", "abs({0})", "xp.relu({0})", "{0} + 1", "2 - {0}", "{0} * 2", "{0} * 1"]
        forms += ["{0} + 0", "{0} * 0", "{0} % 5", "xp.clip({0}, -1, 2)", "xp.sign({0})"]
        return self.emit(self.pick(forms).format(a), a.shape, 2 * a.bound + 4)

    def binary(self, a):
        forms = ["{0} + {1}", "{0} - {1}", "{0} * {1}"]
        if self.exact:
            forms += ["xp.maximum({0}, {1})", "xp.minimum({0}, {1})"]
            forms += ["xp.where({0} > {1}, {0} + 1, {1})", "xp.where({0} == {1}, 3, {0} - {1})"]
        else:
            forms += ["{0} / (1 + {1} ** 2)"]
        if not self.floats:
            forms += ["{0} ^ {1}", "{0} & {1}", "{0} // (abs({1} % 5) + 1)"]
        form, b = self.pick(forms), self.partner(a.shape)
        product = form == "{0} * {1}"
        a, b = (
            self.within(v, math.sqrt(self.limit) if product else self.limit / 3) for v in (a, b)
        )
        bound = a.bound * b.bound if product else a.bound + b.bound + 3
        return self.emit(form.format(*self.pick([(a, b), (b, a)])), a.shape, bound)

    def cast(self, a):
        """There and back through a dtype that wraps, drops the gradient or changes nothing."""
        through = self.pick(["int64", "int8", "bool", "float64", "float32", "uint8"])
        if through.startswith("float") or self.floats:
            a = self.emit(f"{a} % 100", a.shape, 100)
        return self.emit(self.restored(f"xp.astype({a}, {through!r})"), a.shape, max(a.bound, 255))

    def restored(self, expression):
        return f"xp.astype({expression}, {self.dtype!r})"

    def add_positions(self, a):
        a = self.within(a, self.limit / 2)
        positions = self.restored(f"xp.arange({a.size}).reshape({a.shape}) % 3")
        return self.emit(f"{a} + {positions}", a.shape, a.bound + 2)

    # Views

    def permute(self, a):
        left = list(range(a.rank)[::-1])
        axes = tuple(left.pop(self.below(len(left))) for _ in range(a.rank))
        return self.emit(f"xp.permute_dims({a}, {axes})", [a.shape[i] for i in axes], a.bound)

    def flip(self, a):
        return self.emit(f"xp.flip({a}, {self.axes(a)})", a.shape, a.bound)

    def reshape(self, a):
        axis = self.below(a.rank)
        n = a.shape[axis]
        shapes = [a.shape[::-1], (*a.shape[:axis], math.prod(a.shape[axis:]))]
        shapes += [(math.prod(a.shape[: axis + 1]), *a.shape[axis + 1 :])]
        if a.rank < MAX_RANK:
            shapes += [replaced(a.shape, axis, n // d, d) for d in (1, 2, 3, 5) if n % d == 0]
        shape = self.pick(shapes)
        return self.emit(f"{a}.reshape({shape})", shape, a.bound)

    def select(self, a):
        key, shape = self.key(a.shape)
        return self.emit(f"xp.get({a}, {key})", shape, a.bound)

    def broadcast(self, a):
        axis = self.below(a.rank + 1)
        if a.rank == MAX_RANK:
            return self.permute(a)
        thin, shape = ((*a.shape[:axis], n, *a.shape[axis:]) for n in (1, self.extent(a.size)))
        return self.emit(f"xp.broadcast_to({a}.reshape({thin}), {shape})", shape, a.bound)

    # Reductions

    def reduce(self, a, keepdims=None):
        axes, keepdims = self.axes(a), bool(self.below(2)) if keepdims is None else keepdims
        count = math.prod(a.shape[axis] for axis in axes)
        names = ["sum", "sum", "max", "min"] if self.exact else ["mean", "logsumexp", "sum"]
        name = self.pick(names) if count else "sum"
        shape = [1 if i in axes else n for i, n in enumerate(a.shape) if keepdims or i not in axes]
        expression = f"xp.{name}({{}}, {axes}, keepdims={keepdims})"
        if name != "sum":
            return self.emit(expression.format(a), shape, a.bound + (name == "logsumexp") * 12)
        if not self.exact:
            return self.emit(f"{expression.format(a)} / {max(count, 1)}", shape, a.bound)
        a = self.within(a, self.limit / max(count, 1))
        return self.emit(self.restored(expression.format(a)), shape, a.bound * count)

    def normalise(self, a):
        """A reduction that is broadcast back, along the axis it came from or across it."""
        a = self.within(a, self.limit / 2)
        reduced = self.reduce(a, keepdims=bool(self.below(4)))
        if not broadcasts(reduced.shape, a.shape):
            return reduced
        reduced = self.within(reduced, self.limit / 2)
        return self.emit(f"{a} - {reduced}", a.shape, a.bound + reduced.bound)

    def position(self, a):
        axis = self.below(a.rank)
        if not a.shape[axis]:
            return self.reduce(a)
        found = f"xp.{self.pick(['argmax', 'argmin'])}({a}, {axis}, keepdims=True)"
        return self.emit(self.restored(found), replaced(a.shape, axis, 1), a.shape[axis])

    # Gathering, joining and writing

    def indices(self, shape, n):
        """Indices into an axis of length `n`, some of them negative and some repeated."""
        positions = f"xp.arange({math.prod(shape)}).reshape({shape}) * {self.pick([1, 7, 0])}"
        if self.exact and self.below(3):
            positions += f" + xp.astype({self.partner(shape)}, 'int64') % 1000"
        return f"({positions}) % {2 * n} - {n}"

    def take(self, a):
        axis = self.below(a.rank)
        n = a.shape[axis]
        if not a.size:
            return self.flip(a)
        count = self.pick([n, 1, self.extent(a.size // n)])
        shape = replaced(a.shape, axis, count)
        name, index_shape = self.pick([("take", (count,)), ("take_along_axis", shape)])
        return self.emit(f"xp.{name}({a}, {self.indices(index_shape, n)}, {axis})", shape, a.bound)

    def concat(self, a):
        axis = self.below(a.rank)
        if a.size > MAX_SIZE // 2:
            return self.select(a)
        lengths = [self.pick([a.shape[axis], 1]) for _ in range(1 + self.below(2))]
        parts = [self.shaped(replaced(a.shape, axis, n)) for n in lengths]
        parts.insert(self.below(len(parts) + 1), a)
        shape = replaced(a.shape, axis, a.shape[axis] + sum(lengths))
        expression = f"xp.concat([{', '.join(map(str, parts))}], {axis})"
        return self.emit(expression, shape, max(part.bound for part in parts))

    def put(self, a):
        key, shape = self.key(a.shape)
        b = self.partner(shape)
        return self.emit(f"xp.put(xp.copy({a}), {key}, {b})", a.shape, max(a.bound, b.bound))

    def write(self, a):
        """Gives a leaf a new value, which later lines and later calls then see."""
        leaf = self.pick([x for x in self.leaves if x.shape == a.shape] or self.leaves)
        how = self.below(4)
        if how == 0:
            key, shape = self.key(leaf.shape)
            line = f"xp.put({leaf}, {key}, {self.within(self.partner(shape), LEAF_BOUND)})"
        elif how == 1:
            step = self.within(self.partner(leaf.shape), LEAF_BOUND)
            self.lines.append(f"{leaf} = xp.accumulate({leaf}, {step})")
            line = f"xp.assign({leaf}, xp.clip({leaf}, {-LEAF_BOUND}, {LEAF_BOUND}))"
        else:
            source = a if how == 2 and a.shape == leaf.shape else self.shaped(leaf.shape)
            line = f"xp.assign({leaf}, {self.within(source, LEAF_BOUND)})"
        self.lines.append(f"{leaf} = {line}")

    # Products

    def contract(self, form, a, b, shape, terms):
        terms = max(terms, 1)
        if not self.exact:
            a, b = (self.within(v, math.sqrt(self.limit)) for v in (a, b))
            return self.emit(f"({form.format(a, b)}) / {terms}", shape, a.bound * b.bound)
        a, b = (self.within(v, math.sqrt(self.limit / terms)) for v in (a, b))
        return self.emit(form.format(a, b), shape, a.bound * b.bound * terms)

    def matmul(self, a):
        *rows, k = a.shape
        n = self.extent(max(math.prod(rows), k, a.size // 100))
        batch = self.pick([(), a.shape[:-2]]) if a.size * n <= MAX_SIZE else ()
        product = self.contract("{} @ {}", a, self.shaped((*batch, k, n)), (*rows, n), k)
        if self.below(2):
            return product
        product, bias = (self.within(v, self.limit / 2) for v in (product, self.partner((n,))))
        activation = "relu" if self.exact else "tanh"
        expression = f"xp.{activation}({product} + {bias})"
        return self.emit(expression, product.shape, product.bound + bias.bound)

    def convolve(self, a):
        if a.rank < 3 or not a.size or a.shape[-3] > 70 or a.size > MAX_SIZE // 8:
            return self.matmul(a)
        channels, filters, k = a.shape[-3], self.pick([a.shape[-3], 2]), self.pick([3, 1])
        weight, shape = (
            self.shaped((filters, channels, k, k)),
            replaced(a.shape, a.rank - 3, filters),
        )
        form = f"xp.conv2d({{}}, {{}}, padding={k // 2})"
        image = self.contract(form, a, weight, shape, channels * k * k)
        if not self.exact or self.below(2):
            return image
        pooled = (*shape[:-2], *((n + 1) // 2 for n in shape[-2:]))
        return self.emit(f"xp.max_pool2d({image}, 3, 2, 1)", pooled, image.bound)


def steps_of(builder, writes):
    """The steps for any operand and those for operands with an axis, repeated by weight."""
    b = builder
    anywhere = [*[b.binary] * 5, *[b.unary] * 2, b.broadcast, b.put, b.add_positions]
    anywhere += [b.cast] * b.exact + [b.write] * 4 * writes
    with_axes = [b.permute, b.flip, b.reshape, b.select, b.reduce, b.normalise, b.matmul] * 2
    with_axes += [b.take, b.take, b.concat] + [b.position] * b.exact + [b.convolve] * b.floats
    return anywhere, anywhere + with_axes


@st.composite
def programs(draw, dtype, **options):
    return build(lambda n: draw(st.integers(0, n - 1)), dtype, **options)


def build(below, dtype, *, exact=True, writes=False, limit=None, extents=EXTENTS):
    """A program in one dtype, by the choices of `below(n)`. With `writes` it assigns to leaves."""
    if limit is None:
        limit = 32 if not exact else 2**23 if dtype.startswith("float") else math.inf
    builder = Builder(below, dtype, exact, limit, extents)
    for _ in range(1 + builder.below(2)):
        builder.any_leaf()
    for_scalars, for_arrays = steps_of(builder, writes)
    for _ in range(builder.pick([3, 6, 10, 16])):
        operand = builder.operand()
        builder.pick(for_arrays if operand.rank else for_scalars)(operand)
    outputs = builder.outputs()
    outputs = ", ".join(f"xp.copy({v})" if v in builder.leaves else v.name for v in outputs)
    leaves = ", ".join(map(str, builder.leaves))
    lines = [f"def program(xp, {leaves}):", *builder.lines, f"return [{outputs}], [{leaves}]"]
    return Program("\n    ".join(lines), dtype, exact, [leaf.shape for leaf in builder.leaves])
