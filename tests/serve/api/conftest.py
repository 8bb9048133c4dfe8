"""A tiny random Llama with a token for each byte, beside its twin in `transformers`."""

import warnings

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import burnish as bn
from models.pretrained import tiny

from .common import serving

END = 256
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{{ mood }}{% if add_generation_prompt %}assistant:{% endif %}"
)


class Twins:
    context = 1024

    def __init__(self, folder):
        sizes = {"vocab_size": END + 1, "max_position_embeddings": self.context}
        self.theirs = tiny.write(folder, "LlamaForCausalLM", **sizes, eos_token_id=END)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE
        )
        self.tokenizer.save_pretrained(folder)
        self.folder, self.ours = folder, bn.models.load(folder)

    def ids(self, prompt, **variables):
        if not isinstance(prompt, str):
            options = {"tokenize": False, "add_generation_prompt": True}
            prompt = self.tokenizer.apply_chat_template(prompt, **options, **variables)
        return self.tokenizer.encode(prompt)

    def logprobs(self, ids):
        """Return those of the token after each of `ids`."""
        return torch.log_softmax(tiny.outputs(self.theirs, [ids]).logits[0], -1).numpy()

    def greedy(self, ids, count):
        new = []
        while len(new) < count and (best := int(self.logprobs(ids + new)[-1].argmax())) != END:
            new.append(best)
        return new

    def text(self, prompt, count, **variables):
        return self.tokenizer.decode(self.greedy(self.ids(prompt, **variables), count))


@pytest.fixture(autouse=True)
def older_routes():
    """The package calls text completions and translations deprecated."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    return Twins(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def server(twins):
    with serving(twins.ours) as server:
        yield server
