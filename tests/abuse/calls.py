"""The example in each public name's docstring, with one argument of one call spoiled.

The rest of the example still runs, so that what a constructor let through is used.
"""

import ast
import collections
import contextlib
import doctest
import functools
import inspect
import logging.handlers
import math
import traceback

import numpy as np

import burnish as bn
from abuse.cage import IS_LONG, rng_for
from abuse.examples import EXAMPLES
from abuse.exemptions import is_exempt
from burnish import nn, optim

REFUSALS = (bn.BurnishError,)
NAMESPACES = [bn, bn.linalg, bn.fft, bn.random, bn.tree, nn, nn.functional, nn.init, optim]
NAMESPACES += [bn.data, bn.train, bn.models]
NAMES = {"bn": bn, "np": np, "nn": nn, "optim": optim, "math": math}


def freed():
    x = bn.ones((2, 2))
    x.free()
    return x


def circle():
    items = []
    items.append(items)
    return items


# Each is evaluated anew for each call, with `x` as the argument that it replaces.
SPOILERS = [
    *("None", "object()", "'junk'", "''", "'a\\0b'", "'\\ud800'", "b'1'", "True", "...", "len"),
    *("0", "-1", "1", "3", "-7", "2**40", "2**63", "-(2**63)", "10**400"),
    *("0.5", "-0.5", "1e300", "math.nan", "math.inf", "1j"),
    *("()", "[]", "{}", "[[]]", "[None]", "['junk']", "{'junk': 1}", "{1: bn.ones(2)}", "circle()"),
    *(
        "(0, 0)",
        "(-1, -1)",
        "(2**40, 2**40)",
        "(1,) * 40",
        "[[1], [2, 3]]",
        "(0.5, 0.5)",
        "[x, x, x]",
    ),
    *("bn.ones(())", "bn.ones(0)", "bn.ones((0, 0))", "bn.ones(7)", "bn.ones((1,) * 32)"),
    *("bn.full(2, -9)", "bn.full((2, 2), 2**62)", "bn.full((2, 2), math.nan)", "freed()"),
    *("np.ones(3)", "np.array(['a'])", "np.array([None])", "bn.int8", "bn.complex64", "nn.ReLU()"),
]
FOR_TENSORS = ["x[None]", "x[..., None]", "x[:0]", "x[..., :0]", "x[..., :1]", "x[0]", "x * -9"]
FOR_TENSORS += [f"x.astype(bn.{name})" for name in ("bool", "uint64", "bfloat16", "complex64")]
FOR_TENSORS += ["bn.broadcast_to(x[:1], (2**40, *x.shape[1:]))"]
FOR_TENSORS += ["bn.broadcast_to(x[..., :1], (*x.shape[:-1], 2**40))"]
FOR_LISTS = ["x[:-1]", "x[::-1]", "x + x", "[*x[:-1], None]", "[*x[:-1], -1]", "[*x[:-1], 2**40]"]
FOR_LISTS += ["[*x[:-1], bn.ones(7)]", "[*x[:-1], 10**400]"]


def is_ours(function):
    home = (
        getattr(function, "__module__", None) or type(getattr(function, "__self__", 0)).__module__
    )
    is_wrapper = "/burnish/" in getattr(getattr(function, "__code__", 0), "co_filename", "")
    return is_wrapper or isinstance(function, nn.Module) or home.startswith("burnish")


class Example(ast.NodeTransformer):
    """Code in which each call has a number, and goes through `_call`."""

    def __init__(self, source):
        self.sites = []
        tree = ast.fix_missing_locations(self.visit(ast.parse(source)))
        self.code = compile(tree, "<example>", "exec")

    def visit_Call(self, node):
        name = ast.unparse(node.func)
        if name == "super":
            return node
        self.generic_visit(node)
        self.sites.append(name[-50:])
        arguments = [ast.Constant(len(self.sites) - 1), node.func, *node.args]
        return ast.Call(ast.Name("_call", ast.Load()), arguments, node.keywords)

    def run(self, change):
        """Run the code, letting `change` alter the arguments of each call of Burnish."""

        def call(site, function, /, *args, **kwargs):
            if not is_ours(function):
                return outside(function, args, kwargs)
            args = list(args)
            change(site, function, args, kwargs)
            return function(*args, **kwargs)

        bn.random.seed(0)
        exec(self.code, {**NAMES, "_call": call, "__name__": "example"})

    def slots(self):
        """Each call's arguments, given or not: the site, function, position or name, and value."""
        # Logging is the one effect that an exported function or a loop's body may have.
        found, log = {}, logging.Logger("calls")
        log.addHandler(kept := logging.handlers.BufferingHandler(math.inf))
        self.run(lambda *call: log.info(call))
        for site, function, args, kwargs in (record.msg for record in kept.buffer):
            given = dict(enumerate(args)) | kwargs
            with contextlib.suppress(ValueError, TypeError):
                target = function.forward if isinstance(function, nn.Module) else function
                for i, p in enumerate(inspect.signature(target).parameters.values()):
                    is_left = p.kind is p.POSITIONAL_OR_KEYWORD and i >= len(args)
                    if is_left or p.kind is p.KEYWORD_ONLY:
                        given.setdefault(p.name, p.default)
            found.setdefault(site, (function, given))
        return [(site, f, *slot) for site, (f, given) in found.items() for slot in given.items()]

    def spoil(self, target, slot, spoiler):
        def change(site, function, args, kwargs):
            if site == target:
                old = args[slot] if isinstance(slot, int) else kwargs.get(slot)
                new = outside(eval, (spoiler, {**globals(), "x": old}), {})
                (args if isinstance(slot, int) else kwargs)[slot] = new

        try:
            self.run(change)
        except TypeError:
            pass
        except Exception as error:
            frames = [f for f, _ in traceback.walk_tb(error.__traceback__)]
            ours = [f.f_code for f in frames if f.f_globals is globals() or "_call" in f.f_globals]
            # Anything else is the example's own code, tripping over a result that has changed.
            if ours[-1].co_name == "call":
                raise


def outside(function, args, kwargs):
    return function(*args, **kwargs)


def docstring_examples():
    owners = [getattr(space, name) for space in NAMESPACES for name in space.__all__]
    classes = [base for owner in owners if inspect.isclass(owner) for base in owner.__mro__]
    owners += [member for kind in classes for member in vars(kind).values()]
    for doc in dict.fromkeys(o.__doc__ for o in owners if callable(o) or hasattr(o, "__get__")):
        examples = doctest.DocTestParser().get_examples(doc) if isinstance(doc, str) else []
        if examples:
            yield "".join(example.source for example in examples if not example.exc_msg)


def spoilers_for(value):
    if isinstance(value, bn.Tensor | np.ndarray):
        return SPOILERS + FOR_TENSORS
    return SPOILERS + FOR_LISTS if isinstance(value, list | tuple) else SPOILERS


def cases():
    seen = collections.Counter()
    for source in [*EXAMPLES, *docstring_examples()]:
        example = Example(source)
        for site, function, slot, value in example.slots():
            name = getattr(function, "__qualname__", None) or f"{type(function).__name__}()"
            key = (getattr(function, "__module__", None), name, slot, type(value))
            seen[key] += 1
            if seen[key] > 1 and "<" not in name:
                continue
            spoilers = [s for s in spoilers_for(value) if not is_exempt(name, slot, value, s)]
            rng_for(name, slot).shuffle(spoilers)
            for spoiler in spoilers if IS_LONG else spoilers[:4]:
                label = f"{name} [{example.sites[site]}] {slot}={spoiler}"
                yield label, functools.partial(example.spoil, site, slot, spoiler)
