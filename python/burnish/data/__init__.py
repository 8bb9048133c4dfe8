"""Feeding data to a model in batches."""

from burnish.data._loader import Loader

__all__ = ["Loader"]
