"""Running a chat template, which is a program that came with a checkpoint.

Jinja's sandbox keeps it from Python's insides. Here it is also metered: each step costs fuel, and
each value costs its length, so a template that loops or grows without end soon runs out.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from datetime import datetime
from typing import Any, NoReturn

from burnish._errors import ArgumentError, BurnishError, FormatError

# In characters, beyond what the messages themselves earn.
FUEL = 1 << 26
STEP = 256
MAX_INTEGER = 1 << 24
# No template can spell this name.
_METER = "burnish meter"


class _Meter:
    def __init__(self, fuel: int) -> None:
        self.fuel = fuel

    def spend(self, cost: int) -> None:
        self.fuel -= STEP + cost
        if self.fuel < 0:
            raise OverflowError("it takes too many steps or makes too much text")

    def value(self, value: Any) -> Any:
        self.spend(len(value) if isinstance(value, Sized) else 0)
        if isinstance(value, int) and value.bit_length() > 256:
            raise OverflowError("it makes too large a number")
        return value

    def argument(self, value: Any) -> Any:
        # A width or a count, as in `center` or `indent`, would be allocated before it is charged.
        if isinstance(value, int) and abs(value) > MAX_INTEGER:
            raise OverflowError(f"it passes too large a number to a function: {value}")
        return value

    def loop(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.spend(0)
            yield item


@functools.cache
def _environment() -> Any:
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset({"*", "**"})

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            # These two can make a huge value in one step, so they pay first.
            for value, count in ((left, right), (right, left)):
                if isinstance(count, int) and isinstance(value, Sized):
                    context[_METER].spend(8 * len(value) * max(count, 0))
            if operator == "**" and isinstance(right, int):
                context[_METER].spend(STEP * abs(right))
            return super().call_binop(context, operator, left, right)

        def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
            kind = type(obj).__name__
            raise jinja2.exceptions.SecurityError(f"the sandbox forbids {kind}.{attribute}")

    # Templates are written for these settings and helpers, which `transformers` gives them.
    sandbox = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, Generation]
    )
    del sandbox.globals["lipsum"]
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.filters[_METER] = jinja2.pass_context(
        lambda context, value, kind: getattr(context[_METER], kind)(value)
    )
    return sandbox


def _refuse(message: object) -> NoReturn:
    raise ArgumentError("render_chat", f"the chat template refuses these messages: {message}")


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> Any:
    """Compile a template in which each loop, each computed value and each output is metered."""
    from jinja2 import nodes

    def metered(node: Any, kind: str) -> Any:
        return nodes.Filter(node, _METER, [nodes.Const(kind)], [], None, None, lineno=node.lineno)

    def rewrite(node: Any, wrap: bool = True) -> Any:
        for name, field in node.iter_fields():
            # The statements that hold these two need them as they are.
            plain = name in ("call", "filter") or (name == "node" and not wrap)
            if isinstance(field, nodes.Node):
                setattr(node, name, rewrite(field, not plain))
            elif isinstance(field, list):
                field[:] = [rewrite(x) if isinstance(x, nodes.Node) else x for x in field]
        if isinstance(node, nodes.For):
            node.iter = metered(node.iter, "loop")
        elif isinstance(node, nodes.Output):
            node.nodes = [metered(each, "value") for each in node.nodes]
        elif isinstance(node, nodes.Call | nodes.Filter):
            node.args = [metered(each, "argument") for each in node.args]
            for keyword in node.kwargs:
                keyword.value = metered(keyword.value, "argument")
        computes = isinstance(node, nodes.Call | nodes.Filter | nodes.Concat | nodes.BinExpr)
        return metered(node, "value") if computes and wrap else node

    sandbox = _environment()
    return sandbox.from_string(rewrite(sandbox.parse(source)).set_environment(sandbox))


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return a message as templates expect it: no null field, and its reasoning by each name."""
    fields = {key: value for key, value in message.items() if value is not None}
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in fields:
            return {"thinking": fields[key], **fields, "reasoning_content": fields[key]}
    return fields


def render(
    op: str, source: str, messages: Sequence[Mapping[str, Any]], variables: dict[str, Any]
) -> str:
    """Return the text that the template `source` makes of `messages`."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError(f"{op}: messages must be a list of dicts, got {type(messages).__name__}")
    for i, message in enumerate(messages):
        keys = set(message) if isinstance(message, Mapping) else set()
        if "role" not in keys or not keys & {"content", "tool_calls"}:
            reason = (
                f"expected a dict with 'role' and 'content' as message {i}, got {message!r:.80}"
            )
            raise ArgumentError(op, reason, {"index": i})
    messages = [_normalized(message) for message in messages]
    # Some templates go over all the messages, or copy all the text so far, for each message.
    size = len(repr((messages, variables))) + 4 * STEP * len(messages)
    meter = _Meter(FUEL + size * (64 + 4 * len(messages)))
    given = {"tools": None, "documents": None, **variables, "messages": messages, _METER: meter}
    try:
        return str(_compiled(source).render(given))
    except BurnishError:
        raise
    except Exception as error:  # A template can provoke any of Python's errors.
        line = f" on line {number}" if (number := getattr(error, "lineno", None)) else ""
        why = str(error) or type(error).__name__
        raise FormatError(
            op,
            f"the chat template failed{line}: {why}; check the messages, "
            "pass plain text, or set the tokenizer's `chat_template`",
        ) from error
