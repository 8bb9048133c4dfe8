"""Random programs, as text: a step, the state that it uses, and changes between its calls.

The text names no library. `worlds.py` gives it the few functions that differ between them.
"""

import random
import textwrap

# Each place is an expression that can be assigned to, with other ways of reading it.
PLACES = {
    "GLOBAL": ["read_global()"],
    "variable": [],
    "Holder.shared": ["type(holder).shared", "Child.shared"],
    "holder.value": ["holder.get()", "bound()", "holder.viewed", "getattr(holder, NAME)"],
    "holder.inner.value": ["reader(holder)", "vars(holder.inner)['value']"],
    "slotted.value": [],
    "table['a']": ["table.get('a')", "[*table.values()][0]"],
    "table['b'][1]": ["last(table['b'])"],
    "ordered['a']": ["next(iter(ordered.values()))"],
    "recent[0]": [],
    "space.value": [],
    "config.value": ["dataclasses.replace(config).value"],
    "local.value": [],
    "last.value": [],
    "defaulted.__kwdefaults__['value']": ["defaulted()"],
    "fixed.keywords['value']": ["fixed()"],
    "settings.value": [],
    "net.value": [],
    "net.layers[0].value": [],
    "given.value": [],
    "options['value']": [],
}
# These hold only numbers.
ELEMENTS = {"small[1]": ["small.sum()", "small[::-1][1]"], "large[70_000]": []}
DRAWS = ["random.random()", "np.random.rand()", "rng.random()", "next(steps)", "next(halves)"]

PRELUDE = """
import collections, dataclasses, functools, itertools, operator, random, threading, types
import numpy as np

NAME = "value"
settings = types.ModuleType("settings")

def read_global():
    return GLOBAL

def last(items):
    return items[-1]

def defaulted(*, value=0):
    return value

def activation(h):
    return tanh(h)

class Holder:
    viewed = property(lambda self: self.value)
    def get(self):
        return self.value

class Child(Holder):
    pass

class Slotted:
    __slots__ = ("value",)

@dataclasses.dataclass
class Config:
    value: object = 0

class Layer(Module):
    value = 0.5
    def __init__(self, seed):
        super().__init__()
        self.weight = parameter(seed)
    def forward(self, h):
        return activation(h * self.weight + read(self.value) * (1 if self.training else 0.5))

class Net(Module):
    def __init__(self, seed):
        super().__init__()
        self.layers = ModuleList([Layer(seed), Layer(seed + 1)])
        self.value = 0.25
    def forward(self, h):
        for layer in self.layers:
            h = h + layer(h)
        return h

def run():
    global GLOBAL, activation
    random.seed(0), np.random.seed(0)
    rng, steps, halves = np.random.default_rng(0), itertools.count(), (0.5 * i for i in range(999))
    holder, slotted, config, local = Holder(), Slotted(), Config(), threading.local()
    holder.inner, space, given, net = Holder(), types.SimpleNamespace(), Holder(), Net(0)
    table, ordered = {"a": 0, "b": [0, 0]}, collections.OrderedDict()
    recent = collections.deque([0])
    bound, reader = holder.get, operator.attrgetter("inner.value")
    fixed, options = functools.partial(defaulted), {}
    small, large, log = np.zeros(3), np.zeros(100_000), []
"""


def indented(lines):
    return [textwrap.indent(line, "    ") for line in lines]


class Writer:
    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        # With few places, a change between two calls is likely to be to one that the step uses.
        self.used = choose.sample([*PLACES, *ELEMENTS], choose.randint(2, 5))
        self.tensors = [place for place in self.used if place in PLACES and choose.random() < 0.4]
        self.has_effects = choose.random() < 0.4

    def number(self):
        return self.random.choice(
            ["0", "1", "-1.0", "1.0", *[f"{self.random.gauss(0, 1):.3f}"] * 4]
        )

    def value(self, place):
        return f"tensor({self.random.randrange(99)})" if place in self.tensors else self.number()

    def read(self, place):
        return self.random.choice([place, *(PLACES | ELEMENTS)[place]])

    def block(self, depth, has_effects):
        count = self.random.randint(1, 3 if depth else 5)
        return [line for _ in range(count) for line in self.statement(depth, has_effects)]

    def function(self, name, lines, argument="h"):
        head = ["global GLOBAL", "nonlocal variable"]
        return [f"def {name}({argument}):", *indented([*head, *lines, "return h"])]

    def statement(self, depth, has_effects):
        choose = self.random
        place = choose.choice(self.used)
        is_tensor = place in self.tensors
        kinds = ["read"] * 4 + ["net", "input", "number", "assign" if is_tensor else "branch"]
        kinds += ["store", "store", "draw", "log", "mode"] * has_effects
        kinds += ["checkpoint", "compile", "repeat", "choose"] * (depth < 2)
        match kind := choose.choice(kinds):
            case "read":
                return [f"h = tanh(h {choose.choice('+-*')} read({self.read(place)}))"]
            case "net":
                return [f"h = {choose.choice(['net', 'net.layers[0]', 'net.layers[-1]'])}(h)"]
            case "input":
                return [choose.choice(["h = h + read(x)", "h = h * read(x)", "assign(x, tanh(h))"])]
            case "number":
                return ["h = h * scale"]
            case "assign":
                return [f"assign({place}, tanh(h + read({place})))"]
            case "branch":
                return [f"h = h * 0.5 if {self.read(place)} > 0 else h + 0.25"]
            case "store":
                new = (
                    "tanh(h) * 1"
                    if is_tensor
                    else choose.choice([f"{place} + 0.25", self.number()])
                )
                return [f"{place} = {new}"]
            case "draw":
                return [f"h = h + {choose.choice(DRAWS)} % 1"]
            case "log":
                return [choose.choice(["log.append(h * 1)", "log.append(scale)"])]
            case "mode":
                return [f"net.train({choose.choice(['True', 'False', 'not net.training'])})"]
        # The body of a loop or a branch is traced once, so it may not have Python effects.
        is_free = kind in ("checkpoint", "compile")
        body = self.function(name := f"f{depth}", self.block(depth + 1, has_effects and is_free))
        return [*body, f"h = {kind}({name})(h * 1)"]

    def step(self):
        lines = ["h = read(x) * 1", *self.block(0, self.has_effects)]
        if self.random.random() < 0.4:
            return self.function("step", lines, "x, scale, given, options")
        loss = self.function("loss", [*lines, "h = net(h).sum()"], "")
        update = ["descend(net, h[1])"] * (self.random.random() < 0.5)
        lines = [*loss, "h = differentiate(loss, net)", *update]
        return self.function("step", lines, "x, scale, given, options")

    def change(self):
        choose = self.random
        place = choose.choice(self.used)
        if choose.random() < 0.7:
            in_place = place in self.tensors and choose.random() < 0.5
            new = self.value(place)
            return f"assign({place}, {new})" if in_place else f"{place} = {new}"
        seed = choose.randrange(99)
        return choose.choice(
            [
                "net.train(not net.training)",
                f"net.layers.append(Layer({seed}))",
                f"net.layers[-1] = Layer({seed})",
                f"net.layers[1].weight = parameter({seed})",
                "net.layers[1].weight = net.layers[0].weight",
                f"assign(net.layers[0].weight, tensor({seed}))",
                f"set_trainable(net.layers[1], {seed % 2 == 0})",
                f"old, net = net, Net({seed}); net.value, net.layers[0] = old.value, old.layers[0]",
                f"Layer.value = {self.number()}",
                f"activation = lambda h: tanh(h) * {self.number()}",
                f"activation.__code__ = (lambda h: tanh(h + {self.number()})).__code__",
                f"Holder.get = lambda self: self.value * {self.number()}",
                "Layer.forward = lambda self, h: tanh(h - self.weight)",
                "old, given = given, Holder(); given.value = old.value",
                "options = dict(options)",
                "random.seed(1), np.random.seed(1)",
            ]
        )

    def call(self):
        choose = self.random
        shared = self.tensors and choose.random() < 0.2
        x = choose.choice(self.tensors) if shared else f"tensor({choose.randrange(99)})"
        scale = self.number() if choose.random() < 0.15 else "0.5"
        state = ", ".join([*self.used, "x", "log", "net.training", "parameters(net)"])
        streams = (
            "random.getstate(), np.random.get_state()[2], rng.bit_generator.state, repr(steps)"
        )
        return [
            f"x = {x}",
            f"result = compiled(x, {scale}, given, options)",
            f"yield snapshot([result, {state}]), hash(repr([{streams}]))",
        ]


def program(seed):
    writer = Writer(seed)
    lines = [f"{place} = {writer.value(place)}" for place in PLACES]
    lines += [*writer.step(), "compiled = compile(step)"]
    for _ in range(writer.random.randint(5, 10)):
        lines += [writer.change() for _ in range(writer.random.choice([0, 0, 1, 1, 2]))]
        lines += writer.call()
    return PRELUDE + "\n".join(indented(lines)) + "\n"
