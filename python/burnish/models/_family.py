"""What loading and saving need to know of a family of models, and finding a config's family."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish.models._config import Reader
from burnish.models._layout import SETTINGS
from burnish.nn._common import blank_parameters

if TYPE_CHECKING:
    from burnish.models._gguf.architecture import Architecture
    from burnish.models._pretrained import Pretrained

_NOTHING = "(?!)"


@dataclass(frozen=True)
class Family:
    """A class, and how a checkpoint's names differ from its own. Each `str` is a pattern."""

    # The class, which is called on a config. It gets a tokenizer if it has that attribute.
    build: Callable[[Mapping[str, Any]], Pretrained]
    # Checks all of a config, and returns the number of blocks that it asks for.
    depth: Callable[[Mapping[str, Any]], int]
    _: KW_ONLY
    # Where a `model_type` has several classes, the config's `architectures` that call for this one.
    architectures: tuple[str, ...] = ()
    # Whether a config with no `model_type` is this family's.
    claims: Callable[[Mapping[str, Any]], bool] | None = None
    # Patterns and their replacements, which turn a checkpoint's name into the model's.
    renames: Mapping[str, str] = field(default_factory=dict)
    # What checkpoints hold that is not a weight of the model.
    ignored: str = _NOTHING
    # Those of the ignored weights that `save` writes back.
    kept: str = _NOTHING
    # Those of the kept weights that are copies of the embedding, unless the config unties them.
    tied: str = _NOTHING
    # The weights that checkpoints keep as (in, out).
    transposed: str = _NOTHING
    # What `transformers` takes for a key that a config lacks, where the model's class differs.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The names of files of settings to fetch, keep and save back, beside those of every model.
    files: tuple[str, ...] = ()
    # For a config that leaves its classes unnamed, the model on the hub whose config names them.
    labels_from: Callable[[Mapping[str, Any]], str | None] | None = None
    # How the names in an `auto_map` start, if `transformers` has taken that code in as this family.
    adopted: tuple[str, ...] = ()
    gguf: Architecture | None = None

    @property
    def has_tokenizer(self) -> bool:
        return hasattr(self.build, "tokenizer")

    @property
    def settings_files(self) -> tuple[str, ...]:
        return (*SETTINGS, *self.files)

    def own_name(self, name: str) -> str | None:
        name = renamed(name, self.renames)
        return None if re.search(self.ignored, name) else name

    def is_transposed(self, name: str) -> bool:
        return re.search(self.transposed, name) is not None


def renamed(name: str, renames: Mapping[str, str]) -> str:
    """Return `name` after each pattern has been replaced in turn."""
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


_FAMILIES: dict[str, tuple[Family, ...]] = {}


def register(model_type: str, *families: Family) -> None:
    """Make a `model_type` loadable. A config that names no architecture gets the first family."""
    _FAMILIES[model_type] = families


def registered() -> Iterator[tuple[str, Family]]:
    """Yield each family with its `model_type`."""
    return ((kind, family) for kind, families in _FAMILIES.items() for family in families)


def family_of(config: Mapping[str, Any]) -> Family:
    """Return the family of a config, having checked all of the config."""
    read = Reader("load", config)
    families = _candidates(read)
    classes = [x for key, x in read.section("auto_map").options.items() if "AutoModel" in key]
    # A class in another repository is named after that and two hyphens.
    if not all(str(x).rpartition("--")[2].startswith(families[0].adopted) for x in classes):
        raise read.unsupported("auto_map", "unset, since it names a model in code of its own")
    if read.get("quantization_config"):
        remedy = "load the float checkpoint and call bn.quantize, or load a GGUF file"
        raise read.error("quantization_config", "unset", remedy)
    read.refuse("per_layer_config")
    named = {name: family for family in families for name in family.architectures}
    family = named[read.architecture(*named)] if named else families[0]
    family.depth(config)
    return family


def _candidates(read: Reader) -> tuple[Family, ...]:
    if (kind := read.get("model_type")) is None:
        found = tuple(each for _, each in registered() if each.claims and each.claims(read.options))
    else:
        found = _FAMILIES.get(kind, ()) if isinstance(kind, str) else ()
    if not found:
        raise read.unsupported("model_type", f"one of {', '.join(sorted(_FAMILIES))}")
    return found


def built_from(config: Mapping[str, Any]) -> Pretrained:
    """Return the model of a config, with parameters that take no memory."""
    with blank_parameters(_core.float32):
        return family_of(config).build(config)
