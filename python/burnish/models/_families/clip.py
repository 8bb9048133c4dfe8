"""CLIP: a tower for images and one for texts, whose vectors lie in one space."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models import _layout
from burnish.models._blocks import vision
from burnish.models._blocks.inputs import positions, visible_keys
from burnish.models._config import Config, Reader
from burnish.models._family import Family, register
from burnish.models._images import names_an_image
from burnish.models._jobs.hook import JobFunctions
from burnish.models._vision import ImageModel
from burnish.nn._common import Maker
from burnish.nn._lora import like_weight

if TYPE_CHECKING:
    from burnish._core import _TensorLike
    from burnish.models._tokenizer import Tokenizer

__all__ = ["CLIP"]

# The first configs gave this id for the end of a text, whose real id is the vocabulary's last.
_UNSET_END = 2


@dataclass(frozen=True)
class CLIPConfig(vision.Tower, Config):
    """The sizes at the top are those of the image tower."""

    patches: vision.Patches
    text: vision.Tower
    vocabulary: int
    context: int
    end_token: int
    projection_width: int
    logit_scale: float
    classes: int | None


def read_config(options: Mapping[str, Any]) -> CLIPConfig:
    read = Reader("CLIP", options)
    has_head = read.architecture("CLIPModel", "CLIPForImageClassification") != "CLIPModel"
    images, texts = (
        read.section(key if read.get(f"{key}_dict") is None else f"{key}_dict")
        for key in ("vision_config", "text_config")
    )
    if len(ends := texts.tokens("eos_token_id") or (49407,)) > 1:
        raise texts.unsupported("eos_token_id", "one token id")
    return CLIPConfig(
        read.text(),
        **vars(_read_tower(images, width=768, heads=12)),
        patches=vision.read_patches(images, 32),
        text=_read_tower(texts, width=512, heads=8),
        vocabulary=texts.size("vocab_size", 49408),
        context=texts.size("max_position_embeddings", 77),
        end_token=ends[0],
        projection_width=read.size("projection_dim", 512),
        logit_scale=read.number("logit_scale_init_value", 2.6592),
        classes=read.classes() if has_head else None,
    )


def _read_tower(read: Reader, *, width: int, heads: int) -> vision.Tower:
    tower = vision.read_tower(
        read, width=width, heads=heads, inner_width=4 * width, eps=1e-5, hidden_act="quick_gelu"
    )
    return replace(tower, attention_dropout=read.probability("attention_dropout", 0.0))


class Attention(vision.Heads):
    def __init__(self, tower: vision.Tower) -> None:
        super().__init__(tower)
        self.out_proj = nn.Linear(tower.width, tower.width)

    def forward(self, x: Tensor, **options: Any) -> Any:
        return self.out_proj(self.mixed(x, **options))


class Block(nn.Module):
    def __init__(self, tower: vision.Tower) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(tower.width, tower.eps)
        self.self_attn = Attention(tower)
        self.layer_norm2 = nn.LayerNorm(tower.width, tower.eps)
        self.mlp = vision.mlp(tower)

    def forward(self, x: Tensor, first_only: bool = False, **seen: Any) -> Any:
        mixed = self.self_attn(self.layer_norm1(x), first_only=first_only, **seen)
        x = vision.leading(x, first_only) + mixed
        return x + self.mlp(self.layer_norm2(x))


def _positions(count: int, width: int) -> dict[str, nn.Parameter]:
    """Return a table that is no `nn.Embedding`, so that quantizing leaves it alone."""
    return {"weight": Maker("CLIP", None, None).normal((count, width), 0.02)}


class ImageTower(nn.Module):
    def __init__(self, config: CLIPConfig) -> None:
        super().__init__()
        self.patches = patches = config.patches
        self.embeddings: dict[str, Any] = {
            "class_embedding": Maker("CLIP", None, None).normal((config.width,), 0.02),
            "patch_embedding": nn.Conv2d(
                patches.channels, config.width, patches.size, patches.size, bias=False
            ),
            "position_embedding": _positions(patches.count + 1, config.width),
        }
        self.pre_layrnorm = nn.LayerNorm(config.width, config.eps)
        self.encoder = {"layers": [Block(config) for _ in range(config.layers)]}
        self.post_layernorm = nn.LayerNorm(config.width, config.eps)

    def forward(self, images: _TensorLike, first_only: bool = False) -> Tensor:
        token, projection = (self.embeddings[f"{each}_embedding"] for each in ("class", "patch"))
        table = self.embeddings["position_embedding"]["weight"]
        x = vision.as_pixels("CLIP", images, projection, self.patches)
        x = self.pre_layrnorm(vision.embed_patches(x, projection, token, table, self.patches))
        return vision.through(self.encoder["layers"], x, first_only=first_only)


class TextTower(nn.Module):
    def __init__(self, config: CLIPConfig) -> None:
        super().__init__()
        tower, self.context, self.end_token = config.text, config.context, config.end_token
        self.embeddings: dict[str, Any] = {
            "token_embedding": nn.Embedding(config.vocabulary, tower.width),
            "position_embedding": _positions(config.context, tower.width),
        }
        self.encoder = {"layers": [Block(tower) for _ in range(tower.layers)]}
        self.final_layer_norm = nn.LayerNorm(tower.width, tower.eps)

    def forward(self, tokens: _TensorLike, attention_mask: _TensorLike | None) -> Any:
        """Return the state at the end of each text."""
        x = self.embeddings["token_embedding"](tokens)
        places = positions("CLIP", x, self.context)
        x = x + self.embeddings["position_embedding"]["weight"][places]
        if (visible := visible_keys("CLIP", attention_mask, x)) is not None:
            visible = visible & (places <= places[:, None])
        for block in self.encoder["layers"]:
            x = block(x, visible=visible, causal=visible is None)
        ids = _core.asarray(tokens, device=x.device)
        marks = ids if self.end_token == _UNSET_END else (ids == self.end_token).astype(ids.dtype)
        ends = _core.argmax(marks, axis=-1)[..., None, None]
        return self.final_layer_norm(_core.take_along_axis(x, ends, axis=-2)[..., 0, :])


class CLIP(ImageModel):
    """CLIP of any size, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes prepared images of (batch, channels, height, width) and the `tokens` of some texts,
    and returns logits of (images, texts). With no texts it returns `image_features`, or else the
    logits of a `classifier`, which reads the mean of the patches' `features`.

    >>> tower = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    >>> texts = {"vocab_size": 50, "eos_token_id": 49, **tower}
    >>> model = bn.models.CLIP({"vision_config": tower, "text_config": texts, "projection_dim": 8})
    >>> images, tokens = bn.ones((2, 3, 224, 224)), [[3, 1, 49]]
    >>> model(images, tokens).shape, model.text_features(tokens).shape
    ((2, 1), (1, 8))
    """

    config: CLIPConfig
    tokenizer: Tokenizer | None = None
    _image_processor = "CLIP"
    # The checkpoint of a classifier has only the image tower.
    _reads_texts = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = settings = read_config({"model_type": "clip", **config})
        self.vision_model = ImageTower(settings)
        self.text_model = TextTower(settings)
        self.visual_projection = nn.Linear(settings.width, settings.projection_width, bias=False)
        self.text_projection = nn.Linear(settings.text.width, settings.projection_width, bias=False)
        self.logit_scale = Maker("CLIP", None, None).full((), settings.logit_scale)
        self.classifier = nn.Linear(settings.width, settings.classes) if settings.classes else None

    def forward(
        self,
        images: _TensorLike,
        tokens: _TensorLike | None = None,
        attention_mask: _TensorLike | None = None,
    ) -> Any:
        if tokens is not None:
            texts = self.text_features(tokens, attention_mask)
            return self._match(self.image_features(images), texts)
        if self.classifier is None:
            return self.image_features(images)
        return self.classifier(_core.mean(self.features(images)[:, 1:], 1))

    def features(self, images: _TensorLike) -> Tensor:
        """Return the last state of the class token and each patch, of (batch, length, width)."""
        x: Tensor = self.vision_model(images)
        return x

    def image_features(self, images: _TensorLike) -> Tensor:
        """Return a vector for each image, in the shared space if the checkpoint has that."""
        tower = self.vision_model
        x: Tensor = tower.post_layernorm(tower(images, first_only=True)[:, 0])
        return self.visual_projection(x) if self._reads_texts else x

    def text_features(
        self, tokens: _TensorLike, attention_mask: _TensorLike | None = None
    ) -> Tensor:
        """Return a vector for each text. Padding on the right needs no `attention_mask`."""
        if not self._reads_texts:
            remedy = "load one whose architecture is CLIPModel"
            raise ArgumentError("CLIP", f"this checkpoint has no text tower; {remedy}")
        x: Tensor = self.text_projection(self.text_model(tokens, attention_mask))
        return x

    def _match(self, images: Tensor, texts: Tensor) -> Tensor:
        """Return the scaled cosine of each image's vector with each text's."""
        images, texts = (nn.functional.normalize(x, dim=-1) for x in (images, texts))
        return nn.functional.linear(images, texts) * _core.exp(self.logit_scale)

    def _job_functions(self) -> JobFunctions:
        functions = dict(super()._job_functions())
        if self._reads_texts:
            functions["text_embedding"] = lambda batch: self.text_features(batch.tokens)
        return functions

    def _is_image(self, item: Any) -> bool:
        return not isinstance(item, str) or names_an_image(item)

    def _image_vectors(self, images: Tensor) -> Tensor:
        return self.image_features(images)

    def _channels(self) -> int:
        return self.config.patches.channels

    def _like(self) -> Tensor:
        return like_weight(self.vision_model.post_layernorm)

    def _fit_checkpoint(self, names: Collection[str]) -> None:
        if self.classifier is not None and "logit_scale" not in names:
            del self.text_model, self.visual_projection, self.text_projection, self.logit_scale
            self._reads_texts = False

    def _published_config(self) -> dict[str, Any]:
        has_head = self.classifier is not None
        return self._described("CLIPForImageClassification" if has_head else "CLIPModel")

    def _published_name(self, name: str) -> str:
        return self._head_name(name) or name


register(
    "clip",
    Family(
        CLIP,
        lambda config: read_config(config).layers,
        ignored=r"\.position_ids$",
        files=(_layout.PROCESSOR,),
    ),
)
