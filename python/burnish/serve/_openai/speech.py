"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import zlib
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from burnish import _core
from burnish._base._extras import import_extra
from burnish._core import Tensor
from burnish.models import _subtitles
from burnish.models._compiled import compiled
from burnish.models._sound import Recording, Samples
from burnish.models._spoken_languages import CODES
from burnish.models._transcribe import Track, Transcription
from burnish.serve._bodies import BODIES_HELD
from burnish.serve._openai.calls import OP, Call, events
from burnish.serve._openai.fields import Fields, finite
from burnish.serve._openai.forms import import_parser, parse_form
from burnish.serve._openai.jobs import Job
from burnish.serve._refusal import Refusal
from burnish.serve._scheduler import Scheduler

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
_TEXT = {"content-type": "text/plain; charset=utf-8", "x-content-type-options": "nosniff"}


class _Upload(Recording):
    """A file's bytes, which may not decode to more than `most` seconds, whatever they claim."""

    def __init__(self, data: bytes, rate: int, most: float) -> None:
        super().__init__(OP, data, rate)
        self._most = most

    def _resampled(self, frames: Iterable[Any]) -> Samples:
        return super()._resampled(self._counted(frames))

    def _counted(self, frames: Iterable[Any]) -> Iterator[Any]:
        self.seconds = 0
        for frame in frames:
            self.seconds += frame.samples / frame.sample_rate
            if self.seconds > self._most:
                reason = f"the recording lasts over the limit of {self._most:.0f} seconds"
                raise Refusal(f"{reason}; split it, or raise --max-body-mb", 413, param="file")
            yield frame


@dataclass
class _Asked:
    job: Transcription
    track: Track
    seconds: float
    form: str
    streams: bool
    # For each segment, what `verbose_json` says of its window.
    scores: list[dict[str, Any]] = field(default_factory=list)


class Speech:
    """Queues a window of a recording at a time, so that recordings take turns and share batches."""

    def __init__(self, model: Any, scheduler: Scheduler) -> None:
        # What is missing is told before the port opens.
        import_extra(OP, "av", "audio")
        import_parser()
        self._model, self._scheduler = model, scheduler
        self.batch_size = Transcription(model, None, None, True, None).batch_size

    async def answer(self, task: str, call: Call) -> None:
        """Answer a request to "transcribe" or to "translate"."""
        self._scheduler.check_room()
        decode = partial(parse_form, call.exchange.request.headers.get("content-type", ""))
        asked = await call.read(partial(self._read, task, BODIES_HELD * call.limit), decode)
        call.exchange.charge(asked.track.spectrogram.nbytes)
        text = ""
        async for whole in self._texts(task, asked):
            if asked.streams:
                if not call.exchange.has_begun:
                    await call.begin_events()
                delta = {"type": "transcript.text.delta", "delta": whole[len(text) :]}
                await call.exchange.write(events([delta]))
            text = whole
        usage = {"type": "duration", "seconds": asked.seconds}
        if asked.streams:
            await call.exchange.end(events([{"type": "transcript.text.done", "text": text}]))
        elif asked.form == "json":
            await call.answer({"text": text, "usage": usage})
        elif asked.form == "verbose_json":
            await call.answer({"task": task, "text": text, "usage": usage, **_details(asked)})
        elif asked.form == "text":
            await call.send(f"{text}\n".encode(), _TEXT)
        else:
            cues = (_subtitles.cue(asked.form, *x) for x in enumerate(asked.track.segments, 1))
            await call.send("".join([_subtitles.HEADERS[asked.form], *cues]).encode(), _TEXT)

    def _read(self, task: str, most_bytes: int, fields: Fields) -> _Asked:
        # A text in its place could be a path or a URL, and is never opened.
        if not isinstance(data := fields.take("file"), bytes):
            raise fields.wrong("file", "an uploaded file", data)
        form, language = fields.one_of("response_format", *_FORMATS), fields.get("language", str)
        streams = (fields.get("stream", str) or "false").lower()
        if streams not in ("true", "false"):
            raise fields.wrong("stream", "true or false", streams)
        if streams == "true" and form not in ("json", "text"):
            raise fields.wrong("response_format", "'json' or 'text' in a stream", form)
        fields.unimplemented("temperature", "0", "0.0")
        fields.unimplemented("prompt", "")
        fields.unimplemented("timestamp_granularities", ["segment"], "segment")
        fields.unimplemented("chunking_strategy", "auto")
        fields.finish()
        job = Transcription(self._model, language or None, task, True, None)
        recording = _Upload(data, job.mel.rate, most_bytes / 4 / job.mel.rate)
        track = job.track(recording)
        return _Asked(job, track, round(recording.seconds, 3), form, streams == "true")

    async def _texts(self, task: str, asked: _Asked) -> AsyncIterator[str]:
        """Yield the text so far after each window."""
        track = asked.track
        while track.place < track.frames:
            # A batch finds the languages of all its recordings or of none.
            job = Job((task, track.language is None), self._advance, [asked])
            await self._scheduler.submit(job, is_sequel=track.place > 0)
            if asked.streams or track.place == track.frames:
                yield asked.job.transcript(track).text

    def _advance(self, batch: list[_Asked]) -> list[None]:
        places = [asked.track.place for asked in batch]
        next(batch[0].job.windows([asked.track for asked in batch]))
        for asked, place in zip(batch, places, strict=True):
            if asked.form == "verbose_json":
                self._score(asked, place)
        return [None] * len(batch)

    def _score(self, asked: _Asked, place: int) -> None:
        """Run the model again on the window at `place`, with the tokens that it wrote."""
        job, track = asked.job, asked.track
        if not (segments := track.segments[len(asked.scores) :]):
            return
        window = job._window(Track(track.spectrogram, track.frames, None, place))
        prefix = job._tokens.prefix(str(track.language))
        reply = [token for segment in segments for token in segment.tokens]
        tokens = _core.asarray([[*prefix, *reply]], device=window.device)
        # Older checkpoints have another name for it, but it always comes just before this one.
        silence = job._tokens._id("notimestamps") - 1
        logprob, no_speech = _scores(self._model, window, tokens, len(prefix), silence).tolist()
        text = job._tokens.text(reply).strip().encode()
        scores = {
            "seek": place,
            "temperature": 0.0,
            "avg_logprob": finite(logprob),
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "no_speech_prob": no_speech,
        }
        asked.scores += [scores] * len(segments)


@compiled
def _scores(model: Any, window: Tensor, tokens: Tensor, known: int, silence: int) -> Tensor:
    """Return the mean log-probability of the tokens after the first `known`, and `silence`'s."""
    logits = model(window, tokens[:, :-1])[0].astype(_core.float32)
    logprobs = logits - _core.logsumexp(logits, axis=1, keepdims=True)
    own = _core.take_along_axis(logprobs[known - 1 :], tokens[0, known:, None], 1)
    return _core.stack([own.mean(), _core.exp(logprobs[0, silence])])


def _details(asked: _Asked) -> dict[str, Any]:
    code = asked.track.language
    names = (
        name for name, each in CODES.items() if each == code and code not in (name, name[2:-2])
    )
    segments = [
        {"id": index, **vars(segment), **scores}
        for index, (segment, scores) in enumerate(
            zip(asked.track.segments, asked.scores, strict=True)
        )
    ]
    return {"language": next(names), "duration": asked.seconds, "segments": segments}
