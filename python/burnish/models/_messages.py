"""From the messages of OpenAI's chat API to those that templates take, and on to tokens."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from burnish._errors import ArgumentError
from burnish.models._encoding import check_text, encode
from burnish.models._json_schema import json_copy
from burnish.models._tokenizer import Tokenizer, import_tokenizers
from burnish.models._vocabulary import special_ids

Message = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool")


def bad(op: str, param: str, expected: str, got: object) -> ArgumentError:
    return ArgumentError(op, f"{param} must be {expected}, got {got!r:.80}", {"param": param})


def read_messages(op: str, messages: object) -> list[Message]:
    """Return checked copies, with content as text, arguments as objects, and one system message."""
    messages = json_copy(op, "messages", messages)
    if not (isinstance(messages, list) and messages):
        raise bad(op, "messages", "a list of at least one message", messages)
    read = [_message(op, f"messages[{i}]", each) for i, each in enumerate(messages)]
    count = next((i for i, each in enumerate(read) if each["role"] != "system"), len(read))
    if count > 1:
        read[:count] = [read[0] | {"content": "\n\n".join(x["content"] for x in read[:count])}]
    return read


def _message(op: str, param: str, message: object) -> Message:
    if not isinstance(message, dict):
        raise bad(op, param, "an object with a role and content", message)
    fields = {key: value for key, value in message.items() if value is not None}
    if (role := fields.get("role")) not in _ROLES:
        raise bad(op, f"{param}.role", f"one of {', '.join(_ROLES)}", role)
    for key in ("audio", "function_call"):
        if key in fields:
            raise bad(op, f"{param}.{key}", "absent, since it is not supported", fields[key])
    if role == "developer":
        fields["role"] = "system"
    if role == "tool" and not isinstance(given := fields.get("tool_call_id"), str):
        raise bad(op, f"{param}.tool_call_id", "the id of a call", given)
    if (calls := fields.pop("tool_calls", [])) != []:
        if role != "assistant" or not isinstance(calls, list):
            raise bad(op, f"{param}.tool_calls", "a list, in an assistant's message", calls)
        fields["tool_calls"] = [
            _call(op, f"{param}.tool_calls[{i}]", each) for i, each in enumerate(calls)
        ]
    # A reply that had no text comes back with no content.
    absent = fields.pop("refusal", "") if role == "assistant" else None
    return fields | {"content": _text(op, f"{param}.content", fields.get("content", absent))}


def _text(op: str, param: str, content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise bad(op, param, "text or a list of parts", content)
    texts = []
    for i, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else part
        if not (isinstance(part, dict) and kind in ("text", "refusal")):
            raise bad(op, f"{param}[{i}].type", "'text', since the model reads only text", kind)
        if not isinstance(part.get(kind), str):
            raise bad(op, f"{param}[{i}].{kind}", "text", part.get(kind))
        texts.append(part[kind])
    return "\n".join(texts)


def read_function(op: str, param: str, item: object) -> dict[str, Any]:
    """Return the named function inside a tool, a call of one, or a choice of one."""
    if not isinstance(item, dict):
        raise bad(op, param, "an object with a function", item)
    if item.get("type", "function") != "function":
        raise bad(op, f"{param}.type", "'function'", item["type"])
    function = item.get("function")
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise bad(op, f"{param}.function", "an object with a name", function)
    return function


def _call(op: str, param: str, call: Any) -> dict[str, Any]:
    function = read_function(op, param, call)
    if not isinstance(call.get("id"), str):
        raise bad(op, f"{param}.id", "text", call.get("id"))
    param, arguments = f"{param}.function.arguments", function.get("arguments")
    if isinstance(arguments, str):
        arguments = json_copy(op, param, arguments.strip() or "{}", parse=True)
    if not isinstance(arguments, dict):
        raise bad(op, param, "a JSON object", arguments)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call["id"], "type": "function", "function": function}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Escaper:
    """Keeps the spelling of a special token in a message as text, so that none can forge a turn.

    The template sees a placeholder for each, so the special tokens in its output are its own.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = _any_of(special_ids(tokenizer.backend))
        # Digits come through a template's filters as they are.
        self._nonce = str(10**24 + secrets.randbelow(10**24))
        self._placeholders: dict[str, str] = {}

    def escaped(self, value: Any) -> Any:
        """Return JSON data with a placeholder for each special token's spelling."""
        if isinstance(value, str):
            return self._special.sub(self._placeholder, value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(inner) for key, inner in value.items()}
        return [*map(self.escaped, value)] if isinstance(value, list) else value

    def _placeholder(self, found: re.Match[str]) -> str:
        return self._placeholders.setdefault(found[0], f"{self._nonce}{len(self._placeholders):08}")

    def encode(self, op: str, text: str) -> list[int]:
        """Return the tokens of a chat that was rendered from escaped data."""
        check_text(op, text)
        if not self._placeholders:
            return self._tokenizer.encode(text, add_special_tokens=False)
        # A twin of the tokenizer knows each special token only by a name that no message has.
        tokenizers, backend = import_tokenizers(op), self._tokenizer.backend
        twin, mark = tokenizers.Tokenizer(backend.model), self._nonce + "_"
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        added = {
            i: tokenizers.AddedToken(
                mark * token.special + token.content, **{x: getattr(token, x) for x in flags}
            )
            for i, token in backend.get_added_tokens_decoder().items()
        }
        twin.add_tokens(list(added.values()))
        own = {twin.token_to_id(token.content): i for i, token in added.items()}
        spellings = {placeholder: text for text, placeholder in self._placeholders.items()}
        text = self._special.sub(lambda found: mark + found[0], text)
        text = _any_of(spellings).sub(lambda found: spellings[found[0]], text)
        ids = encode(op, twin, text, False, False, None, "right").input_ids
        # Some vocabularies also list a special token among their words.
        if forged := ({*ids} - own.keys()) & {*special_ids(backend).values()}:
            reason = f"a message has {backend.id_to_token(min(forged))!r}, which this tokenizer"
            raise ArgumentError(op, f"{reason} can read only as a special token; remove it")
        return [own.get(i, i) for i in ids]
