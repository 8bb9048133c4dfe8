"""What a code object can read and write, as far as its instructions tell."""

import dis
import functools
import re
from types import CodeType
from typing import NamedTuple

_GLOBALS = frozenset(
    {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
)
_ATTRIBUTES = frozenset({"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"})
_ONE_VALUE = frozenset(
    {"LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL"}
    | {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"}
)
_PADDING = frozenset({"EXTENDED_ARG", "PRECALL", "NOP"})

# These reach attributes by strings.
_BY_NAME = frozenset({"getattr", "hasattr", "setattr", "delattr", "vars"})
_WRITERS = frozenset({"__setattr__", "__delattr__"})
# The name that such a method hands to a writer is a constant, or one that its caller spelled.
_WRITING_METHODS = _WRITERS | {"__init__", "__post_init__"}
_DOTTED_FIELD = re.compile(r"\{[^{}:!]*\.")


class Names(NamedTuple):
    attributes: frozenset[str]
    # Each global, with the attributes that are taken from it at once: ("np", "linalg", "norm").
    chains: tuple[tuple[str, ...], ...]
    # The builtins, such as `getattr`, whose every use here is accounted for.
    harmless: frozenset[str]
    # The first arguments of those among them that compute a name, as in `vars(self.config)`.
    subjects: tuple[tuple[str, ...], ...]
    # Each imported module's name, and the number of dots before it.
    imports: tuple[tuple[str, int], ...]
    # Whether it can reach attributes that it does not spell.
    computes_names: bool


def _identifiers(code: CodeType) -> set[str]:
    return {each for each in code.co_consts if type(each) is str and each.isidentifier()}


@functools.lru_cache(maxsize=4096)
def spelled(code: CodeType) -> frozenset[str]:
    """Return every name that might be an attribute's. It is far quicker than `names_in`."""
    names = frozenset(code.co_names)
    return names | _identifiers(code) if names & (_BY_NAME | _WRITERS) else names


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    attributes: set[str] = set()
    chains: dict[tuple[str, ...], None] = {}
    harmless = set(_BY_NAME) | ({"hash"} if code.co_name == "__hash__" else set())
    imports, subjects = [], []
    computes_names = False
    for at, step in enumerate(steps):
        name = step.argval
        if step.opname in _GLOBALS:
            end = at + 1
            while steps[end].opname in _ATTRIBUTES:
                end += 1
                if not steps[end - 1].opname.startswith("LOAD"):
                    break
            chains[tuple(each.argval for each in steps[at:end])] = None
            if name in _BY_NAME:
                # Only a global that is about to be called takes a second place on the stack.
                is_called = step.opname == "LOAD_GLOBAL" and _growth(step) == 2
                if is_called and (constant := _constant_name(steps, at + 1)):
                    attributes.add(constant)
                elif is_called and (subject := _subject(steps, at + 1)):
                    subjects.append(subject)
                else:
                    harmless.discard(name)
        elif step.opname == "IMPORT_NAME":
            imports.append((name, steps[at - 2].argval))
        elif step.opname == "MATCH_CLASS":
            computes_names = True
        elif step.opcode in dis.hasname:
            attributes.add(name)
            if name in ("format", "format_map"):
                # A template such as "{0.scale}" reads an attribute.
                text = steps[at - 1].argval if steps[at - 1].opname == "LOAD_CONST" else None
                computes_names |= type(text) is not str or bool(_DOTTED_FIELD.search(text))
    if attributes & _WRITERS and code.co_name in _WRITING_METHODS:
        attributes = attributes - _WRITERS | _identifiers(code)
    return Names(
        frozenset(attributes),
        tuple(chains),
        frozenset(harmless),
        tuple(subjects),
        tuple(imports),
        computes_names,
    )


def _constant_name(steps: list[dis.Instruction], at: int) -> str | None:
    """Return the name in arguments such as `(self.config, "name", None)`, which start at `at`."""
    starts = []
    while steps[at].opname in _ONE_VALUE:
        starts.append(at)
        at += 1
        while steps[at].opname == "LOAD_ATTR":
            at += 1
    if steps[at].opname != "CALL" or steps[at].arg != len(starts) or len(starts) < 2:
        return None
    name = steps[starts[1]]
    is_constant = name.opname == "LOAD_CONST" and steps[starts[1] + 1].opname != "LOAD_ATTR"
    return name.argval if is_constant and type(name.argval) is str else None


def _subject(steps: list[dis.Instruction], at: int) -> tuple[str, ...] | None:
    """Return the first of the arguments that start at `at`, if it is a dotted name."""
    first, at = steps[at], at + 1
    if not first.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
        return None
    # One instruction can load two variables.
    names, above = ([first.argval], 0) if type(first.argval) is str else ([first.argval[0]], 1)
    while not above and steps[at].opname == "LOAD_ATTR" and _growth(steps[at]) == 0:
        names.append(steps[at].argval)
        at += 1
    # The value has to stay on the stack, below the other arguments, until the call takes them all.
    for step in steps[at:]:
        if step.opname == "CALL" and step.arg == above + 1:
            return tuple(names)
        if step.opcode in dis.hasjrel or (above := above + _growth(step)) < 1:
            break
    return None


def _growth(step: dis.Instruction) -> int:
    # Python 3.11 counts the arguments of a call against the PRECALL before it.
    return -step.argval - 1 if step.opname == "CALL" else dis.stack_effect(step.opcode, step.arg)
