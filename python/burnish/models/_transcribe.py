"""`transcribe`: from recordings to text, a window of 30 seconds after another."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish import _core
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError, TraceError, error_context
from burnish.models._encoder_decoder import encoded
from burnish.models._engine import Engine, Request
from burnish.models._engine.choosing import Rules
from burnish.models._engine.decoder import activation_like
from burnish.models._engine.sequences import Source
from burnish.models._jobs.progress import Progress
from burnish.models._mel import LogMel
from burnish.models._options import Options, read_options
from burnish.models._sound import Recording, as_recordings
from burnish.models._speech_tokens import SpeechTokens

__all__ = ["Segment", "Transcript", "transcribe"]

_OP = "transcribe"
# The encoder makes one state of this many frames.
_STRIDE = 2
# The most recordings whose windows are decoded together.
_RECORDINGS = 8


@dataclass
class Segment:
    """A phrase of a `Transcript`, from `start` to `end` in seconds. Its `tokens` include the times.

    >>> bn.models.Segment(0.0, 1.5, "Good morning.", []).end
    1.5
    """

    start: float
    end: float
    text: str
    tokens: list[int] = dataclasses.field(repr=False)


@dataclass
class Transcript:
    """What `transcribe` returns: the whole text, the code of the spoken language, and segments.

    >>> bn.models.Transcript("", "en", []).language
    'en'
    """

    text: str
    language: str
    segments: list[Segment]


def transcribe(
    model: Any,
    audio: Any,
    *,
    sample_rate: int | None = None,
    language: str | None = None,
    task: str | None = None,
    timestamps: bool = True,
    num_beams: int | None = None,
    verbose: bool = True,
) -> Any:
    """Return the `Transcript` of a recording of any length, or a list of them for a list.

    A recording is a path, a file or its bytes, or an array of samples with any number of channels.
    The `sample_rate` of samples is by default the model's, 16,000. Files, and samples at other
    rates, need the extra `audio`.

    `language` is a code or a name, and is otherwise found from the first 30 seconds.
    `task="translate"` gives English. With `timestamps=False` the model writes no times, and a
    recording, which is then one segment, can last 30 seconds at most.

    >>> from tokenizers import Tokenizer, models
    >>> names = ["a", "<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"]
    >>> sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_target_positions": 8}
    >>> model = bn.models.Whisper({"vocab_size": 9, **sizes})
    >>> vocabulary = models.WordLevel({name: i for i, name in enumerate(names)})
    >>> model.tokenizer = bn.models.Tokenizer(Tokenizer(vocabulary))
    >>> bn.models.transcribe(model, bn.zeros(8000), timestamps=False).language
    'en'
    """
    job = Transcription(model, language, task, timestamps, num_beams)
    recordings, is_single = _recordings(_OP, job.mel, audio, sample_rate)
    transcripts: list[Transcript] = []
    with Progress(_OP, sum(each.seconds for each in recordings), "seconds", verbose) as progress:
        for first in range(0, len(recordings), job.batch_size):
            tracks = [job.track(each) for each in recordings[first : first + job.batch_size]]
            for seconds in job.windows(tracks):
                progress.advance(seconds)
            transcripts += map(job.transcript, tracks)
    return transcripts[0] if is_single else transcripts


def spectrograms(model: Any, audio: Any, sample_rate: int | None) -> Tensor:
    """Return what a model's encoder takes for recordings that fit one window."""
    op = "log_mel"
    mel, config = model._spectrogram(op), model.config
    recordings, _ = _recordings(op, mel, audio, sample_rate)
    found = np.empty((len(recordings), config.bands, config.frames), np.float32)
    for row, recording in zip(found, recordings, strict=True):
        samples = recording.read()
        _check_fits(op, mel, samples, "split it")
        row[:] = mel(samples)
    return _core.asarray(found, device=activation_like(op, model).device)


def _recordings(op: str, mel: LogMel, audio: Any, rate: int | None) -> tuple[list[Recording], bool]:
    if rate is not None and not 1000 <= (rate := _arguments.integer(op, "sample_rate", rate)) < 1e7:
        raise ArgumentError(op, f"sample_rate must be in hertz, such as 44100, got {rate}")
    items, is_single = as_recordings(audio)
    if is_single:
        return [Recording(op, items[0], mel.rate, rate)], True
    recordings = []
    for index, each in enumerate(items):
        with error_context(op, f"recording {index}: "):
            recordings.append(Recording(op, each, mel.rate, rate))
    return recordings, False


def _check_fits(op: str, mel: LogMel, samples: Any, remedy: str) -> None:
    if len(samples) // mel.hop > mel.frames:
        most, got = mel.frames * mel.hop / mel.rate, len(samples) / mel.rate
        reason = f"expected a recording of at most {most:g} seconds, got {got:.2f}; {remedy}"
        raise ShapeError(op, reason, {"seconds": got})


@dataclass
class Track:
    """A recording that has been transcribed up to the frame `place`."""

    spectrogram: np.ndarray
    # How many of the frames are not padding.
    frames: int
    language: str | None
    place: int = 0
    segments: list[Segment] = dataclasses.field(default_factory=list)


def hears(model: object) -> bool:
    return hasattr(type(model), "_spectrogram")


class Transcription:
    """One call's checked options."""

    def __init__(
        self, model: Any, language: Any, task: Any, timestamps: bool, num_beams: int | None
    ) -> None:
        if not hears(model):
            reason = f"expected a model of speech, such as Whisper, got {type(model).__name__}"
            raise ArgumentError(_OP, reason)
        if _core.in_transform():
            raise TraceError(_OP, "call it outside jit and grad; it compiles its own steps")
        if not isinstance(timestamps, bool):
            raise TypeError(f"{_OP}: timestamps must be a bool, got {type(timestamps).__name__}")
        self._model, self._timestamps = model, timestamps
        self._device = activation_like(_OP, model).device
        self.mel: LogMel = model._spectrogram(_OP)
        self._tokens = SpeechTokens(_OP, model, language, task, timestamps)
        options = read_options(_OP, model, {"num_beams": num_beams})
        # A checkpoint's limit is for the text of a window, without the prefix.
        most = options.max_new_tokens or options.max_length or model.config.context
        self._options = dataclasses.replace(options, max_new_tokens=most)
        fitting = model._most_sources(model.config.encoder_context, options.num_beams)
        self.batch_size: int = min(fitting, _RECORDINGS)

    def track(self, recording: Recording) -> Track:
        samples = recording.read()
        if not self._timestamps:
            _check_fits(_OP, self.mel, samples, "a longer one needs timestamps=True")
        return Track(self.mel(samples), max(len(samples) // self.mel.hop, 1), self._tokens.language)

    def windows(self, tracks: Sequence[Track]) -> Iterator[float]:
        """Transcribe a window of each track until all end. Yield the seconds of each step."""
        model, tokens = self._model, self._tokens
        while tracks := [track for track in tracks if track.place < track.frames]:
            # One window at a time keeps the encoder's activations small.
            sources = [Source(encoded(model, self._window(track))) for track in tracks]
            with Engine.for_call(_OP, model, self._options) as engine:
                if tracks[0].language is None:
                    self._find_languages(engine, tracks, sources)
                prefixes = [tokens.prefix(str(track.language)) for track in tracks]
                replies = self._replies(engine, self._options, prefixes, sources, tokens.ruled)
            del engine, sources
            yield self._seconds(sum(map(self._advance, tracks, replies)))

    def transcript(self, track: Track) -> Transcript:
        text = self._tokens.text([token for each in track.segments for token in each.tokens])
        return Transcript(text.strip(), str(track.language), track.segments)

    def _window(self, track: Track) -> Tensor:
        window = track.spectrogram[:, track.place : track.place + self.mel.frames]
        window = np.pad(window, ((0, 0), (0, self.mel.frames - window.shape[1])))
        return _core.asarray(window[None], device=self._device)

    def _replies(
        self,
        engine: Engine,
        options: Options,
        prefixes: list[list[int]],
        sources: list[Source],
        rules: Rules,
    ) -> list[list[int]]:
        replies: dict[Request, list[int]] = {
            Request(_OP, self._model, options, prefix, source): []
            for prefix, source in zip(prefixes, sources, strict=True)
        }
        for request, piece in engine.run(list(replies), rules):
            replies[request] += piece.tokens
        return list(replies.values())

    def _find_languages(
        self, engine: Engine, tracks: Sequence[Track], sources: list[Source]
    ) -> None:
        codes = {token: code for code, token in self._tokens.languages.items()}
        bans = np.full(self._model.config.vocabulary, -math.inf, np.float32)
        bans[list(codes)] = 0
        added = _core.asarray(bans, device=self._device)
        starts = [[self._tokens.start]] * len(tracks)
        replies = self._replies(
            engine, Options(max_new_tokens=1), starts, sources, lambda x, _: x + added
        )
        for track, (token,) in zip(tracks, replies, strict=True):
            track.language = codes[token]

    def _advance(self, track: Track, reply: list[int]) -> int:
        """Keep the segments of a track's window, and return how many frames it moves on."""
        first, heard = track.place, min(track.frames - track.place, self.mel.frames)
        spans, rest = self._tokens.split(reply, heard // _STRIDE)
        for opening, closing, tokens in spans:
            if text := self._tokens.text(tokens).strip():
                start, end = (self._seconds(first + _STRIDE * each) for each in (opening, closing))
                track.segments.append(Segment(start, end, text, tokens))
        track.place = min(first + (heard if rest is None else _STRIDE * rest), track.frames)
        return track.place - first

    def _seconds(self, frames: int) -> float:
        return frames * self.mel.hop / self.mel.rate
