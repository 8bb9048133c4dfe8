from ...pretrained.tiny import LONGROPE
from ..row import Row

# The table's texts of 24 tokens take the long factors, and its shorter ones do not.
PHI3 = Row("Phi3ForCausalLM", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 20})
ROWS = [
    PHI3,
    PHI3.variant(original_max_position_embeddings=24, sliding_window=5),
    PHI3.variant(rope_parameters=None, tie_word_embeddings=True),
]
