from ..row import Row

GPT2 = Row("GPT2LMHeadModel")
ROWS = [GPT2, GPT2.variant(tie_word_embeddings=False, n_inner=40, layer_norm_epsilon=0.1)]
