"""Reading a user's JSON schema into one that `llguidance` enforces in full, or saying why not."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from burnish._errors import ArgumentError

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 100
# `llguidance` recurses over an object's properties and along references, on the caller's stack.
MAX_PARTS = 5000
MAX_PROPERTIES = 1000
MAX_REFERENCE_NESTING = 500
# It computes with float64, which holds the integers up to here.
_MAX_EXACT = 2**53 - 1

_HOLD_A_MAP = ("properties", "patternProperties")
_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_ENFORCED = (
    *(*_HOLD_A_MAP, *_HOLD_SCHEMAS, *_BOUNDS, "type", "enum", "const", "required", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    *("pattern", "format"),
)
_UNENFORCED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
# Each of these demands nothing when it has this value.
_VACUOUS = {"uniqueItems": False, "propertyNames": {"type": "string"}}
_NEEDLESS = ("$schema", "$id", "deprecated", "contentSchema")
_LOOKAROUND = re.compile(r"\(\?<?[=!]|(?<!\\)\\[1-9bB]")
# A class of characters in a pattern, an escape, or any other character.
_ATOM = re.compile(r"\[(?:\[:\w+:]|\\.|[^][\\])+]|\\[xuU]\{\w+}|\\x\w\w|\\u\w{4}|\\.|.", re.S)
# What `llguidance` would write with \u, and so leaves out without a word; and that in a pattern.
_CONTROL = re.compile(r"[\0-\7\v\x0e-\x1f\x7f]")
_ESCAPED_CONTROL = re.compile(r"\\[av]|\\[xuU]\{?0*(?i:[0-7bef]|1[0-9a-f]|7f)}?")
# Its own dates have a 29th of February in every year.
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_REAL_DAY = f"^([0-9]{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|({_LEAP_YEAR})-02-29)"


def _stem(keyword: str) -> str:
    return keyword.lower().replace("_", "").removesuffix("s")


_BY_STEM = {_stem(keyword): keyword for keyword in (*_ENFORCED, *_UNENFORCED)}


def json_copy(op: str, what: str, value: Any, *, parse: bool = False) -> Any:
    """Return `value` as new, plain JSON data of limited nesting. With `parse`, it is JSON text."""
    too_deep = ArgumentError(op, f"{what} nests deeper than the limit of {MAX_NESTING}")
    try:
        text = json.dumps(json.loads(value) if parse else value, allow_nan=False, default=_as_dict)
        data = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except (ValueError, TypeError) as error:
        raise ArgumentError(op, f"{what} is not valid JSON: {error}") from None
    level = [data]
    for _ in range(MAX_NESTING + 1):
        if not (level := [inner for each in level for _, inner in _entries(each)]):
            return data
    raise too_deep


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _entries(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        yield from value.items() if isinstance(value, dict) else enumerate(value)


def read_schema(op: str, what: str, schema: object, *, strict: bool = True) -> dict[str, Any]:
    """Return a checked copy of a dict, of JSON text, or of a class's `model_json_schema()`.

    Unless it is `strict`, keywords that no grammar can enforce are left out, and do not raise.
    """
    if callable(describe := getattr(schema, "model_json_schema", None)):
        schema = describe()
    if not isinstance(schema, Mapping | str):
        expected = "a dict, JSON text or a class with model_json_schema()"
        raise TypeError(f"{op}: {what} must be {expected}, got {schema!r:.80}")
    root = json_copy(op, what, schema, parse=isinstance(schema, str))
    if not isinstance(root, dict):
        raise ArgumentError(op, f"{what} must be a JSON object, got {root!r:.80}")
    if (size := len(json.dumps(root))) > MAX_CHARACTERS:
        reason = f"{what} has {size:,} characters, and the limit is {MAX_CHARACTERS:,}"
        raise ArgumentError(op, reason, {"size": size})
    _Checker(op, what, root, strict).run()
    return root


class _Place(NamedTuple):
    path: str
    # The reference that led here, and how many subschemas lie between its target and this one.
    origin: str = "#"
    depth: int = 1
    # An inner `$id` changes what the references below it mean.
    is_under_id: bool = False


class _Checker:
    """Visits each subschema that applies, once, and edits it in place."""

    def __init__(self, op: str, what: str, root: dict[str, Any], strict: bool) -> None:
        self._op, self._what, self._root, self._strict = op, what, root, strict

    def run(self) -> None:
        pending, seen, size = [(self._root, _Place("#"))], set(), 0
        # How deep the deepest reference lies in each subschema that is referred to.
        depths: dict[str, int] = {}
        while pending:
            node, place = pending.pop()
            if isinstance(node, bool) or id(node) in seen:
                continue
            if not isinstance(node, dict):
                raise self._error(place.path, f"must be an object or a boolean, got {node!r:.80}")
            seen.add(id(node))
            if node is not self._root and str(node.get("$id", "#"))[:1] != "#":
                place = place._replace(is_under_id=True)
            if "$ref" in node:
                if place.is_under_id:
                    raise self._error(place.path, "has a $ref under an inner $id; remove the $id")
                target = self._target(reference := node["$ref"], place.path)
                pending.append((target, _Place(reference, reference)))
                depths[place.origin] = max(depths.get(place.origin, 0), place.depth)
            self._check(node, place.path)
            inner = list(_subschemas(node, place.path))
            pending += [(x, place._replace(path=at, depth=place.depth + 1)) for x, at in inner]
            if (size := size + len(inner) + self._other_members(node, place.path)) > MAX_PARTS:
                raise self._error("#", f"has more parts than the limit of {MAX_PARTS:,}")
        if sum(depths.values()) > MAX_REFERENCE_NESTING:
            limit = MAX_REFERENCE_NESTING
            raise self._error("#", f"has references that together nest past the limit of {limit}")

    def _other_members(self, node: dict[str, Any], path: str) -> int:
        """Count the members of objects and arrays that `node` spells out with no subschema."""
        described = {name for name, _ in _entries(node.get("properties"))}
        constants = [node.get("const"), *(value for _, value in _entries(node.get("enum")))]
        count = len(_required(node) - described) + sum(map(_member_count, constants))
        if count + len(described) > MAX_PROPERTIES:
            raise self._error(path, f"has more properties than the limit of {MAX_PROPERTIES:,}")
        return count

    def _error(self, path: str, why: str) -> ArgumentError:
        where = "" if path == "#" else f" at {path:.200}"
        return ArgumentError(self._op, f"{self._what}{where} {why}", {"path": path})

    def _target(self, reference: object, path: str) -> Any:
        if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
            why = f"has the $ref {reference!r:.200}, and nothing outside the schema is fetched"
            raise self._error(path, f"{why}; put it in $defs, and refer to '#/$defs/NAME'")
        node: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                node = node[int(key) if isinstance(node, list) else key]
            except (LookupError, ValueError, TypeError):
                why = f"has the $ref {reference!r:.200}, which points at nothing"
                raise self._error(path, why) from None
        return node

    def _check(self, node: dict[str, Any], path: str) -> None:
        for key, value in list(node.items()):
            if key in _NEEDLESS or (key in _VACUOUS and value == _VACUOUS[key]):
                del node[key]
            elif why := _unenforceable(key, value, node):
                if self._strict:
                    raise self._error(path, why)
                del node[key]
            elif key in _BOUNDS and _is_inexact(value):
                node[key] = _BOUNDS[key] * _MAX_EXACT
            elif key == "pattern" and isinstance(value, str):
                node[key] = _with_exact_classes(value)
            elif key == "patternProperties" and isinstance(value, dict):
                node[key] = {_with_exact_classes(name): inner for name, inner in value.items()}
        others = node.get("allOf", [])
        if node.get("format") in ("date", "date-time") and isinstance(others, list):
            node["allOf"] = [*others, {"pattern": _REAL_DAY}]
        if "anyOf" not in node and isinstance(node.get("oneOf"), list):
            self._untangle(node, path)

    def _untangle(self, node: dict[str, Any], path: str) -> None:
        """Turn a `oneOf` of objects that a tag tells apart into an `anyOf`.

        `llguidance` proves that too, but not through references, which is how Pydantic writes it.
        """
        options = node["oneOf"]
        if not (all(isinstance(x, dict) for x in options) and any("$ref" in x for x in options)):
            return
        targets = [self._target(x["$ref"], path) if "$ref" in x else x for x in options]
        tags = [_tags(each) for each in targets]
        for name in tags[0]:
            values = [value for each in tags for value in each.get(name, ())]
            if all(name in each for each in tags) and len({*values}) == len(values):
                node["anyOf"] = [
                    option if name in _required(target) else {"allOf": [option], "required": [name]}
                    for option, target in zip(node.pop("oneOf"), targets, strict=True)
                ]
                return


def _subschemas(node: dict[str, Any], path: str) -> Iterator[tuple[Any, str]]:
    for key, value in node.items():
        if key in _HOLD_A_MAP or (key in _HOLD_SCHEMAS and isinstance(value, list)):
            yield from ((inner, f"{path}/{key}/{name}") for name, inner in _entries(value))
        elif key in _HOLD_SCHEMAS:
            yield value, f"{path}/{key}"


def _unenforceable(key: str, value: Any, node: dict[str, Any]) -> str | None:
    if key in _UNENFORCED:
        return f"has {key!r}, which no grammar can enforce; remove it, and check the reply yourself"
    if key not in _ENFORCED and _stem(key) in _BY_STEM:
        return f"has the unknown keyword {key!r}; did you mean {_BY_STEM[_stem(key)]!r}?"
    if key == "pattern" and isinstance(value, str) and _LOOKAROUND.search(value):
        return f"has the pattern {value!r:.80}, and no grammar can look around or refer back"
    if _spells_control(key, value):
        return f"has a control character in {key!r}, and a reply has no \\u escapes; remove it"
    # A grammar cannot keep a name from coming twice, which would count once.
    if key == "minProperties" and isinstance(value, int) and value > len(_required(node)) + 1:
        return f"has minProperties {value}, which cannot be enforced; list the names in 'required'"
    is_far_bound = key in _BOUNDS and _is_inexact(value) and (value > 0) != (_BOUNDS[key] > 0)
    if is_far_bound or (key in ("const", "enum") and _holds(_is_inexact, value)):
        return f"has a number in {key!r} that is beyond ±(2**53 - 1); ask for a string instead"
    return None


def _with_exact_classes(pattern: str) -> str:
    """Take NUL, which no reply holds, out of each class of characters.

    `llguidance` adds the quote and the backslash to one that has all control characters.
    """
    return _ATOM.sub(lambda x: rf"[{x[0]}&&[^\x00]]" if _is_class(x[0]) else x[0], pattern)


def _is_class(atom: str) -> bool:
    return atom[0] == "[" and len(atom) > 1


def _spells_control(key: str, value: object) -> bool:
    if key in ("const", "enum"):
        return _holds(lambda x: isinstance(x, str) and bool(_CONTROL.search(x)), value)
    if key not in ("pattern", "patternProperties"):
        return False
    patterns = [value] if key == "pattern" else [name for name, _ in _entries(value)]
    atoms = (atom for each in patterns if isinstance(each, str) for atom in _ATOM.findall(each))
    bare = (atom[1:-1] if _is_class(atom) else atom for atom in atoms)
    return any(_CONTROL.fullmatch(each) or _ESCAPED_CONTROL.fullmatch(each) for each in bare)


def _is_inexact(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) > _MAX_EXACT


def _holds(is_it: Callable[[object], bool], value: object) -> bool:
    return is_it(value) or any(is_it(key) or _holds(is_it, x) for key, x in _entries(value))


def _member_count(value: object) -> int:
    return sum(1 + _member_count(inner) for _, inner in _entries(value))


def _required(node: dict[str, Any]) -> set[str]:
    return {name for _, name in _entries(node.get("required")) if isinstance(name, str)}


def _tags(node: Any) -> dict[str, list[str]]:
    """Return the properties of an object's schema that take only listed strings, with those."""
    if not (isinstance(node, dict) and node.get("type") == "object"):
        return {}
    listed = {
        name: [inner["const"]] if "const" in inner else inner.get("enum")
        for name, inner in _entries(node.get("properties"))
        if isinstance(inner, dict)
    }
    return {
        name: values
        for name, values in listed.items()
        if isinstance(values, list) and all(isinstance(each, str) for each in values)
    }
