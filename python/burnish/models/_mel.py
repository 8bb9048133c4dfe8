"""The log-mel spectrogram that Whisper listens to."""

from __future__ import annotations

import math

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish.models._config import Reader
from burnish.models._sound import Samples

# Slaney's scale is linear up to this frequency, which is at this mel, and then logarithmic.
_KNEE_HZ, _KNEE_MEL, _MELS_PER_E = 1000, 15, 27 / math.log(6.4)
_HIGHEST_HZ = 8000
# Frames are transformed this many at a time, which keeps them in the processor's cache.
_BLOCK = 500


class LogMel:
    """The settings of a `preprocessor_config.json`, for a model that takes (bands, frames)."""

    def __init__(self, read: Reader, bands: int, frames: int) -> None:
        read.one_of("feature_extractor_type", "WhisperFeatureExtractor")
        read.one_of("feature_size", bands)
        read.one_of("padding_side", "right")
        read.refuse("dither", "padding_value", "do_normalize")
        self.rate, self.hop = read.size("sampling_rate", 16000), read.size("hop_length", 160)
        read.one_of("chunk_length", frames * self.hop / self.rate)
        self.frames, size = frames, read.size("n_fft", 400)
        self._window = np.hanning(size + 1)[:-1].astype(np.float32)
        self._filters = _core.asarray(_filters(bands, size, self.rate), device="cpu")

    def __call__(self, samples: Samples) -> npt.NDArray[np.float32]:
        """Return (bands, frames). A recording that is shorter than the model's ends in silence."""
        size, silence = len(self._window), max(self.frames * self.hop - len(samples), 0)
        padded = np.pad(np.pad(samples, (0, silence)) if silence else samples, size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, size)[:: self.hop][:-1]
        energies = np.zeros((len(self._filters), len(frames)), np.float32)
        for first in range(0, min(len(frames), (len(samples) + size) // self.hop + 1), _BLOCK):
            spectra = np.fft.rfft(frames[first : first + _BLOCK] * self._window)
            power = _core.asarray(spectra.real**2 + spectra.imag**2, device="cpu")
            # NumPy's own matmul would leave its threads spinning while the model runs.
            energies[:, first : first + _BLOCK] = self._filters @ power.mT
        # The range is 80 dB below the loudest moment, and is scaled to about -1 to 1.
        logs = np.log10(
            energies.clip(max(energies.max() * 1e-8, 1e-10), out=energies), out=energies
        )
        logs /= 4
        logs += 1
        return logs


def _filters(bands: int, size: int, rate: int) -> npt.NDArray[np.float32]:
    """Return triangles of equal area and evenly spaced mels, as (bands, frequencies)."""
    mels = np.linspace(0, _KNEE_MEL + _MELS_PER_E * math.log(_HIGHEST_HZ / _KNEE_HZ), bands + 2)
    ratios = np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp((mels - _KNEE_MEL) / _MELS_PER_E))
    corners, frequencies = _KNEE_HZ * ratios, np.linspace(0, rate // 2, size // 2 + 1)
    triangles = [
        np.interp(frequencies, corners[i : i + 3], (0, 2 / (corners[i + 2] - corners[i]), 0))
        for i in range(bands)
    ]
    return np.array(triangles, np.float32)
