"""`save`: a model as a folder in Hugging Face's layout, or as a GGUF file."""

import json
import os
from pathlib import Path
from typing import Any

from burnish import _core, _names, nn
from burnish._core import Tensor
from burnish._errors import ArgumentError, BurnishError
from burnish._files import write_atomically
from burnish._quantize import packed_state
from burnish._serialize import as_path
from burnish.models._bert import BERT
from burnish.models._config import LanguageConfig
from burnish.models._families import Model, family_of
from burnish.models._folder import CONFIG, VERSION, VERSION_KEY, WEIGHTS
from burnish.models._gpt2 import GPT2
from burnish.models._llama import Llama
from burnish.models._load import checked
from burnish.models._resnet import ResNet
from burnish.nn._lora import LoRA
from burnish.train._common import writing

_OP = "save"


def save(path: str | os.PathLike[str], model: nn.Module) -> None:
    """Write a model of one of the four families, with its config and tokenizer, for `load`.

    A path that ends in `.gguf` becomes a GGUF file, which suits `GPT2` and `Llama`. Any other
    becomes a folder, which `transformers` reads too unless the model is quantized.

    >>> model = bn.models.ResNet({"embedding_size": 8, "hidden_sizes": [16], "depths": [1]})
    >>> model.classifier = nn.Linear(16, 5)
    >>> bn.models.save("flowers", model)
    >>> bn.models.load("flowers")(bn.ones((1, 3, 32, 32))).shape
    (1, 5)
    """
    name = os.path.expanduser(as_path(_OP, path))
    if not isinstance(model, Model):
        raise TypeError(
            f"{_OP}: expected a GPT2, Llama, BERT or ResNet, got {type(model).__name__}; "
            "save any other module with bn.save"
        )
    if any(isinstance(module, LoRA) for module in model.modules()):
        reason = "the model has LoRA adapters; fold them in with nn.merge_lora, or use bn.save"
        raise ArgumentError(_OP, reason)
    if name.lower().endswith(".gguf"):
        from burnish.models import _gguf

        _gguf.save(name, model)
        return

    config, tensors = _checkpoint(model)
    try:
        cpu = _core.zeros(0, device="cpu").device
        checked(config, packed_state(tensors), _core.float32, cpu, transposed=True)
    except BurnishError as error:
        raise ArgumentError(
            _OP,
            "the model's layers no longer follow from its config, so save it with bn.save. "
            f"Loading it would fail: {error.reason.rpartition('; ')[0] or error.reason}",
            error.details,
        ) from error
    folder = Path(name)
    with writing(_OP, folder):
        folder.mkdir(parents=True, exist_ok=True)
        # A new file takes the old one's place, so a model that maps the old one is unharmed.
        metadata = {"format": "pt", VERSION_KEY: VERSION}
        write_atomically(
            _OP, str(folder / WEIGHTS), lambda new: _core.write_safetensors(new, tensors, metadata)
        )
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
    if (tokenizer := getattr(model, "tokenizer", None)) is not None:
        tokenizer.save(folder)


def _checkpoint(model: Model) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the tensors of a model as it now is, under Hugging Face's names."""
    config = model.config.source
    tensors = _names.distinct(model._saved(_OP))
    family = family_of(config)
    tensors = {name: x.mT if family.is_transposed(name) else x for name, x in tensors.items()}
    for key in ("torch_dtype", "transformers_version", "_name_or_path"):
        config.pop(key, None)
    config["dtype"] = next(x.dtype.name for x in tensors.values() if x.ndim == 1)

    if isinstance(model, GPT2 | Llama):
        config["tie_word_embeddings"] = not any(name.startswith("lm_head.") for name in tensors)
        if config.pop("rope_interleaved", False):
            turned = [name for name in tensors if ".q_proj." in name or ".k_proj." in name]
            tensors |= {name: _pairs_apart(tensors[name], model.config) for name in turned}
    elif isinstance(model, BERT):
        config["add_pooling_layer"] = model.pooler is not None
        task = "Token" if model.config.classifies == "tokens" else "Sequence"
        has_head = _describe_head(config, model.classifier)
        config["architectures"] = [f"BertFor{task}Classification" if has_head else "BertModel"]
        if has_head:
            tensors = {n if "classifier." in n else f"bert.{n}": x for n, x in tensors.items()}
    elif isinstance(model, ResNet):
        has_head = _describe_head(config, model.classifier)
        config["architectures"] = ["ResNetForImageClassification" if has_head else "ResNetModel"]
        if isinstance(model.classifier, nn.Linear):
            tensors = {n.replace("classifier.", "classifier.1."): x for n, x in tensors.items()}
    return config, tensors


def _pairs_apart(rows: Tensor, config: LanguageConfig) -> Tensor:
    """Reorder each head's rows from GGUF's adjacent pairs to Hugging Face's two halves."""
    return (
        rows.reshape(-1, config.head_width // 2, 2, rows[0].size).swapaxes(1, 2).reshape(rows.shape)
    )


def _describe_head(config: dict[str, Any], head: nn.Module | None) -> bool:
    """Put the head's number of classes in `config`, and return whether there is a head."""
    inside = () if head is None else head.modules()
    layers = [each for each in inside if isinstance(each, nn.Linear)]
    if layers and (classes := layers[-1].out_features) != len(config.get("id2label") or ()):
        for key in ("label2id", "num_labels"):
            config.pop(key, None)
        config["id2label"] = {str(index): f"LABEL_{index}" for index in range(classes)}
    return bool(layers)
