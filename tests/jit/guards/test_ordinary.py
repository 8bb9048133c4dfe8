"""Ordinary models and steps are proved, and their guards hold from call to call."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import math
import operator
import pathlib
import re
import sys
import threading
import types
import typing
import warnings

import numpy as np
import pytest

import burnish as bn
from burnish import nn, optim
from burnish._guards import Watch
from burnish.nn import functional as F
from jit.guards.proofs import proved

logger = logging.getLogger(__name__)
Pair = collections.namedtuple("Pair", "left right")
T = typing.TypeVar("T")


class Mode(enum.Enum):
    SUM = "sum"
    MEAN = "mean"


@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 4
    mode: Mode = Mode.SUM
    folder: pathlib.Path = pathlib.Path("runs")
    dtype: type = np.float32
    sizes: list = dataclasses.field(default_factory=list)


class Stack(typing.Generic[T]):
    def __init__(self):
        self.items = []

    @classmethod
    def of(cls, item):
        stack = cls()
        stack.items.append(item)
        return stack


CONFIG = Config()
TABLE = np.arange(4, dtype=np.float32)


def doubled(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return 2 * f(*args, **kwargs)

    return wrapper


@bn.custom_vjp
def halved(x, factor=0.5):
    return x * factor


halved.defvjp(lambda x, factor: (x * factor, None), lambda _, cotangent: (cotangent, None))


def with_a_class(x):
    class Local:
        scale = 2

    return x * Local().scale


def quietly(x):
    print("tracing", x.shape, file=sys.stderr)
    logger.warning("shape %s", x.shape)
    logging.getLogger("other").info("shape")
    warnings.warn("careful", stacklevel=1)


def in_blocks(x):
    with bn.autocast(bn.bfloat16), contextlib.suppress(KeyError), np.errstate(all="ignore"):
        return x @ x.T


def with_imports(x):
    import os.path
    from math import pi

    import numpy as np

    return x * np.sqrt(pi) * len(os.sep)


def with_einops(x):
    from einops import array_api

    return array_api.rearrange(x, "a (b c) -> b a c", b=2)


FUNCTIONS = {
    "math": lambda x: x / math.sqrt(x.shape[-1]) + math.prod(x.shape),
    "numpy": lambda x: x * np.linalg.norm(np.tril(np.outer(TABLE, TABLE))) + np.r_[1, 2].mean(),
    "finfo": lambda x: x + np.finfo(np.float16).eps + bn.finfo(x.dtype).eps,
    "seeded": lambda x: x + np.random.default_rng(0).normal(size=4).astype("f4"),
    "tools": lambda x: functools.reduce(operator.add, itertools.chain([x], map(abs, [x]))),
    "config": lambda x: x.sum() if CONFIG.mode is Mode("sum") else x.astype(CONFIG.dtype),
    "records": lambda x: (Pair(x, x)._replace(left=1), dataclasses.replace(CONFIG, width=2)),
    "generic": lambda x: (Stack[int](), Stack.of(typing.cast(T, x))),
    "decorated": doubled(lambda x: x),
    "text": lambda x: (f"{x.shape!r:>9}{CONFIG}", "{}".format(1), re.sub("a", "b", "a")),  # noqa: UP032
    "types": lambda x: isinstance(x, bn.Tensor | np.ndarray | collections.abc.Sequence),
    "by name": lambda x: getattr(F, "RELU".lower())(x),
    "copies": lambda x: copy.deepcopy({"x": [x], "config": CONFIG}),
    "arrays": lambda x: (bn.einsum("ab,cb", x, x), bn.fft.rfft(x), bn.linalg.norm(x), bn.pad(x, 1)),
    "random": lambda x: F.dropout(x, 0.5) + bn.random.Generator(1).normal(4),
    "ranks": lambda x: bn.distributed.all_reduce({"x": x * bn.distributed.world_size()}),
    "grad": lambda x: bn.vmap(bn.grad(lambda row: bn.checkpoint(bn.sin)(row).sum()))(x),
    "scan": lambda x: bn.scan(lambda total, row: (total + row.sum(), row), 0, x),
    "cond": lambda x: bn.cond(x.sum() > 0, bn.sin, lambda x: -x, x),
    "custom": bn.grad(lambda x: halved(x).sum()),
    "class": with_a_class,
    "printing": quietly,
    "blocks": in_blocks,
    "imports": with_imports,
    "einops": with_einops,
}


@pytest.mark.filterwarnings("ignore:careful")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name):
    def f():
        return FUNCTION(bn.ones((2, 4)))

    FUNCTION = FUNCTIONS[name]
    f()
    changed = proved(f)
    f()
    assert changed() is None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng, self.lock = np.random.default_rng(0), threading.Lock()
        self.corpus, self.lines = np.zeros(1 << 20), iter([])
        self.stem = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.MaxPool1d(1), nn.GELU())
        self.blocks = nn.ModuleList([nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)])
        self.heads = nn.ModuleDict({"rnn": nn.LSTM(4, 4, batch_first=True)})
        self.config, self.act = CONFIG, functools.partial(F.leaky_relu, negative_slope=0.1)

    @property
    def scale(self):
        return self.config.width**-0.5

    def forward(self, x):
        x = self.stem(x).swapaxes(1, 2)
        for block in self.blocks:
            x = block(x) * self.scale
        if getattr(self, "noise", None):
            x = x + self.rng.normal()
        return self.act(self.heads["rnn"](x)[0][:, -1])


@pytest.mark.parametrize("rule", [optim.SGD, optim.AdamW, optim.RMSprop])
@pytest.mark.parametrize("lr", [optim.cosine(0.1, 10), lambda step: 0.1 / (1 + step)])
def test_a_training_step(rule, lr):
    model = Net()
    opt = rule(model, lr)

    def step():
        x, y = bn.ones((2, 3, 2)), bn.arange(2)
        grads = bn.grad(lambda m: F.cross_entropy(m(x), y))(model)
        opt.update(optim.clip_by_global_norm(grads, 1.0))

    changed = proved(step)
    step()
    model.rng.random()
    model.eval().train()
    assert changed() is None


def test_telling_parameters_apart_by_id():
    layer = nn.Linear(1, 1)
    proved(lambda: {id(p): p for p in layer.parameters().values()})


def test_a_first_check_against_an_abstract_class():
    class Fresh:
        pass

    model = Net()
    proved(lambda: (isinstance(Fresh(), collections.abc.Sized), model.scale))


@pytest.fixture
def obstacles(monkeypatch):
    """For each call of a compiled function that is watched, why it is unproved, or None."""
    found, conclude = [], Watch._conclude

    def noting(watch):
        conclude(watch)
        found.append(watch._reach.unproved)

    monkeypatch.setattr(Watch, "_conclude", noting)
    return found


def test_the_steps_of_fit_are_proved_however_large_the_data(obstacles):
    x, y = np.zeros((40_000, 2), np.float32), np.arange(40_000) % 3
    settings = {"loss": "cross_entropy", "metrics": ["accuracy"], "verbose": False}
    model = nn.Linear(2, 3)
    bn.train.fit(model, (x, y), optimizer=optim.Adam(model), batch_size=4000, epochs=2, **settings)
    assert obstacles[-1] is None and len(obstacles) <= 3


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_generation_is_proved(family, obstacles):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = {"model_type": family, "vocab_size": 9, "eos_token_id": None, **sizes}
    build = {"llama": bn.models.Llama, "gpt2": bn.models.GPT2}[family]
    # The first model in a process also traces the choice of a token, which all of them share.
    for _ in range(2):
        before = len(obstacles)
        build(config).eval().generate([1, 2], max_new_tokens=8)
    assert set(obstacles) == {None} and len(obstacles) - before <= 2


def test_layers_with_computed_names():
    class Numbered(nn.Module):
        def __init__(self):
            self.layer0, self.layer1 = nn.Linear(2, 2), nn.LayerNorm(2)

        def forward(self):
            return [getattr(self, f"layer{i}")(bn.ones(2) * np.sqrt(2)) for i in range(2)]

    model, trainer = Numbered(), types.SimpleNamespace(lock=threading.Lock())
    trainer.model = model
    proved(lambda: trainer.model())
