"""What a code object can read and write, as far as its instructions tell."""

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_GLOBALS = frozenset(
    {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
)
_ATTRIBUTES = frozenset({"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"})
_PADDING = frozenset({"EXTENDED_ARG", "PRECALL", "NOP"})

# These reach attributes by strings.
_BY_NAME = frozenset({"getattr", "hasattr", "setattr", "delattr", "vars"})
_WRITERS = frozenset({"__setattr__", "__delattr__"})
# The name that such a method hands to a writer is a constant, or one that its caller spelled.
_WRITING_METHODS = _WRITERS | {"__init__", "__post_init__"}
_COMPUTED_STORES = _WRITERS | {"setattr", "delattr", "__dict__", "globals"}
_STORES = frozenset(
    dis.opmap[f"{verb}_{noun}"] for verb in ("STORE", "DELETE") for noun in ("ATTR", "GLOBAL")
)
_DOTTED_FIELD = re.compile(r"\{[^{}:!]*\.")


class Names(NamedTuple):
    attributes: frozenset[str]
    # Each global, with the attributes that are taken from it at once: ("np", "linalg", "norm").
    chains: tuple[tuple[str, ...], ...]
    # The builtins, such as `getattr`, whose every use here is accounted for.
    harmless: frozenset[str]
    # `id`, and those that compute a name, each with its first argument, as in `vars(self.config)`.
    subjects: tuple[tuple[str, tuple[str, ...]], ...]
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
def stored(code: CodeType) -> frozenset[str] | None:
    """Return the attributes and globals that code sets or deletes, or None if it may be any."""
    if len(code.co_names) > 256 or not _COMPUTED_STORES.isdisjoint(code.co_names):
        return None
    steps = zip(code.co_code[::2], code.co_code[1::2], strict=True)
    return frozenset(code.co_names[at] for opcode, at in steps if opcode in _STORES)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = list(_steps(code))
    attributes: set[str] = set()
    chains: dict[tuple[str, ...], None] = {}
    harmless = {*_BY_NAME, "id"} | ({"hash"} if code.co_name == "__hash__" else set())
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
            if name in _BY_NAME or name == "id":
                given = _arguments(steps, at)
                if given[1:] and [each.opname for each in given[1]] == ["LOAD_CONST"]:
                    attributes.add(str(given[1][0].argval))
                elif given and (subject := _dotted(given[0])):
                    subjects.append((name, subject))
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


def _arguments(steps: list[dis.Instruction], at: int) -> list[list[dis.Instruction]]:
    """Return the instructions of each argument of the global at `at`, if it is plainly called."""
    # Only a global that is about to be called takes a second place on the stack.
    if steps[at].opname != "LOAD_GLOBAL" or _growth(steps[at]) != 2:
        return []
    # An argument ends at the last instruction that leaves the stack at its height.
    height, ends = 0, {0: at}
    for place, step in enumerate(steps[at + 1 :], at + 1):
        if step.opname == "CALL" and step.arg == height and ends.keys() >= set(range(height + 1)):
            return [steps[ends[each] + 1 : ends[each + 1] + 1] for each in range(height)]
        height += _growth(step)
        if height < 1 or step.opcode in dis.hasjrel:
            break
        ends[height] = place
    return []


def _dotted(steps: list[dis.Instruction]) -> tuple[str, ...] | None:
    """Return the parts of an expression such as `self.config`."""
    is_variable = steps[0].opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"))
    is_dotted = is_variable and all(each.opname == "LOAD_ATTR" for each in steps[1:])
    return tuple(each.argval for each in steps) if is_dotted else None


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        if step.opname.count("LOAD_FAST") == 2:
            # One instruction loads two variables.
            single = step._replace(opname="LOAD_FAST", opcode=dis.opmap["LOAD_FAST"], arg=0)
            yield from (single._replace(argval=name) for name in step.argval)
        elif step.opname not in _PADDING:
            yield step


def _growth(step: dis.Instruction) -> int:
    # Python 3.11 counts the arguments of a call against the PRECALL before it.
    return -step.argval - 1 if step.opname == "CALL" else dis.stack_effect(step.opcode, step.arg)
