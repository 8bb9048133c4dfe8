"""How models write their calls of tools: each format's text, its grammar, and a parser for it."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class CallFormat(NamedTuple):
    """Calls are written `trigger opening NAME middle ARGUMENTS (between NAME ...) closing`."""

    trigger: str
    opening: str
    middle: str
    # With none, a reply holds one call at most.
    between: str | None
    closing: str
    # A model may put this before a trigger that counts only at the start of a reply.
    lead: str | None = None
    # The length that the template demands of a call's id.
    id_length: int | None = None

    def written(self, calls: Sequence[tuple[str, object]]) -> str:
        """Return the text of calls, each a name and its arguments."""
        texts = (name + self.middle + json.dumps(x, ensure_ascii=False) for name, x in calls)
        return self.trigger + self.opening + (self.between or "").join(texts) + self.closing

    def triggers(self) -> list[str]:
        return [self.trigger] if self.lead is None else [self.trigger, self.lead + self.trigger]


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = CallFormat(
    "<tool_call>",
    f"\n{_NAME}",
    _ARGUMENTS,
    f"}}\n</tool_call>\n<tool_call>\n{_NAME}",
    "}\n</tool_call>",
)
LLAMA = CallFormat("{", '"name": "', '", "parameters": ', None, "}", lead="<|python_tag|>")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", f"[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]", None, 9)
MISTRAL = CallFormat("[TOOL_CALLS]", "", "[ARGS]", "[TOOL_CALLS]", "", id_length=9)
FORMATS = (HERMES, LLAMA, MISTRAL_LIST, MISTRAL_LIST._replace(opening=f" [{_NAME}"), MISTRAL)


def calls_lark(
    form: CallFormat, arguments: Mapping[str, str], *, parallel: bool, otherwise: str | None
) -> str:
    """Return the grammar of a reply, given the rule for each function's arguments by its name.

    A reply without calls is `otherwise`: a rule, or "TEXT" for any. With none, it must call.
    """
    quoted = json.dumps
    calls = f"{quoted(form.opening)} call"
    if parallel and form.between is not None:
        calls += f" ({quoted(form.between)} call)*"
    triggers = " | ".join(map(quoted, form.triggers()))
    rules = [
        f"calls: {calls} {quoted(form.closing)}",
        "call: " + " | ".join(f"call_{i}" for i in range(len(arguments))),
        f"TRIGGER: {triggers}",
        "TEXT: /(?s:.*)/",
    ]
    for i, (name, rule) in enumerate(arguments.items()):
        rules += [f"call_{i}: {quoted(name + form.middle)} value_{i}", f"value_{i}: {rule}"]
    if otherwise is None:
        rules += ['start: " "? TRIGGER calls']
    elif otherwise != "TEXT":
        rules += ['start: " "? (value | TRIGGER calls)', f"value: {otherwise}"]
    elif form.lead is None:
        rules += ["start: TEXT | head calls", "head[lazy]: TEXT TRIGGER"]
    else:
        rules += ["start: PLAIN | HEAD calls", r"HEAD: /[ \n]*/ TRIGGER"]
        rules += ["PLAIN: TEXT & ~(HEAD TEXT)"]
    return "\n".join(rules)


@dataclass
class ToolCall:
    id: str
    name: str
    # JSON text, which is unfinished if the reply was cut short.
    arguments: str = ""


class CallDelta(NamedTuple):
    """A piece of call number `index`. Only its first piece has the id and the name."""

    index: int  # type: ignore[assignment]
    id: str | None
    name: str | None
    arguments: str


class CallParser:
    """Splits a reply that follows `calls_lark` into content and calls, as its text comes.

    With no format, all is content. If it is `anchored`, calls come at the start or not at all.
    """

    def __init__(self, form: CallFormat | None, *, anchored: bool = False) -> None:
        self.calls: list[ToolCall] = []
        self._form, self._anchored = form, anchored
        self._content: list[str] = []
        self._held = ""
        self._is_triggered = False
        # Where the arguments stand: in how many objects, and whether in a string or an escape.
        self._depth: int | None = None
        self._in_string = self._in_escape = False

    @property
    def content(self) -> str:
        return "".join(self._content)

    def push(self, text: str) -> list[str | CallDelta]:
        """Return the content and the pieces of calls that `text` settles."""
        self._held += text
        found: list[str | CallDelta] = []
        if not self._is_triggered and (content := self._read_content()):
            self._content.append(content)
            found.append(content)
        while self._is_triggered and self._held:
            delta = self._read_name() if self._depth is None else self._read_arguments()
            if delta is None:
                break
            found.append(delta)
        return found

    def finish(self) -> list[str | CallDelta]:
        """Return the content that was held back because it might have begun a call."""
        if self._is_triggered:
            return []
        self._form = None
        return self.push("")

    def finish_reason(self, reason: str) -> str:
        """Return why the reply ended, given why its generation did."""
        if reason != "stop" or not self._is_triggered:
            return reason
        return "tool_calls" if self.calls and self._depth is None else "length"

    def _read_content(self) -> str:
        text = self._held
        triggers = self._form.triggers() if self._form else []
        if self._anchored:
            start = text.lstrip(" \n")
            if found := [each for each in triggers if start.startswith(each)]:
                self._held, self._is_triggered = start.removeprefix(found[0]), True
                return ""
            if any(each.startswith(start) for each in triggers):
                return ""
            self._form = None
        if self._form is None:
            self._held = ""
            return text
        trigger = self._form.trigger
        content, marker, self._held = text.partition(trigger)
        self._is_triggered = bool(marker)
        if not marker:
            begun = (n for n in range(len(trigger), 0, -1) if text.endswith(trigger[:n]))
            content = text[: len(text) - next(begun, 0)]
            self._held = text[len(content.rstrip()) :]
        # White space before a call only sets it apart.
        return content.rstrip()

    def _read_name(self) -> CallDelta | None:
        form = self._form
        assert form is not None
        before = form.between if self.calls else form.opening
        pattern = rf"\s*{re.escape((before or '').lstrip())}(.+?){re.escape(form.middle)}"
        if before is None or not (found := re.match(pattern, self._held)):
            return None
        self.calls.append(call := ToolCall(f"call_{secrets.token_hex(12)}", found[1]))
        self._held, self._depth = self._held[found.end() :], 0
        return CallDelta(len(self.calls) - 1, call.id, call.name, "")

    def _read_arguments(self) -> CallDelta | None:
        assert self._depth is not None
        text = self._held if self._depth else self._held.lstrip()
        end = len(text)
        for at, character in enumerate(text):
            if self._in_escape:
                self._in_escape = False
            elif self._in_string:
                self._in_escape, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            else:
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    end, self._depth = at + 1, None
                    break
        self._held = text[end:]
        self.calls[-1].arguments += text[:end]
        return CallDelta(len(self.calls) - 1, None, None, text[:end]) if end else None
