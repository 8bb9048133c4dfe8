"""`/v1/chat/completions`."""

from typing import Any

from burnish.models._replies import Completion
from burnish.models._tool_calls import CallDelta
from burnish.models._tools import prepare_chat
from burnish.serve._openai.calls import OP
from burnish.serve._openai.fields import Fields, check_characters, finite
from burnish.serve._openai.generating import Generating
from burnish.serve._openai.stepper import Stepper


class ChatCompletions(Generating):
    """A call that answers a conversation."""

    _names = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, stepper: Stepper, fields: Fields) -> None:
        super().__init__(stepper, fields)
        messages = fields.require("messages", list)
        given = {
            "tools": fields.get("tools", list),
            "tool_choice": fields.take("tool_choice"),
            "parallel_tool_calls": fields.flag("parallel_tool_calls", True),
            "schema": _schema(fields.section("response_format")),
            "variables": fields.get("chat_template_kwargs", dict),
        }
        self._has_scores, top = fields.flag("logprobs"), fields.integer("top_logprobs", 0, 20)
        if top and not self._has_scores:
            raise fields.wrong("logprobs", "true, since top_logprobs is given", False)
        bounds = [fields.integer(name, 1) for name in ("max_completion_tokens", "max_tokens")]
        most = min(filter(None, bounds), default=self._model._context)
        _read_the_rest(fields)
        check_characters("messages", len(repr((messages, given))), self._model.config.context)
        chat = prepare_chat(OP, self._model.tokenizer, messages, **given)
        options = {"max_new_tokens": most, "logprobs": self._has_scores, "top_logprobs": top}
        self._add_prompts("messages", [chat.tokens], chat=True, schema=chat.grammar, **options)
        self._parsers = [chat.parser() for _ in self._requests]
        self._begun: set[int] = set()

    def _choice(self, index: int, reply: Completion) -> dict[str, Any]:
        self._parsed(index, reply)
        parser = self._parsers[index]
        message: dict[str, Any] = {"role": "assistant", "content": parser.content, "refusal": None}
        if parser.calls:
            message["content"] = parser.content or None
            message["tool_calls"] = [_call(x.id, x.name, x.arguments) for x in parser.calls]
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(reply),
            "finish_reason": parser.finish_reason(str(reply.finish_reason)),
        }

    def _deltas(self, index: int, piece: Completion) -> list[dict[str, Any]]:
        deltas = list(map(_delta, self._parsed(index, piece)))
        if not deltas and piece.logprobs:
            deltas.append({"content": ""})
        choices = [_chunk(index, delta) for delta in deltas]
        if piece.logprobs:
            choices[0]["logprobs"] = self._logprobs(piece)
        if index not in self._begun:
            self._begun.add(index)
            choices.insert(0, _chunk(index, {"role": "assistant", "content": ""}))
        if piece.finish_reason:
            choices.append(
                _chunk(index, {}, self._parsers[index].finish_reason(piece.finish_reason))
            )
        return choices

    def _parsed(self, index: int, piece: Completion) -> list[str | CallDelta]:
        parser = self._parsers[index]
        return [*parser.push(piece.text), *(parser.finish() if piece.finish_reason else ())]

    def _logprobs(self, reply: Completion) -> dict[str, Any] | None:
        if not self._has_scores:
            return None
        content = [
            {**self._scored(token, own), "top_logprobs": [self._scored(*x) for x in top.items()]}
            for token, own, top in zip(
                reply.tokens, reply.logprobs, reply.top_logprobs, strict=True
            )
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._spelling(token)
        text = spelling.decode(errors="replace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(spelling)}


def _schema(form: Fields) -> dict[str, Any] | None:
    kind = form.one_of("type", "text", "json_object", "json_schema")
    schema = None if kind == "text" else {"type": "object"}
    if kind == "json_schema":
        about = Fields(form.require("json_schema", dict), "response_format.json_schema.")
        schema = about.require("schema", dict)
        # The first two only label the schema, and output is always held to it strictly.
        about.get("name", str)
        about.get("description", str)
        about.flag("strict")
        about.finish()
    form.finish()
    return schema


def _read_the_rest(fields: Fields) -> None:
    """Take the fields that only label a request, or that ask for nothing, and refuse any other."""
    fields.get("metadata", dict)
    fields.get("safety_identifier", str)
    fields.get("prompt_cache_key", str)
    fields.unimplemented("prompt_cache_retention", "in_memory")
    fields.unimplemented("store", False)
    fields.unimplemented("service_tier", "auto", "default")
    fields.unimplemented("modalities", ["text"])
    fields.unimplemented("verbosity", "medium")
    remedy = "set the template's own variable in chat_template_kwargs"
    fields.unimplemented("reasoning_effort", "medium", remedy=remedy)
    fields.unimplemented("functions", remedy="use tools")
    fields.unimplemented("function_call", remedy="use tool_choice")
    fields.finish()


def _call(identity: str, name: str | None, arguments: str) -> dict[str, Any]:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _delta(part: str | CallDelta) -> dict[str, Any]:
    if isinstance(part, str):
        return {"content": part}
    more = {"function": {"arguments": part.arguments}}
    call = more if part.id is None else _call(part.id, part.name, part.arguments)
    return {"tool_calls": [{"index": part.index, **call}]}


def _chunk(index: int, delta: dict[str, Any], ending: str | None = None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": ending}
