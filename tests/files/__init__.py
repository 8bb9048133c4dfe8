"""Saving, loading and pickling tensors. The stored files are in `formats`."""
