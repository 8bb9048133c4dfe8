"""The names that the GGUF files of every architecture share."""

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# What the keys of a tokenizer start with.
PREFIX = "tokenizer.ggml."
# What a file calls each special token, and what a chat template does.
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
