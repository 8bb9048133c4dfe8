"""Whisper: an encoder of spectrograms and a decoder of text, with layer norms before each part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.models import _transcribe
from burnish.models._blocks.inputs import positions
from burnish.models._blocks.memory import DenseMemory, Memory
from burnish.models._blocks.stacks import (
    DecoderLayer,
    EncoderLayer,
    StackConfig,
    keys_and_values,
    read_stacks,
)
from burnish.models._config import Reader
from burnish.models._encoder_decoder import EncoderDecoder, read_start
from burnish.models._family import Family, register
from burnish.models._layout import IMAGE_PROCESSOR, PROCESSOR
from burnish.models._mel import LogMel

if TYPE_CHECKING:
    from burnish._core import _TensorLike
    from burnish.models._cache import Cache

__all__ = ["Whisper"]

_ARCHITECTURE = "WhisperForConditionalGeneration"


@dataclass(frozen=True)
class WhisperConfig(StackConfig):
    # The shape of a spectrogram.
    bands: int
    frames: int
    padding: int | None
    masks_spectrograms: bool


def read_config(options: Mapping[str, Any]) -> WhisperConfig:
    read = Reader("Whisper", options)
    read.architecture(_ARCHITECTURE, "WhisperModel")
    vocabulary, heard = read.size("vocab_size", 51865), read.size("max_source_positions", 1500)
    return WhisperConfig(
        read.text(),
        **read_stacks(read, width=384, layers=4, heads=6, dropout=0.0),
        vocabulary=vocabulary,
        context=read.size("max_target_positions", 448),
        encoder_context=heard,
        start_token=read_start(read, vocabulary, min(50257, vocabulary - 1)),
        norms_first=True,
        has_key_bias=False,
        bands=read.size("num_mel_bins", 80),
        frames=2 * heard,
        padding=read.padding(vocabulary),
        masks_spectrograms=read.flag("apply_spec_augment", False),
    )


class Encoder(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.shape = config.bands, config.frames
        self.conv1 = nn.Conv1d(config.bands, config.width, 3, padding=1)
        self.conv2 = nn.Conv1d(config.width, config.width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(config.encoder_context, config.width)
        self.drop = nn.Dropout(config.dropout)
        self.layers = [EncoderLayer(config) for _ in range(config.encoder_layers)]
        self.layer_norm = nn.LayerNorm(config.width, config.eps)

    def forward(self, spectrograms: _TensorLike) -> Any:
        like: Any = self.layer_norm.weight
        x = spectrograms
        x = x if isinstance(x, Tensor) else _core.asarray(x, device=like.device)
        if x.ndim != 3 or x.shape[1:] != self.shape:
            reason = f"expected spectrograms of (batch, {self.shape[0]}, {self.shape[1]})"
            remedy = "make them with model.log_mel, or call transcribe"
            raise ShapeError("Whisper", f"{reason}, got {x.shape}; {remedy}", {"shape": x.shape})
        x = nn.functional.gelu(self.conv1(x.astype(like.dtype)))
        x = nn.functional.gelu(self.conv2(x)).mT
        x = self.drop(x + self.embed_positions(_core.arange(x.shape[1], device=x.device)))
        for layer in self.layers:
            x = layer(x, None)
        return self.layer_norm(x)


class Decoder(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.context = config.context
        self.embed_tokens = nn.Embedding(config.vocabulary, config.width, config.padding)
        self.embed_positions = nn.Embedding(config.context, config.width)
        self.drop = nn.Dropout(config.dropout)
        self.layers = [DecoderLayer(config, index) for index in range(config.layers)]
        self.layer_norm = nn.LayerNorm(config.width, config.eps)

    def forward(self, tokens: _TensorLike, memory: Memory, cache: Cache | None) -> Any:
        x = self.embed_tokens(tokens)
        x = self.drop(x + self.embed_positions(positions("Whisper", x, self.context, cache)))
        for layer in self.layers:
            x = layer(x, memory, cache)
        return self.layer_norm(x)


class Whisper(EncoderDecoder):
    """Whisper of any size, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes spectrograms from `log_mel`, and the decoder's token ids of (batch, length). It
    returns logits of (batch, length, vocabulary). `transcribe` does the whole job.

    >>> sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
    >>> model = bn.models.Whisper({"vocab_size": 50, **sizes})
    >>> spectrograms = model.log_mel([bn.zeros(8000)], sample_rate=16000)
    >>> spectrograms.shape, model(spectrograms, [[3, 1, 4]]).shape
    ((1, 80, 3000), (1, 3, 50))
    """

    config: WhisperConfig

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = settings = read_config({"model_type": "whisper", **config})
        self.model: dict[str, Any] = {"encoder": Encoder(settings), "decoder": Decoder(settings)}
        # A checkpoint calls it `proj_out`. By this name, `add_lora` leaves it alone.
        self.lm_head = nn.Linear(settings.width, settings.vocabulary, bias=False)
        if settings.tied:
            self.lm_head.weight = self.model["decoder"].embed_tokens.weight

    def forward(self, spectrograms: _TensorLike, decoder_tokens: _TensorLike) -> Tensor:
        """Return logits of (batch, length, vocabulary) for what follows each decoder token."""
        return self.logits(self.features(spectrograms, decoder_tokens))

    def features(self, spectrograms: _TensorLike, decoder_tokens: _TensorLike) -> Tensor:
        """Return the decoder's last states, of (batch, length, width)."""
        memory = DenseMemory(self._keys_and_values(self.encode(spectrograms)))
        return self._decode(decoder_tokens, memory)

    def encode(self, spectrograms: _TensorLike) -> Tensor:
        """Return the encoder's last states, of (batch, frames / 2, width)."""
        if self.training and self.config.masks_spectrograms:
            remedy = "to train, set it to false in config.json, and mask the spectrograms yourself"
            raise Reader("Whisper", self.config.source).error("apply_spec_augment", "unset", remedy)
        states: Tensor = self.model["encoder"](spectrograms)
        return states

    def transcribe(self, audio: Any, **options: Any) -> Any:
        """Return what is said in `audio`. The options are those of `bn.models.transcribe`."""
        return _transcribe.transcribe(self, audio, **options)

    def log_mel(self, recordings: Any, *, sample_rate: int | None = None) -> Tensor:
        """Return (batch, bands, frames) for recordings, such as `transcribe` takes, up to 30 s."""
        return _transcribe.spectrograms(self, recordings, sample_rate)

    def _spectrogram(self, op: str) -> LogMel:
        read = Reader(op, self._side_json(op, PROCESSOR, dict)).section("feature_extractor")
        if not read.options:
            read = Reader(op, self._side_json(op, IMAGE_PROCESSOR, dict), "preprocessor option ")
        return LogMel(read, self.config.bands, self.config.frames)

    def _keys_and_values(self, states: Tensor) -> list[Tensor]:
        return keys_and_values(self.model["decoder"].layers, states)

    def _decode(self, tokens: _TensorLike, memory: Memory, cache: Cache | None = None) -> Tensor:
        states: Tensor = self.model["decoder"](tokens, memory, cache)
        return states

    def _prefix(self, op: str, prompt: list[int]) -> list[int]:
        raise ArgumentError(op, "Whisper takes a recording, and no prompt; call transcribe")

    def _published_config(self) -> dict[str, Any]:
        return self._described(_ARCHITECTURE) | {"architectures": [_ARCHITECTURE]}

    def _published_name(self, name: str) -> str:
        return "proj_out" + name.removeprefix("lm_head") if name.startswith("lm_head") else name


register(
    "whisper",
    Family(
        Whisper,
        lambda config: read_config(config).depth,
        renames={r"^(?=encoder\.|decoder\.)": "model.", r"^proj_out\.": "lm_head."},
        defaults={"eos_token_id": 50256, "pad_token_id": 50256},
        # The tokenizer of `transformers` reads the second.
        files=(PROCESSOR, "normalizer.json"),
    ),
)
