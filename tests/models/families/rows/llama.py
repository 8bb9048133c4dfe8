from ...pretrained.tiny import LINEAR, LLAMA3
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
    LLAMA.variant("MistralForCausalLM", sliding_window=64),
    LLAMA.variant("Qwen2ForCausalLM", sliding_window=4),
]
