"""Preparing data, and feeding it to a model in batches."""

from burnish.data._encoding import one_hot, pad_sequence
from burnish.data._loader import Loader
from burnish.data._scaling import normalize, stats
from burnish.data._split import split

__all__ = ["Loader", "normalize", "one_hot", "pad_sequence", "split", "stats"]
