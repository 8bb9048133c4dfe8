"""The transforms other than `jit`, over trees. The core sees only flat lists of tensors."""
