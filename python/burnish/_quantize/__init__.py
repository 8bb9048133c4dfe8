"""Weights kept in GGUF's block layouts, in int8, or in half precision."""

from burnish._quantize.layers import pack_layers, packed_state, quantize, scale_names
from burnish._quantize.packed import Packed

__all__ = ["Packed", "pack_layers", "packed_state", "quantize", "scale_names"]
