"""The names that the GGUF files of every architecture share."""

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# The end of the name of a weight that chooses experts. It is never packed.
ROUTER = "ffn_gate_inp.weight"
# What the keys of a tokenizer start with.
PREFIX = "tokenizer.ggml."
# What a file calls each special token, and what a chat template does.
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
