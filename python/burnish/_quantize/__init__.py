"""Weights kept in GGUF's block layouts, or in half precision."""

from burnish._quantize.layers import pack_layers, packed_state, quantize
from burnish._quantize.packed import Packed

__all__ = ["Packed", "pack_layers", "packed_state", "quantize"]
