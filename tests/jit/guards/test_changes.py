"""Whatever a function reads, a change to it fails the guards.

Each case returns a function and a change that makes it give another result.
"""

import abc
import argparse
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import gc
import inspect
import logging
import math
import operator
import os
import sys
import threading
import types
import weakref
from functools import partial

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish._guards import Watch, atom_key
from jit.guards.proofs import proved, watched

CASES = []


def case(make):
    CASES.append(make)
    return make


def setting(owner, name, value):
    return partial(setattr, owner, name, value)


class Box:
    def __init__(self, value=1):
        self.value = value

    def get(self):
        return self.value


def script(text, **names):
    exec(text, names)
    return names


@case
def a_global():
    names = script("scale = 1\ndef f(): return scale")
    return names["f"], partial(names.update, scale=2)


@case
def a_global_of_a_callee_that_shadows_a_builtin():
    names = script("def inner(): return abs(-1)\ndef f(): return inner()")
    return names["f"], partial(names.update, abs=float.__call__)


@case
def one_code_with_two_sets_of_globals():
    first = script("scale = 1\ndef f(): return scale")["f"]
    second = types.FunctionType(first.__code__, names := {"scale": 1})
    return lambda: first() + second(), partial(names.update, scale=2)


@case
def a_variable():
    scale = 1

    def change():
        nonlocal scale
        scale = 1.0

    return lambda: scale, change


@case
def the_sign_of_zero():
    box = Box(0.0)
    return box.get, setting(box, "value", -0.0)


@case
def a_numpy_scalar():
    box = Box(np.float32(0))
    return box.get, setting(box, "value", np.float32(-0.0))


@case
def a_default():
    def f(scale=1):
        return scale

    return f, setting(f, "__defaults__", (2,))


@case
def a_default_of_a_function_that_is_only_inspected():
    def f(scale=1):
        pass

    return lambda: inspect.signature(f), setting(f, "__defaults__", (2,))


@case
def a_keyword_default():
    def f(*, scale=1):
        return scale

    return f, partial(f.__kwdefaults__.update, scale=2)


@case
def replaced_code():
    def f():
        return 1

    return lambda: f(), setting(f, "__code__", (lambda: 2).__code__)


@case
def a_function_attribute():
    def f():
        return getattr(f, "scale", 1)

    return f, setting(f, "scale", 2)


@case
def a_replaced_class():
    class Other(Box):
        def get(self):
            return 2

    box = Box()
    return lambda: box.get(), setting(box, "__class__", Other)


@case
def replaced_bases():
    class Other(Box):
        def get(self):
            return 2

    class Child(Box):
        pass

    child = Child()
    return lambda: child.get(), setting(Child, "__bases__", (Other,))


@case
def an_attribute_that_comes_to_shadow_its_class():
    class Base:
        scale = 1

    class Child(Base):
        pass

    child = Child()
    return lambda: child.scale, setting(Child, "scale", 2)


@case
def an_operator():
    class Number(Box):
        def __neg__(self):
            return -1

    number = Number()
    return lambda: -number, setting(Number, "__neg__", lambda self: -2)


@case
def an_attribute_of_a_metaclass():
    class Meta(type):
        scale = 1

    class Thing(metaclass=Meta):
        pass

    return lambda: Thing.scale, setting(Meta, "scale", 2)


@case
def a_slot():
    class Slotted:
        __slots__ = ("scale",)

    thing = Slotted()
    return lambda: getattr(thing, "scale", 1), setting(thing, "scale", 2)


@case
def a_property():
    box = Box()

    class Outer:
        scale = property(lambda self: box.value)

    outer = Outer()
    return lambda: outer.scale, setting(box, "value", 2)


@case
def a_forwarding_getattr():
    box = Box()

    class Proxy:
        def __getattr__(self, name):
            return getattr(box, name[::-1])

    proxy = Proxy()
    return lambda: proxy.eulav, setting(box, "value", 2)


READERS = {
    "computed": lambda box: getattr(box, "val" + str(box.__class__.__name__[:0]) + "ue"),
    "chosen": lambda box: getattr(box, "value" if box else "other"),
    "of_an_item": lambda box: (lambda boxes, name: getattr(boxes[0], name))([box], "value"),
    "of_a_result": lambda box: (lambda get, name: getattr(get(), name))(lambda: box, "value"),
    "of_a_choice": lambda box: (lambda a, name: getattr(a or box, name))(0, "value"),
    "of_an_attribute": lambda box: (lambda a, n: getattr(a.x, n))(
        argparse.Namespace(x=box), "value"
    ),
    "of_a_copy": lambda box: (lambda twin, name: getattr(twin, name))(copy.copy(box), "value"),
    "vars": lambda box: [*vars(box).values()],
    "dict": lambda box: box.__dict__.copy(),
    "attrgetter": lambda box: operator.attrgetter("value")(box),
    "held_attrgetter": operator.attrgetter("value"),
    "methodcaller": operator.methodcaller("get"),
    "mapped": lambda box: [*map(getattr, [box], ["value"])],
    "format": lambda box: "{0.value}".format(box),  # noqa: UP030, UP032
    "held_format": "{0.value}".format,
    "getattribute": lambda box: object.__getattribute__(box, "value"),
    "copy": lambda box: copy.deepcopy(box).value,
}


@pytest.mark.parametrize("reader", READERS)
def test_an_attribute_that_is_read_indirectly(reader):
    box = Box()
    READERS[reader](box)
    changed = proved(READERS[reader], box)
    box.value = 2
    assert changed() == "the attribute Box.value changed"


@case
def a_pattern():
    class Point(Box):
        __match_args__ = ("value",)

    point = Point()

    def f():
        match point:
            case Point(found):
                return found

    return f, setting(point, "value", 2)


@case
def a_long_chain():
    first = last = Box()
    for _ in range(3000):
        first = Box([{"next": (first,)}])

    def f():
        box = first
        while isinstance(box.value, list):
            box = box.value[0]["next"][0]
        return box.value

    return f, setting(last, "value", 2)


@case
def a_list_that_holds_itself():
    items = [1]
    items.append(items)
    return lambda: items[1][1][0], partial(items.__setitem__, 0, 2)


@case
def a_list_that_is_no_longer_shared():
    pair = [[1]] * 2
    return lambda: pair[0] is pair[1], partial(pair.__setitem__, 1, [1])


@case
def the_type_of_a_key():
    table = {1: 0}
    return lambda: [*table], lambda: (table.clear(), table.update({1.0: 0}))


@case
def an_object_as_a_key():
    table = {(box := Box()): 0}
    return lambda: [key.value for key in table], setting(box, "value", 2)


@case
def the_order_of_an_ordered_dict():
    table = collections.OrderedDict(a=1, b=2)
    return lambda: [*table], partial(table.move_to_end, "a")


@case
def a_set():
    names = {"a"}
    return lambda: "b" in names, partial(names.add, "b")


@case
def a_deque():
    recent = collections.deque([1], maxlen=1)
    return lambda: sum(recent), partial(recent.append, 2)


@case
def a_view_of_a_dict():
    view = types.MappingProxyType(table := {"a": 1})
    return lambda: view["a"], partial(table.update, a=2)


@case
def a_bound_builtin():
    return partial((table := {"a": 1}).get, "a"), partial(table.update, a=2)


@case
def a_dict_with_attributes():
    class Config(dict):
        __getattr__ = dict.__getitem__

    config = Config(scale=1)
    return lambda: config.scale, partial(config.update, scale=2)


@case
def a_partials_keyword():
    f = partial(lambda scale: scale, scale=1)
    return f, partial(f.keywords.update, scale=2)


@case
def a_namespace_as_text():
    config = types.SimpleNamespace(scale=1)
    return lambda: repr(config), setting(config, "scale", 2)


@case
def parsed_arguments():
    config = argparse.Namespace(scale=1, output=sys.stdin)
    return lambda: config.scale, setting(config, "scale", 2)


@case
def a_dataclass_as_a_dict():
    config = dataclasses.make_dataclass("Config", ["scale"])(1)
    return lambda: dataclasses.asdict(config), setting(config, "scale", 2)


@case
def a_dataclass_as_a_tree():
    config = dataclasses.make_dataclass("Config", ["scale"])(np.ones(1))
    return lambda: bn.tree.map(sum, config), partial(config.scale.fill, 2)


@case
def the_text_of_a_layer():
    layer = nn.LayerNorm(1)
    return lambda: repr(layer), setting(layer, "eps", 0.5)


@case
def an_enum():
    Mode = enum.IntEnum("Mode", "A B")
    box = Box(Mode.A)
    return lambda: box.value is Mode.A, setting(box, "value", Mode.B)


@case
def an_element_of_an_array():
    array = np.zeros(5000)
    return lambda: array.sum(), partial(array.__setitem__, 4321, 1)


@case
def the_array_under_a_view():
    array = np.zeros(4)
    view = array[:1]
    return lambda: view.base.sum(), partial(array.__setitem__, 3, 1)


@case
def a_rebound_tensor():
    box = Box(bn.ones(()))
    return box.get, setting(box, "value", bn.zeros(()))


@case
def a_weak_reference():
    reference = weakref.ref(box := Box())
    return lambda: reference().value, setting(box, "value", 2)


@case
def a_thread_local():
    local = threading.local()
    return lambda: getattr(local, "scale", 1), setting(local, "scale", 2)


@case
def a_context_variable():
    variable = contextvars.ContextVar("scale", default=1)
    return lambda: variable.get(), partial(variable.set, 2)


@case
def a_context_manager():
    box = Box()

    @contextlib.contextmanager
    def scaled():
        yield box.value

    def f():
        with scaled() as scale:
            return scale

    return f, setting(box, "value", 2)


@case
def a_function_that_only_native_code_calls():
    box = Box()
    table = collections.defaultdict(lambda: box.value)
    return lambda: table.copy()["a"], setting(box, "value", 2)


@case
def an_attribute_of_a_python_module():
    config = types.ModuleType("config")
    config.scale = 1
    return script("def f(): return config.scale", config=config)["f"], setting(config, "scale", 2)


@case
def a_python_module_as_a_value():
    box = Box(types.ModuleType("config"))
    return lambda: getattr(box.value, "scale", 1), setting(box.value, "scale", 2)


@case
def a_registered_subclass():
    class Kind(abc.ABC):  # noqa: B024
        pass

    return lambda: isinstance(1, Kind), partial(Kind.register, int)


@case
def a_loggers_level():
    logger = logging.Logger("own")
    return lambda: logger.level, partial(logger.setLevel, 10)


@case
def the_mode_of_a_layer():
    layer = nn.Sequential(nn.Dropout(1.0))
    return lambda: layer(bn.ones(())).item(), layer.eval


@case
def a_frozen_parameter():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    return lambda: [*bn.grad(lambda m: m(bn.ones(1)).sum())(model)], model[0].freeze


@case
def a_parameter_in_a_list_that_no_code_names():
    model = nn.Module()
    model.extra = {"more": []}
    add = partial(model.extra["more"].append, nn.Parameter(bn.ones(1)))
    return lambda: [*model.parameters()], add


@case
def an_attribute_of_a_parameter():
    layer = nn.Linear(1, 1)
    decays = lambda: [getattr(p, "decays", True) for p in layer.parameters().values()]  # noqa: E731
    return decays, setting(layer.bias, "decays", False)


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_a_change_fails_the_guards(make):
    function, change = make()
    before, changed = repr(function()), proved(function)
    change()
    assert changed() is not None
    with contextlib.suppress(TypeError):
        assert repr(function()) != before


def test_the_environment(monkeypatch):
    changed = proved(lambda: (os.environ.get("SCALE"), os.getenv("SHIFT")))
    monkeypatch.setenv("SCALE", "2")
    assert changed()


def test_a_module_that_the_function_imports(monkeypatch):
    def f():
        from math import tau

        return tau

    changed = proved(f)
    monkeypatch.setattr(math, "tau", 6)
    assert changed() == "the global tau changed"


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.Linear, "forward"), (nn.functional, "linear"), (bn.Tensor, "trace")]
)
def test_a_patch_to_burnish_itself(owner, name, monkeypatch):
    layer = nn.Linear(2, 2)
    changed = proved(lambda: layer(bn.ones((2, 2))).trace())
    monkeypatch.setattr(owner, name, lambda *args: None)
    assert name in changed()


def test_the_stream_of_a_loaders_worker(monkeypatch):
    changed = proved(lambda: bn.random.normal(1))
    monkeypatch.setattr(bn.random._local, "generator", bn.random.Generator(0))
    assert changed()


def test_a_write_that_changed_nothing_is_still_guarded():
    box = Box()
    changed = proved(lambda: setattr(box, "value", 1))
    box.value = 2
    assert changed()


def test_what_no_code_reads_may_change():
    box = Box()
    box.steps, box.log = 0, []
    changed = proved(box.get)
    box.steps += 1
    box.log.append(1)
    box.value = 1
    assert changed() is None


def test_counters_and_histories_beside_a_models_parameters_may_change():
    model = nn.Sequential(nn.Linear(1, 1))
    model.steps, model.losses, model.helper = 0, [], Box()
    changed = proved(model.parameters)
    model.steps, model.helper.value = 1, 2
    model.losses.append(0.5)
    assert changed() is None
    model.helper.value = nn.Linear(1, 1)
    assert changed() == "the attribute Box.value changed"


def test_other_leaves_fail_and_a_method_that_is_bound_again_holds():
    box, call = Box(), operator.call
    guards = watched(call, box.get).guards()
    assert guards.mismatch(call, [box.get]) is None
    assert guards.mismatch(call, [Box().get])


def test_guards_keep_no_model_tensor_or_array_alive():
    class Slotted:
        __slots__ = ("held",)

    def build():
        layer, array = nn.Linear(1, 1), np.ones(1, np.float32)

        class Local(Slotted):
            __slots__ = ("more",)

            def run(self):
                return [key(array) for key in self.held], layer

        holder = Local()
        holder.held = {layer: [array]}
        return holder, [weakref.ref(each) for each in (layer, layer.weight, array)]

    (holder, references), f = build(), lambda holder: holder.run()
    guards = watched(f, holder).guards()
    assert {id(each()) for each in references} <= set(map(id, guards.referents()))
    del holder
    gc.collect()
    assert [each() is None for each in references] == [True] * 3


def test_a_watch_says_which_objects_it_pins():
    held, other, items = bn.ones(1), bn.ones(1), [1]
    with Watch(f := lambda: (held, items, [2]), []) as watch:
        fresh = f()[2]
    assert [watch.reached(each) for each in (held, items, other, fresh)] == [
        True,
        True,
        False,
        False,
    ]


def test_atoms_are_told_apart_by_type_and_bits():
    def atoms():
        numbers = [0, 0.0, -0.0, False, 0j, complex(0, -0.0), float("nan"), 1, 1.0, True]
        numbers += [np.float32(0), np.float32(-0.0), np.float64(0), np.int32(0)]
        others = [None, ..., "a", b"a", bn.float32, np.dtype("f4"), bn.Device("cpu"), (), slice(1)]
        return [*numbers, *others, range(0), range(1, 1), (1,), (1.0,), frozenset([1])]

    keys = [*map(atom_key, atoms())]
    assert keys == [*map(atom_key, atoms())] and len({None, *keys}) == len(keys) + 1
    assert {atom_key(each) for each in ([], (Box(),), np.ones(1), bn.ones(()), len)} == {None}
