"""The text encoders but BERT."""

from dataclasses import replace

import numpy as np
import torch

from ...pretrained.tiny import TOKENS
from .bert import BERT, MASK

# These count positions by their pad token, which is 1.
PADDED = {"input_ids": np.where(MASK, TOKENS, 1), "attention_mask": MASK}
LONG = {"input_ids": np.random.default_rng(0).integers(2, 50, (1, 140))}
OPTIONS = {"num_labels": 3}


def encoder(stem, targets, **options):
    architecture = f"{stem}ForSequenceClassification"
    return replace(
        BERT, architecture=architecture, options=options, inputs=PADDED, lora_targets=targets
    )


def with_other_heads(row):
    stem = row.architecture.removesuffix("ForSequenceClassification")
    spans = replace(row, output=lambda result: torch.stack(result[:2], 1))
    return [
        row.variant(f"{stem}Model"),
        row.variant(f"{stem}ForTokenClassification"),
        spans.variant(f"{stem}ForQuestionAnswering", num_labels=2),
    ]


DISTILBERT = encoder("DistilBert", ["q_lin", "v_lin"], **OPTIONS)
ROBERTA = encoder("Roberta", ["query", "value"], **OPTIONS)
MPNET = encoder("MPNet", ["q", "v"], **OPTIONS)
SPECIAL = {f"{role}_token_id": 1 for role in ("pad", "bos", "eos", "cls", "sep")}
MODERNBERT = encoder("ModernBert", ["Wqkv"], **OPTIONS, **SPECIAL, local_attention=8)
MAIN = [DISTILBERT, ROBERTA, MPNET, MODERNBERT]
BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
BASES = {"global_rope_theta": 50.0, "local_rope_theta": 3.0, "global_attn_every_n_layers": 2}
ROWS = [
    *MAIN,
    *(variant for row in MAIN for variant in with_other_heads(row)),
    with_other_heads(BERT)[-1],
    ROBERTA.variant("XLMRobertaForSequenceClassification"),
    ROBERTA.variant(pad_token_id=3, hidden_act="relu"),
    DISTILBERT.variant(activation="relu", sinusoidal_pos_embds=True),
    # Long enough to reach each of its buckets of distances.
    replace(MPNET, inputs=LONG).variant("MPNetModel", max_position_embeddings=142),
    MODERNBERT.variant(classifier_pooling="mean", classifier_activation="silu", **BIASES),
    MODERNBERT.variant("ModernBertModel", **BASES, num_hidden_layers=3, norm_eps=0.1),
]
