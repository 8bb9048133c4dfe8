"""Which class a config calls for, and how a checkpoint's names differ from that class's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from burnish.models import _bert, _gpt2, _llama, _resnet
from burnish.models._config import Reader
from burnish.models._pretrained import Pretrained


@dataclass(frozen=True)
class Family:
    build: Callable[[Mapping[str, Any]], Pretrained]
    # The number of blocks that a config asks for.
    depth: Callable[[Mapping[str, Any]], int]
    # Patterns and their replacements, which turn a checkpoint's name into the model's.
    renames: Mapping[str, str]
    # What checkpoints hold that is not a weight of the model.
    ignored: str
    # The weights that checkpoints keep as (in, out).
    transposed: str = "(?!)"
    # Those of the ignored weights that `save` writes back.
    kept: str = "(?!)"
    # What `transformers` takes for a key that a config lacks, where the model's class differs.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    has_text: bool = True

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
    defaults={"eos_token_id": 2},
)

FAMILIES = {
    "gpt2": Family(
        _gpt2.GPT2,
        lambda config: _gpt2.read_config(config).layers,
        {r"^(?=wte\.|wpe\.|h\.|ln_f\.)": "transformer."},
        ignored=r"\.attn\.(masked_)?bias$",
        transposed=r"\.c_(attn|proj|fc)\.weight$",
        defaults={"eos_token_id": 50256},
    ),
    "llama": _LLAMA,
    "mistral": replace(
        _LLAMA, defaults={"eos_token_id": 2, "intermediate_size": 14336, "num_key_value_heads": 8}
    ),
    "qwen2": replace(
        _LLAMA,
        defaults={"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32},
    ),
    "bert": Family(
        _bert.BERT,
        lambda config: _bert.read_config(config).layers,
        {r"^bert\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"},
        ignored=r"^cls\.|^embeddings\.(position|token_type)_ids$",
        kept=r"^cls\.",
        defaults={"pad_token_id": 0},
    ),
    "resnet": Family(
        _resnet.ResNet,
        lambda config: sum(_resnet.read_config(config).depths),
        {r"^(?=embedder\.|encoder\.)": "resnet."},
        ignored="(?!)",
        has_text=False,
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
    read.refuse("per_layer_config")
    FAMILIES[kind].depth(config)
    return FAMILIES[kind]
