"""Answering many callers with one model, by running their requests in batches."""

from burnish.serve._batcher import Batcher

__all__ = ["Batcher"]
