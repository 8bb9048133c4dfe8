"""Which class a config calls for, and how a checkpoint's names differ from that class's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from burnish.models import _bert, _gpt2, _llama, _resnet
from burnish.models._config import Reader

Model = _gpt2.GPT2 | _llama.Llama | _bert.BERT | _resnet.ResNet


@dataclass(frozen=True)
class Family:
    build: Callable[[Mapping[str, Any]], Model]
    # The number of blocks that a config asks for.
    depth: Callable[[Mapping[str, Any]], int]
    # Patterns and their replacements, which turn a checkpoint's name into the model's.
    renames: Mapping[str, str]
    # What checkpoints hold that is not a weight of the model.
    ignored: str
    # The weights that checkpoints keep as (in, out).
    transposed: str = "(?!)"

    def own_name(self, name: str) -> str | None:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return None if re.search(self.ignored, name) else name

    def is_transposed(self, name: str) -> bool:
        return re.search(self.transposed, name) is not None


_LLAMA = Family(
    _llama.Llama,
    lambda config: _llama.read_config(config).layers,
    {r"^(?=embed_tokens\.|layers\.|norm\.)": "model."},
    ignored=r"\.rotary_emb\.inv_freq$",
)

FAMILIES = {
    "gpt2": Family(
        _gpt2.GPT2,
        lambda config: _gpt2.read_config(config).layers,
        {r"^(?=wte\.|wpe\.|h\.|ln_f\.)": "transformer."},
        ignored=r"\.attn\.(masked_)?bias$",
        transposed=r"\.c_(attn|proj|fc)\.weight$",
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "bert": Family(
        _bert.BERT,
        lambda config: _bert.read_config(config).layers,
        {r"^bert\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"},
        ignored=r"^cls\.|^embeddings\.(position|token_type)_ids$",
    ),
    "resnet": Family(
        _resnet.ResNet,
        lambda config: sum(_resnet.read_config(config).depths),
        {r"^(?=embedder\.|encoder\.)": "resnet."},
        ignored="(?!)",
    ),
}


def family_of(config: Mapping[str, Any]) -> Family:
    """Return the family of a config, having checked all of the config."""
    read = Reader("load", config)
    if not isinstance(kind := read.get("model_type"), str) or kind not in FAMILIES:
        raise read.unsupported("model_type", f"one of {', '.join(FAMILIES)}")
    if any(key.startswith("AutoModel") for key in read.section("auto_map").options):
        raise read.unsupported("auto_map", "unset, since it names a model in code of its own")
    if read.get("quantization_config"):
        remedy = "load the float checkpoint and call bn.quantize, or load a GGUF file"
        raise read.error("quantization_config", "unset", remedy)
    FAMILIES[kind].depth(config)
    return FAMILIES[kind]
