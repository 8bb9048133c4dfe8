"""Files: paths, atomic writes, safetensors, and `save` and `load`."""
