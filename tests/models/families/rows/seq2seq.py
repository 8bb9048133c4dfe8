import numpy as np

from ...pretrained.tiny import TOKENS
from ..row import Row

MASK = (np.arange(24) < np.array([[24], [9], [3]])).astype(np.int64)
# Each text has one end token. That of the longest is in what the shorter exported call keeps.
ENDED = np.maximum(TOKENS, 3)
ENDED[range(3), [15, 8, 2]] = 2
SOURCE = {"input_ids": ENDED, "attention_mask": MASK}
REPLIES = {"decoder_input_ids": TOKENS[::-1, :18].copy()}
LENGTHS = dict.fromkeys([*SOURCE, *REPLIES], 1)

T5_SIZES = {"vocab_size": 50, "d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4, "num_layers": 2}
T5_SIZES |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
T5_SIZES |= {"decoder_start_token_id": 0}
_STACKS = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 96, "encoder_layers": 2}
_STACKS |= {"decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 2}
BART_SIZES = {**_STACKS, "vocab_size": 50, "max_position_embeddings": 64}
WHISPER_SIZES = {**_STACKS, "vocab_size": 50, "num_mel_bins": 32, "max_source_positions": 20}
WHISPER_SIZES |= {"max_target_positions": 64, "decoder_start_token_id": 1, "pad_token_id": 2}
WHISPER_SIZES |= {"bos_token_id": 2, "eos_token_id": 2, "begin_suppress_tokens": None}

T5 = Row("T5ForConditionalGeneration", T5_SIZES, SOURCE | REPLIES, LENGTHS)
BART = Row("BartForConditionalGeneration", BART_SIZES, SOURCE | REPLIES, LENGTHS)
CLASSIFIER = Row(
    "BartForSequenceClassification",
    BART_SIZES,
    SOURCE,
    dict.fromkeys(SOURCE, 1),
    lora_targets=["q_proj", "v_proj"],
)
SPECTROGRAMS = np.random.default_rng(0).normal(size=(3, 32, 40)).astype(np.float32)
WHISPER = Row(
    "WhisperForConditionalGeneration",
    WHISPER_SIZES,
    {"input_features": SPECTROGRAMS} | REPLIES,
    {"decoder_input_ids": 1},
)
ROWS = [
    T5,
    T5.variant(feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    T5.variant(feed_forward_proj="gated-silu", d_kv=12, num_decoder_layers=1),
    T5.variant(relative_attention_num_buckets=32, layer_norm_epsilon=0.1).variant(
        relative_attention_max_distance=128
    ),
    BART,
    BART.variant(scale_embedding=True, activation_function="relu", tie_word_embeddings=False),
    CLASSIFIER,
    CLASSIFIER.variant(num_labels=5),
    WHISPER,
    WHISPER.variant(tie_word_embeddings=False, scale_embedding=True),
]
