"""Texts, and tiny checkpoints with a tokenizer for them."""

import json
import random
import string

from ..pretrained import tiny

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "cat", "sat", ",", "."]
WORDS += [*string.ascii_lowercase[:19], *(f"##{letter}" for letter in string.ascii_lowercase[:20])]
_DRAW = random.Random(0)
# Of many lengths, in no order, with words of several tokens and unknown ones.
TEXTS = ["", "The cat sat, [SEP] CAFÉ  東京."] + [
    " ".join(_DRAW.choices(["the", "The", "cat", "sat", "bad", "face,", "Zzz"], k=length))
    for length in (9, 1, 14, 3, 3, 20, 6)
]
LONG = "the cat sat " * 30
_SPECIAL = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
_OPTIONS = {"ModernBert": {**_SPECIAL, "local_attention": 8}, "Roberta": {"pad_token_id": 0}}


def write(folder, architecture, tokenizer=None, **options):
    """Write a model with a vocabulary of WordPiece, and return the oracle's."""
    import transformers

    stem = architecture.partition("For")[0].removesuffix("Model")
    model = tiny.write(folder, architecture, **_OPTIONS.get(stem, {}) | options)
    settings = {"model_max_length": 62, **(tokenizer or {})}
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary, **settings).save_pretrained(folder)
    return model


def put(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))
