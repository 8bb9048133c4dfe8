"""`/v1/completions`."""

import codecs
from typing import Any

from burnish.models._replies import Completion
from burnish.models._vocabulary import special_ids
from burnish.serve._openai.fields import Fields, check_characters, finite
from burnish.serve._openai.generating import Generating
from burnish.serve._openai.stepper import Stepper
from burnish.serve._refusal import Refusal

_DEFAULT_TOKENS = 16


class _Offsets:
    """Counts the characters before each token, where one character may take several tokens."""

    def __init__(self, start: int) -> None:
        self._count, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, spelling: bytes) -> int:
        before = self._count
        self._count += len(self._decoder.decode(spelling))
        return before


class TextCompletions(Generating):
    """A call that continues one or more texts."""

    _names = "cmpl", "text_completion", "text_completion"

    def __init__(self, stepper: Stepper, fields: Fields) -> None:
        super().__init__(stepper, fields)
        prompts = self._prompts(fields)
        most, self._top = fields.integer("max_tokens", 0), fields.integer("logprobs", 0, 20)
        if (echoes := fields.flag("echo")) and self._top is not None:
            reason = "this server does not implement echo with logprobs; leave out one of them"
            raise Refusal(reason, param="echo", code="unsupported_parameter")
        fields.unimplemented("best_of", self._copies, 1)
        fields.unimplemented("suffix", "")
        fields.finish()
        most = _DEFAULT_TOKENS if most is None else most
        scores = {"logprobs": self._top is not None, "top_logprobs": self._top}
        self._add_prompts("prompt", prompts, max_new_tokens=most, **scores)
        decode, needs_text = self._model.tokenizer.decode, echoes or self._top is not None
        texts = [(x if isinstance(x, str) else decode(x)) if needs_text else "" for x in prompts]
        self._special = {*special_ids(self._model.tokenizer.backend).values()} if needs_text else ()
        # Each of these has an entry for each choice.
        self._echoes = [text * echoes for text in texts for _ in range(self._copies)]
        self._offsets = [_Offsets(len(text)) for text in texts for _ in range(self._copies)]

    def _prompts(self, fields: Fields) -> list[Any]:
        given = fields.take("prompt")
        prompts = [given] if not isinstance(given, list) or _are_ids(given) else given
        if not all(isinstance(prompt, str) or _are_ids(prompt) for prompt in prompts):
            raise fields.wrong("prompt", "a string, token ids, or a list of either", given)
        check_characters("prompt", max(map(len, prompts), default=0), self._model.config.context)
        return prompts

    def _choice(self, index: int, reply: Completion) -> dict[str, Any]:
        text, self._echoes[index] = self._echoes[index] + reply.text, ""
        logprobs = None if self._top is None else self._logprobs(index, reply)
        ending = reply.finish_reason
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": ending}

    def _deltas(self, index: int, piece: Completion) -> list[dict[str, Any]]:
        has_news = piece.text or piece.logprobs or piece.finish_reason
        return [self._choice(index, piece)] if has_news else []

    def _logprobs(self, index: int, reply: Completion) -> dict[str, Any]:
        tops = []
        for token, own, top in zip(reply.tokens, reply.logprobs, reply.top_logprobs, strict=True):
            # The token that came is always listed.
            tops.append({self._name(i): finite(x) for i, x in (top | {token: own}).items()})
        offsets = self._offsets[index]
        # The text leaves out special tokens.
        shown = (b"" if x in self._special else self._spelling(x) for x in reply.tokens)
        return {
            "tokens": list(map(self._name, reply.tokens)),
            "token_logprobs": list(map(finite, reply.logprobs)),
            "top_logprobs": tops,
            "text_offset": list(map(offsets.of, shown)),
        }

    def _name(self, token: int) -> str:
        """Tokens are keys here, so those that are only part of a character still have to differ."""
        spelling = self._spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _are_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)
