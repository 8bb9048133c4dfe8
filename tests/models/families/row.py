"""A row of the table of families: a tiny model of `transformers`, and how to call it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import transformers

from ..pretrained import tiny


@dataclass(frozen=True)
class Row:
    # The class in `transformers`, and the options of its config beyond any in `tiny.SIZES`.
    architecture: str
    options: dict = field(default_factory=dict)
    # Arrays by their names in `transformers`, in the order in which Burnish's model takes them.
    inputs: dict = field(default_factory=lambda: {"input_ids": tiny.TOKENS})
    # For each input with a free length, that axis. The batch is always free.
    lengths: dict = field(default_factory=lambda: {"input_ids": 1})
    # From the result of `transformers` to the tensor that Burnish's model returns.
    output: Callable = lambda result: result[0]
    # The `targets` of `nn.add_lora`.
    lora_targets: list | None = None
    # A variant is only loaded, compared and saved.
    is_variant: bool = False

    def variant(self, architecture=None, **options):
        """Return a row that differs in some options, or in its head."""
        architecture = architecture or self.architecture
        options = self.options | options
        return replace(self, architecture=architecture, options=options, is_variant=True)

    @property
    def name(self):
        return "-".join(
            [self.architecture, *self.options] if self.is_variant else [self.architecture]
        )

    @property
    def model_type(self):
        return getattr(transformers, self.architecture).config_class.model_type

    def write(self, folder):
        """Write a checkpoint with no dropout, so that training repeats, and return its model."""
        model = tiny.build(self.architecture, **self.options)
        _remove_dropout(model.config)
        model.save_pretrained(folder)
        return self.read(folder)

    def read(self, folder):
        """Return the oracle's model of a checkpoint."""
        return getattr(transformers, self.architecture).from_pretrained(folder)

    def call(self, theirs, inputs):
        return self.output(theirs(**{name: torch.tensor(x) for name, x in inputs.items()}))

    def expected(self, theirs, inputs=None):
        with torch.no_grad():
            return self.call(theirs, inputs or self.inputs)


def _remove_dropout(config):
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PretrainedConfig):
            _remove_dropout(value)
        elif isinstance(value, float) and re.search("drop", key):
            setattr(config, key, 0.0)
