"""What the two routes that generate share: their options, and sending choices as they come."""

import time
from typing import Any, ClassVar

from burnish.models._engine import Request
from burnish.models._replies import Completion
from burnish.serve._openai.calls import OP, Call, events, new_id
from burnish.serve._openai.fields import Fields, check_count
from burnish.serve._openai.stepper import Stepper

# The engine's thread compares every reply's text with these at each step.
_MAX_STOPS, _MAX_STOP_LENGTH = 32, 256


class Generating:
    """One call, as read from its fields. A subclass adds its prompts, and finishes the fields."""

    # The start of an answer's id, and the `object` of a whole answer and of a chunk.
    _names: ClassVar[tuple[str, str, str]]

    def __init__(self, stepper: Stepper, fields: Fields) -> None:
        self._stepper, self._model = stepper, stepper.model
        self._requests: list[Request] = []
        self._copies = fields.integer("n", 1, 128) or 1
        self._streams, stream_options = fields.flag("stream"), fields.section("stream_options")
        self._streams_usage = stream_options.flag("include_usage")
        stream_options.unimplemented("include_obfuscation", False)
        stream_options.finish()
        self._options = _sampling(fields, self._model.config.vocabulary)

    @classmethod
    async def answer(cls, stepper: Stepper, call: Call) -> None:
        self = await call.read(lambda fields: cls(stepper, fields))
        replies = call.exchange.held.enter_context(stepper.running(self._requests, self._streams))
        prefix, whole, chunk = self._names
        head = {
            "id": new_id(prefix),
            "object": chunk if self._streams else whole,
            "created": int(time.time()),
            "model": call.model_name,
        }
        if not self._streams:
            choices = [self._choice(*each) for each in sorted((await replies.take()).items())]
            await call.answer({**head, "choices": choices, "usage": self._usage()})
            return
        await call.begin_events()
        if self._streams_usage:
            head["usage"] = None
        while True:
            pieces = await replies.take()
            deltas = (delta for each in pieces.items() for delta in self._deltas(*each))
            chunks = [{**head, "choices": [delta]} for delta in deltas]
            if not replies.unfinished:
                break
            if chunks:
                await call.exchange.write(events(chunks))
        if self._streams_usage:
            chunks.append({**head, "choices": [], "usage": self._usage()})
        await call.exchange.end(events(chunks) + b"data: [DONE]\n\n")

    def _choice(self, index: int, reply: Completion) -> dict[str, Any]:
        """Return a choice of an answer that is not streamed."""
        raise NotImplementedError

    def _deltas(self, index: int, piece: Completion) -> list[dict[str, Any]]:
        """Return the choice of each chunk that a piece of a stream makes."""
        raise NotImplementedError

    def _add_prompts(self, name: str, prompts: list[Any], **options: Any) -> None:
        limits = self._stepper.limits
        name, count = name if len(prompts) != 1 else "n", len(prompts) * self._copies
        check_count(name, count, limits.max_rows)
        check_count(name, count, limits.max_batch_size + limits.max_queue_size, "--max-queue-size")
        for prompt in prompts:
            self._requests += self._stepper.engine.requests(
                OP, prompt, n=self._copies, **self._options, **options
            )

    def _spelling(self, token: int) -> bytes:
        spelling: bytes = self._model.tokenizer.token_bytes(token)
        return spelling

    def _usage(self) -> dict[str, Any]:
        # A prompt counts once, however many choices it has.
        firsts = self._requests[:: self._copies]
        read = sum(request.prompt_tokens for request in firsts)
        written = sum(request.new_tokens for request in self._requests)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in firsts)},
        }


def _sampling(fields: Fields, vocabulary: int) -> dict[str, Any]:
    """Return keywords of `generate`. Those that the API lacks are by default the checkpoint's."""
    seed, top_k = fields.integer("seed", -(2**63)), fields.integer("top_k", -1)
    return {
        "temperature": fields.number("temperature", 0, 2, default=1.0),
        "top_p": fields.number("top_p", 0, 1, default=1.0),
        "presence_penalty": fields.number("presence_penalty", -2, 2),
        "frequency_penalty": fields.number("frequency_penalty", -2, 2),
        "seed": None if seed is None else seed % 2**64,
        "stop": _stops(fields),
        "logit_bias": _biases(fields, vocabulary),
        "num_beams": 1,
        "top_k": vocabulary if top_k in (-1, 0) else top_k,
        "min_p": fields.number("min_p", 0, 1),
        "repetition_penalty": fields.number("repetition_penalty", 0.01, 100),
        "stop_tokens": [] if fields.flag("ignore_eos") else None,
    }


def _stops(fields: Fields) -> list[str] | None:
    if (given := fields.take("stop")) in (None, "", []):
        return None
    stops = given if isinstance(given, list) else [given]
    are_texts = all(isinstance(stop, str) and 0 < len(stop) <= _MAX_STOP_LENGTH for stop in stops)
    if not are_texts or len(stops) > _MAX_STOPS:
        expected = f"up to {_MAX_STOPS} strings, of 1 to {_MAX_STOP_LENGTH} characters each"
        raise fields.wrong("stop", expected, given)
    return stops


def _biases(fields: Fields, vocabulary: int) -> dict[int, float] | None:
    biases = {}
    for key, bias in (fields.get("logit_bias", dict) or {}).items():
        is_token = key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocabulary
        if not (is_token and type(bias) in (int, float) and -100 <= bias <= 100):
            expected = f"a map from token ids under {vocabulary} to numbers from -100 to 100"
            raise fields.wrong("logit_bias", expected, {key: bias})
        biases[int(key)] = float(bias)
    return biases or None
