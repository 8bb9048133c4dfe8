"""Tiny random models beside their twins in `transformers`, and one real model."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import burnish as bn

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 400


def byte_tokenizer():
    """A token for each byte, so a random model splits characters all the time."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return bn.models.Tokenizer(backend)


class Twins:
    def __init__(self, family, folder):
        # Large weights make each token depend on all those before it.
        shared = {"vocab_size": 256, "initializer_range": 0.4}
        shared |= {"bos_token_id": None, "eos_token_id": None}
        if family == "gpt2":
            sizes = {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": CONTEXT}
            config = transformers.GPT2Config(**sizes, **shared)
        else:
            sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
            heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
            config = transformers.LlamaConfig(
                max_position_embeddings=CONTEXT, **sizes, **heads, **shared
            )
        torch.manual_seed(0)
        self.theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
        self.theirs.save_pretrained(folder)
        self.folder = folder
        self.ours = self.load()

    def load(self, **options):
        model = bn.models.load(self.folder, **options)
        model.tokenizer = byte_tokenizer()
        return model

    def expected(self, prompt, count):
        return greedy(self.theirs, prompt, count)


def greedy(model, prompt, count, **options):
    """The new tokens that `transformers` gives, with no stop token."""
    tokens = torch.tensor([prompt])
    mask = torch.ones_like(tokens)
    # PyTorch's threads spin, which is very slow on cores that other tests are using.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        options |= {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        result = model.generate(tokens, attention_mask=mask, **options)
    finally:
        torch.set_num_threads(threads)
    return result[0, len(prompt) :].tolist()


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return Twins("gpt2", tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Twins("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(params=["gpt2", "llama"])
def twins(request):
    return request.getfixturevalue(request.param)
