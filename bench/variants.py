"""Drawing work of other shapes and about the same cost.

One rule serves every size: it is drawn between half and twice the original, evenly in its
logarithm. Depths and kernel sizes are drawn once. The rest are drawn again until the cost fits, so
that cheap structures are not preferred.
"""

from collections.abc import Iterator
from dataclasses import replace

from draws import Draw
from models import Cnn, Gpt, Mlp, Model, ResNet
from work import Formula, Product, Step

# The most by which the elements or the multiply-adds differ from the original's, as a factor.
COST_FACTOR = 1.25


def variant(work: Formula | Step, seed: str) -> Formula | Step:
    draw = Draw(seed)
    drawn = _steps(work, draw) if isinstance(work, Step) else _formulas(work, draw)
    fits = (each for each in drawn if 1 / COST_FACTOR <= each.cost() / work.cost() <= COST_FACTOR)
    return next(each for each in fits if each != work)


def _formulas(work: Formula, draw: Draw) -> Iterator[Formula]:
    first = work.shapes[0]
    while True:
        if isinstance(work, Product):
            rows, depth, columns = map(draw.width, (*first, work.shapes[1][1]))
            yield replace(work, shapes=((rows, depth), (depth, columns)))
        else:
            # A vector becomes a matrix, or its variant would be the same work with another end.
            sides = first if len(first) == 2 else (first[0] ** 0.5,) * 2
            yield replace(work, shapes=(tuple(map(draw.size, sides)),) * len(work.shapes))


def _steps(work: Step, draw: Draw) -> Iterator[Step]:
    for model in _models(work.model, draw):
        yield replace(work, model=model, batch=draw.size(work.batch))


def _models(model: Model, draw: Draw) -> Iterator[Model]:
    match model:
        case Mlp():
            return _mlps(model, draw)
        case Cnn():
            return _cnns(model, draw)
        case Gpt():
            return _gpts(model, draw)
        case ResNet():
            return _resnets(model, draw)


def _stretched(widths: tuple[int, ...], count: int) -> list[int]:
    """Repeat or drop widths, to make `count` of them."""
    return [widths[at * len(widths) // count] for at in range(count)]


def _mlps(model: Mlp, draw: Draw) -> Iterator[Mlp]:
    hidden = _stretched(model.widths[1:-1], draw.size(len(model.widths) - 2))
    while True:
        yield Mlp((*map(draw.width, (model.widths[0], *hidden)), draw.size(model.classes)))


def _cnns(model: Cnn, draw: Draw) -> Iterator[Cnn]:
    # The least side, 14, is too small for a fourth pool.
    kernels = tuple(draw.among(2, 3, 4, 5, 7) for _ in range(draw.among(2, 3)))
    colours, widths = draw.among(1, 3), _stretched(model.channels[1:], len(kernels))
    while True:
        channels = colours, *map(draw.width, widths)
        hidden, classes = draw.width(model.hidden), draw.size(model.classes)
        yield Cnn(draw.size(model.side), channels, kernels, hidden, classes)


def _gpts(model: Gpt, draw: Draw) -> Iterator[Gpt]:
    depth = draw.size(model.depth)
    while True:
        heads, head_size = draw.size(model.heads), draw.width(model.head_size)
        yield Gpt(depth, heads, head_size, draw.width(model.classes), draw.size(model.length))


def _resnets(model: ResNet, draw: Draw) -> Iterator[ResNet]:
    # A block's kernel is odd, so that its result has the side of its input.
    stem, kernels = draw.among(3, 5, 7), tuple(draw.among(3, 5) for _ in model.kernels)
    blocks = tuple(map(draw.size, model.blocks))
    while True:
        widths = tuple(map(draw.width, model.widths))
        yield ResNet(draw.size(model.side), stem, widths, blocks, kernels, draw.size(model.classes))
