"""From a file or from samples to one channel at a given rate. FFmpeg does the work, as PyAV."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._base._extras import import_extra
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, FormatError, ShapeError
from burnish._io._files import unreadable
from burnish._io._paths import as_path
from burnish.data._frames import is_series

Samples = npt.NDArray[np.float32]

_MOST_CHANNELS = 64
# Float files may pass 1 a little. Integers that were only cast pass this.
_LOUDEST = 100
# How many samples go through the resampler at once.
_BLOCK = 2**16


class Recording:
    """A path, a file's bytes or samples. It is checked at once, but decoded only by `read`."""

    def __init__(self, op: str, audio: Any, rate: int, given_rate: int | None = None) -> None:
        self._op, self._rate, self._given_rate = op, rate, given_rate or rate
        self._source: str | bytes | Samples
        if isinstance(audio, io.BufferedIOBase | io.RawIOBase):
            audio = audio.read()
        if not isinstance(audio, str | os.PathLike | bytes):
            self._source = _mono(op, audio)
            # For a file, this is what its header says, if anything.
            self.seconds = len(self._source) / self._given_rate
            if self._given_rate != rate:
                import_extra(op, "av", "audio")
            return
        if given_rate is not None:
            raise ArgumentError(op, "a file states its own rate; pass sample_rate only for samples")
        self._source = audio if isinstance(audio, bytes) else str(as_path(op, "audio", audio))
        with self._frames() as frames:
            if next(frames, None) is None:
                raise self._unusable("it holds no samples")

    def read(self) -> Samples:
        """Return the mean of the channels, at the rate that was asked for."""
        if isinstance(self._source, np.ndarray):
            is_ready = self._given_rate == self._rate
            return self._source if is_ready else self._resampled(self._blocks(self._source))
        with self._frames() as frames:
            samples = self._resampled(frames)
        if not np.isfinite(samples).all():
            raise self._unusable("some of its samples are NaN or infinite")
        return samples

    @contextmanager
    def _frames(self) -> Iterator[Iterator[Any]]:
        av = import_extra(self._op, "av", "audio")
        # Handed a file and no protocols, FFmpeg follows neither a URL nor a playlist's entries.
        options = {"protocol_whitelist": "none"}
        with self._opened() as file:
            if not file.read(1):
                raise self._unusable("it is empty")
            file.seek(0)
            try:
                with av.open(file, "r", options=options, metadata_errors="ignore") as container:
                    if (stream := container.streams.best("audio")) is None:
                        raise self._unusable("it has no sound track")
                    self.seconds = (container.duration or 0) / av.time_base
                    yield _decoded(av, container.demux(stream))
            except (av.FFmpegError, OSError) as error:
                raise self._unusable(f"FFmpeg says: {error.strerror}") from error

    def _opened(self) -> IO[bytes]:
        if isinstance(self._source, bytes):
            return io.BytesIO(self._source)
        try:
            file = open(str(self._source), "rb")  # noqa: SIM115
            if file.seekable():
                return file
            # A pipe can be read only once, and some formats keep their index at the end.
            with file:
                self._source = file.read()
        except OSError as error:
            raise unreadable(self._op, str(self._source), error) from error
        return io.BytesIO(self._source)

    def _unusable(self, why: str) -> FormatError:
        name = self._source if isinstance(self._source, str) else "the bytes"
        remedy = "pass a whole recording, such as a WAV, FLAC, MP3, M4A or Ogg file"
        reason = f"cannot read {name} as sound, since {why}; {remedy}"
        return FormatError(self._op, reason, {"path": name})

    def _blocks(self, samples: Samples) -> Iterator[Any]:
        av = import_extra(self._op, "av", "audio")
        for first in range(0, len(samples), _BLOCK):
            frame = av.AudioFrame.from_ndarray(samples[None, first : first + _BLOCK], "flt", "mono")
            frame.sample_rate = self._given_rate
            yield frame

    def _resampled(self, frames: Iterable[Any]) -> Samples:
        av, parts = import_extra(self._op, "av", "audio"), [np.zeros(0, np.float32)]
        # Files that were joined change their form midway, and a resampler serves one form.
        forms = itertools.groupby(frames, lambda x: (x.format.name, x.layout.name, x.sample_rate))
        for _, alike in forms:
            # FFmpeg's own mix of two equal channels is louder than either.
            resampler = av.AudioResampler("flt", rate=self._rate, frame_size=_BLOCK)
            for frame in itertools.chain(alike, [None]):
                for done in resampler.resample(frame):
                    parts.append(_mean(done.to_ndarray().reshape(done.samples, -1).T))
        return np.concatenate(parts)


def _decoded(av: Any, packets: Iterable[Any]) -> Iterator[Any]:
    for packet in packets:
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # MP3 files that were joined have tags in the middle. Those are no damage.
            if not bytes(packet).startswith((b"ID3", b"TAG")):
                raise


def as_recordings(audio: Any) -> tuple[list[Any], bool]:
    """Return a list of the recordings, and whether there was one alone, such as some numbers."""
    if hasattr(audio, "to_pylist"):
        audio = audio.to_pylist()
    elif isinstance(audio, Iterator) and not isinstance(audio, io.IOBase):
        audio = list(audio)
    elif is_series(audio) or (isinstance(audio, np.ndarray) and audio.ndim == 1):
        audio = list(audio) if np.asarray(audio).dtype.kind in "OUT" else audio
    is_several = isinstance(audio, list | tuple) and not (
        audio and isinstance(audio[0], int | float | np.number)
    )
    return (list(audio), False) if is_several else ([audio], True)


def _mono(op: str, audio: Any) -> Samples:
    if isinstance(audio, Tensor):
        audio = (audio.astype(_core.float32) if audio.dtype.kind == "f" else audio).to("cpu")
    if not (isinstance(audio, list | tuple) or hasattr(audio, "__array__")):
        expected = "a path, a file's bytes, an array of samples, or a list of these"
        raise TypeError(f"{op}: audio must be {expected}, got {type(audio).__name__}")
    try:
        given = np.asarray(audio)
    except ValueError:
        raise ShapeError(op, "expected channels of one length, got ragged lists") from None
    if given.dtype.kind != "f" and given.dtype.name not in ("uint8", "int16", "int32"):
        reason = f"expected samples of floats, uint8, int16 or int32, got {given.dtype.name}"
        raise DTypeError(op, f"{reason}; scale them to floats from -1 to 1")
    if not (
        given.size and given.ndim in (1, 2) and given.size <= _MOST_CHANNELS * max(given.shape)
    ):
        expected = "(samples,), (samples, channels) or (channels, samples), and not empty"
        reason = f"expected a recording of {expected}, got shape {given.shape}"
        raise ShapeError(op, f"{reason}; pass several as a list", {"shape": given.shape})
    channels = np.atleast_2d(given)
    samples = _mean(channels.T if len(channels) > channels.shape[1] else channels)
    if given.dtype.kind != "f":
        samples = samples / 2 ** (8 * given.itemsize - 1) - (given.dtype.kind == "u")
    if not (peak := max(samples.max(), -samples.min())) <= _LOUDEST:
        reason = f"expected samples from about -1 to 1, got {peak}"
        raise ArgumentError(op, f"{reason}; scale them, or pass the file's own integers")
    return samples


def _mean(channels: npt.NDArray[Any]) -> Samples:
    if len(channels) == 1:
        return np.ascontiguousarray(channels[0], np.float32)
    # NumPy is slow to reduce over a short axis that is innermost in memory.
    total: Samples = channels[0].astype(np.float32)
    for channel in channels[1:]:
        total += channel
    total /= len(channels)
    return total
