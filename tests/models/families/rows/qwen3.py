from ..row import Row

QWEN3 = Row("Qwen3ForCausalLM")
EXPERTS = Row("Qwen3MoeForCausalLM")
ROWS = [
    QWEN3,
    QWEN3.variant(tie_word_embeddings=True, attention_bias=True),
    QWEN3.variant(use_sliding_window=True, sliding_window=3, max_window_layers=1),
    EXPERTS,
    EXPERTS.variant(norm_topk_prob=False, mlp_only_layers=[1], num_experts=200),
    EXPERTS.variant(decoder_sparse_step=2, use_sliding_window=True, sliding_window=3),
]
