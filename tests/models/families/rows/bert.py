import numpy as np

from ...pretrained.tiny import TOKENS
from ..row import Row

MASK = (np.arange(24) < np.array([[24], [9], [1]])).astype(np.int64)
BERT = Row(
    "BertForSequenceClassification",
    {"num_labels": 3},
    inputs={"input_ids": TOKENS, "attention_mask": MASK},
    lengths={"input_ids": 1, "attention_mask": 1},
    lora_targets=["query", "value"],
)
ROWS = [
    BERT,
    BERT.variant("BertModel"),
    BERT.variant("BertModel", hidden_act="gelu_new", layer_norm_eps=0.1),
    BERT.variant("BertForTokenClassification", num_labels=5),
    *(BERT.variant(hidden_act=name) for name in ("relu", "silu", "quick_gelu")),
]
