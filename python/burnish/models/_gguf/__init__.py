"""Models in GGUF files, the format of llama.cpp."""

from burnish.models._gguf.loading import load
from burnish.models._gguf.saving import save

__all__ = ["load", "save"]
