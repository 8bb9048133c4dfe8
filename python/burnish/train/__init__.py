"""A compiled training loop that can be resumed, with its metrics and callbacks."""

from burnish.train._callbacks import Callback, EarlyStopping, KeepBest, ReduceOnPlateau, Run
from burnish.train._fit import fit
from burnish.train._history import History
from burnish.train._inference import evaluate, predict
from burnish.train._logs import CSVLog, TensorBoardLog
from burnish.train._loop import Diverged
from burnish.train._tables import Schema, forget_schema, schema

__all__ = [
    "CSVLog",
    "Callback",
    "Diverged",
    "EarlyStopping",
    "History",
    "KeepBest",
    "ReduceOnPlateau",
    "Run",
    "Schema",
    "TensorBoardLog",
    "evaluate",
    "fit",
    "forget_schema",
    "predict",
    "schema",
]
