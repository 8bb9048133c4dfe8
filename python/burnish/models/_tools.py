"""A chat as OpenAI's API gives it, with tools: its prompt, its grammar, and its reply's parser."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from burnish._errors import ArgumentError, FormatError, error_context
from burnish.models._json_schema import MAX_CHARACTERS, json_copy, read_schema
from burnish.models._messages import Escaper, Message, bad, read_function, read_messages
from burnish.models._schema import Grammar, checked, json_grammar, json_rule
from burnish.models._tokenizer import Tokenizer
from burnish.models._tool_calls import (
    FORMATS,
    HERMES,
    CallFormat,
    CallParser,
    calls_lark,
)
from burnish.models._vocabulary import special_ids

MAX_TOOLS = 256
Tool = dict[str, Any]
Render = Callable[[list[Message], list[Tool]], str]

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON inside <tool_call></tool_call> tags:
<tool_call>
{{"name": <function name>, "arguments": <object of arguments>}}
</tool_call>
The user will send its result inside <tool_response></tool_response> tags.
Then use the result to answer in plain words."""


@dataclass(frozen=True)
class Chat:
    """The prompt's tokens, and the grammar to pass as `schema` if the reply has one."""

    tokens: list[int]
    grammar: Grammar | None
    _form: CallFormat | None = None
    _anchored: bool = False

    def parser(self) -> CallParser:
        """Return a parser for the text of one reply."""
        return CallParser(self._form, anchored=self._anchored)


def prepare_chat(
    op: str,
    tokenizer: Tokenizer,
    messages: object,
    *,
    tools: object = None,
    tool_choice: object = None,
    parallel_tool_calls: object = True,
    schema: object = None,
    variables: Mapping[str, Any] | None = None,
) -> Chat:
    """Check the fields of a request, and render them. The template also sees `variables`.

    A reply that calls no tool follows `schema`, if there is one.
    """
    with _field("messages"):
        history = read_messages(op, messages)
    with _field("tools"):
        offered = _read_tools(op, tools)
    names, must_call, may_repeat = _read_choice(op, tool_choice, offered)
    if not isinstance(parallel_tool_calls, bool | None):
        raise bad(op, "parallel_tool_calls", "true or false", parallel_tool_calls)
    with _field("response_format"):
        grammar = None if schema is None else json_grammar(op, schema)

    escaper = Escaper(tokenizer)
    render = _renderer(op, tokenizer, escaper.escaped(_read_variables(op, variables)))
    # A model that sees tools and may not call them writes broken calls, so it is shown none.
    shown = escaper.escaped(list(offered.values())) if names else []
    history, form = escaper.escaped(history), None
    if shown or any(each["role"] == "tool" or "tool_calls" in each for each in history):
        form = _own_format(render, with_tools=bool(shown))
        # A call that is bare JSON could not be told from a reply that is.
        if form and form.trigger == "{" and names and grammar and not must_call:
            form = None
        if form is None:
            history, shown, form = _in_plain_messages(history, shown), [], HERMES
            # A model that was not tuned for tools repeats a forced call until it is cut off.
            may_repeat = not must_call
        elif form.id_length:
            _fit_ids(history, form.id_length)
    with _field("messages"):
        tokens = escaper.encode(op, render(_keeping_system(render, history, shown), shown))
    if not (names and form):
        return Chat(tokens, grammar)

    otherwise = "TEXT" if schema is None else json_rule(read_schema(op, "the schema", schema))
    with _field("tools"):
        lark = calls_lark(
            form,
            {name: _arguments_rule(op, offered[name]["function"]) for name in names},
            parallel=may_repeat and parallel_tool_calls is not False,
            otherwise=None if must_call else otherwise,
        )
        literals = "\n".join(each for each in form if isinstance(each, str))
        markers = (i for text, i in special_ids(tokenizer.backend).items() if text in literals)
        grammar = checked(op, "the tools' parameters", Grammar(lark, frozenset(markers)))
    return Chat(tokens, grammar, form, form.lead is not None or schema is not None)


@contextmanager
def _field(param: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        error.details.setdefault("param", param)
        raise


def _read_tools(op: str, tools: object) -> dict[str, Tool]:
    tools = json_copy(op, "tools", [] if tools is None else tools)
    if not isinstance(tools, list):
        raise bad(op, "tools", "a list", tools)
    if len(tools) > MAX_TOOLS or len(json.dumps(tools)) > MAX_CHARACTERS:
        raise ArgumentError(op, f"the limit is {MAX_TOOLS} tools, of {MAX_CHARACTERS:,} characters")
    by_name: dict[str, Tool] = {}
    for i, tool in enumerate(tools):
        function, param = read_function(op, f"tools[{i}]", tool), f"tools[{i}].function"
        if (name := function["name"]) in by_name or not re.fullmatch(r"[\w.-]{1,128}", name, re.A):
            expected = "unique, and up to 128 letters, digits, '_', '-' and '.'"
            raise bad(op, f"{param}.name", expected, name)
        function = {key: value for key, value in function.items() if value is not None}
        for key, kind, expected in (
            ("description", str, "text"),
            ("parameters", dict, "a JSON schema"),
            ("strict", bool, "true or false"),
        ):
            if key in function and not isinstance(function[key], kind):
                raise bad(op, f"{param}.{key}", expected, function[key])
        by_name[name] = tool | {"function": function}
    return by_name


def _read_choice(op: str, choice: Any, offered: dict[str, Tool]) -> tuple[list[str], bool, bool]:
    """Return which functions may be called, whether one must be, and whether several may."""
    if choice in (None, "auto", "none"):
        return [] if choice == "none" else list(offered), False, True
    if not offered:
        raise bad(op, "tool_choice", "'auto' or 'none' when there are no tools", choice)
    if choice == "required":
        return list(offered), True, True
    if not isinstance(choice, dict):
        raise bad(op, "tool_choice", "'none', 'auto', 'required' or a function", choice)
    chosen: Any = [choice]
    mode = None
    if choice.get("type") == "allowed_tools":
        subset = choice.get("allowed_tools")
        chosen, mode = map((subset if isinstance(subset, dict) else {}).get, ("tools", "mode"))
        if not (isinstance(chosen, list) and chosen and mode in ("auto", "required")):
            expected = "an object with tools, and the mode 'auto' or 'required'"
            raise bad(op, "tool_choice.allowed_tools", expected, subset)
    names = [read_function(op, "tool_choice", each)["name"] for each in chosen]
    if unknown := [name for name in names if name not in offered]:
        raise bad(op, "tool_choice", "a function among the tools", unknown[0])
    return names, mode != "auto", mode is not None


def _arguments_rule(op: str, function: dict[str, Any]) -> str:
    what, strict = f"the schema of the tool {function['name']!r}", function.get("strict", False)
    schema = read_schema(op, what, function.get("parameters") or {"properties": {}}, strict=strict)
    if schema.setdefault("type", "object") != "object":
        raise ArgumentError(op, f"{what} must have the type 'object', got {schema['type']!r:.80}")
    # A function takes no argument that it does not list, unless its schema says so.
    listed, required = schema.get("properties"), schema.get("required", [])
    adds_more = {"$ref", "allOf", "anyOf", "oneOf", "minProperties"} & schema.keys()
    is_whole = isinstance(listed, dict) and isinstance(required, list) and not adds_more
    if is_whole and all(str(name) in schema["properties"] for name in required):
        schema.setdefault("additionalProperties", False)
    rule = json_rule(schema, strict=strict)
    checked(op, what, Grammar(f"start: {rule}"))
    return rule


def _read_variables(op: str, variables: object) -> dict[str, Any]:
    param = "chat_template_kwargs"
    given = json_copy(op, param, {} if variables is None else variables)
    if not isinstance(given, dict):
        raise bad(op, param, "an object", given)
    if taken := given.keys() & {"self", "messages", "tools", "chat_template"}:
        raise bad(op, param, "variables that the request does not set otherwise", min(taken))
    return given


def _renderer(op: str, tokenizer: Tokenizer, variables: dict[str, Any]) -> Render:
    def render(messages: list[Message], tools: list[Tool]) -> str:
        with error_context(op):
            return tokenizer.render_chat(messages, tools=tools or None, **variables)

    return render


def _tried(render: Render, messages: list[Message], tools: list[Tool]) -> str:
    """Return what the template makes of a sample, or nothing if it refuses."""
    try:
        return render(messages, tools)
    except (ArgumentError, FormatError):
        return ""


def _own_format(render: Render, *, with_tools: bool) -> CallFormat | None:
    """Return the format in which the template writes calls, if it shows tools and results too."""
    name, arguments, call_id = "sample_function", {"x": "y"}, "sampleid1"
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    function = {"name": name, "description": "sample_purpose", "parameters": parameters}
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    messages: list[Message] = [
        {"role": "user", "content": "Call it."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "sample_result"},
    ]
    text = _tried(render, messages, [{"type": "function", "function": function}] * with_tools)
    if "sample_result" not in text or (with_tools and "sample_purpose" not in text):
        return None
    # Some of Mistral's templates write an id that the model does not.
    text = text.replace(f"[CALL_ID]{call_id}", "")
    shown = (x for x in FORMATS if x._replace(closing="").written([(name, arguments)]) in text)
    return next(shown, None)


def _fit_ids(messages: list[Message], length: int) -> None:
    places = [(call, "id") for each in messages for call in each.get("tool_calls", ())]
    places += [(each, "tool_call_id") for each in messages if each["role"] == "tool"]
    for holder, key in places:
        if len(holder[key]) != length:
            holder[key] = hashlib.sha256(holder[key].encode(errors="replace")).hexdigest()[:length]


def _in_plain_messages(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """Return a chat in which tools, calls and results are text, in the format of Hermes."""
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        rest = {k: v for k, v in message.items() if k not in ("tool_calls", "tool_call_id")}
        if calls := [each["function"] for each in message.get("tool_calls", ())]:
            written = HERMES.written([(each["name"], each["arguments"]) for each in calls])
            content = f"{content}\n{written}" if content else written
        elif role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
            rest = {"role": "user"}
        # Many templates insist that the user and the assistant take turns.
        joins = role == "tool" or (role == "user" and follows_result)
        if joins and plain and plain[-1]["role"] == "user":
            plain[-1]["content"] += f"\n{content}"
        else:
            plain.append(rest | {"content": content})
        follows_result = role == "tool"
    if tools:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        content = "\n\n".join([*own, _INSTRUCTIONS.format(tools=listed)])
        plain.insert(0, {"role": "system", "content": content})
    return plain


def _keeping_system(render: Render, messages: list[Message], tools: list[Tool]) -> list[Message]:
    """Give the system's words to the user, if the template would drop or refuse them."""
    sample = [{"role": "system", "content": "sample_rule"}, {"role": "user", "content": "Hello."}]
    if messages[0]["role"] != "system" or "sample_rule" in _tried(render, sample, tools):
        return messages
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{"role": "user", "content": system["content"]}, *rest]
