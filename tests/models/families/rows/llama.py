from ...pretrained.tiny import LINEAR, LLAMA3, YARN
from ..row import Row

LLAMA = Row("LlamaForCausalLM")
ROWS = [
    LLAMA,
    LLAMA.variant(tie_word_embeddings=True, num_key_value_heads=1),
    LLAMA.variant(attention_bias=True, mlp_bias=True, num_key_value_heads=4),
    LLAMA.variant(head_dim=12, rms_norm_eps=0.1),
    LLAMA.variant(rope_parameters=LINEAR),
    LLAMA.variant(rope_parameters=LLAMA3),
    LLAMA.variant("MistralForCausalLM"),
    LLAMA.variant("MistralForCausalLM", sliding_window=5),
    LLAMA.variant("Qwen2ForCausalLM", rope_parameters=YARN),
    LLAMA.variant(rope_parameters=YARN | {"beta_fast": 3, "beta_slow": 2, "truncate": False}),
    LLAMA.variant(rope_parameters=YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}),
    LLAMA.variant(rope_parameters=YARN | {"attention_factor": 0.8}),
    LLAMA.variant(
        "Qwen2ForCausalLM", sliding_window=4, use_sliding_window=True, max_window_layers=1
    ),
    LLAMA.variant("Qwen2ForCausalLM", sliding_window=4),
]
