from ...pretrained.tiny import LINEAR, SIZES
from ..row import Row

GEMMA3 = Row("Gemma3ForCausalLM")
ROPES = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 9.0}}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
WITH_IMAGES = {"text_config": SIZES["gemma3_text"], "vision_config": VISION}
ROWS = [
    GEMMA3,
    GEMMA3.variant(rope_parameters=ROPES, final_logit_softcapping=2.0, attention_bias=True),
    Row("Gemma3ForConditionalGeneration").variant(**WITH_IMAGES, mm_tokens_per_image=4),
]
