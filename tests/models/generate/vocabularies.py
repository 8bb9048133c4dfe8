"""Small tokenizers of both kinds, and a model that knows nothing, for tests of grammars."""

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import burnish as bn

SPECIAL = ["<s>", "</s>", "<|end|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "</tool_call>"]
_MERGES = [('"', ":"), ('"', ","), ("{", '"'), ('"', "}"), ("}", "}"), (" ", '"'), (" ", "{")]
_MERGES += [(" ", " "), ("a", "b"), ("1", "0"), ("]", ","), ('":', " "), (" ", ",")]


def _finished(backend, template):
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(["<tool_call>"])
    roles = {"bos_token": "<s>", "eos_token": "</s>"}
    return bn.models.Tokenizer(backend, chat_template=template, special_tokens=roles)


def _model(symbols, space, **options):
    merges = [(a.replace(" ", space), b.replace(" ", space)) for a, b in _MERGES]
    names = [*symbols, *map("".join, merges)]
    return models.BPE({name: i for i, name in enumerate(names)}, merges, **options)


def byte_level(template=None):
    backend = Tokenizer(_model(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return _finished(backend, template)


def sentencepiece(template=None):
    """Each ASCII character has two tokens: its own, and that of its byte."""
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(33, 127)), "▁", "é"]
    backend = Tokenizer(_model(symbols, "▁", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return _finished(backend, template)


def unpacked(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


class Babbler:
    """Draws from what a grammar allows. It likes to close things, so that its texts end."""

    def __init__(self, tokenizer, seed=0):
        self.tokenizer, self.random = tokenizer, np.random.default_rng(seed)
        self.size = tokenizer.backend.get_vocab_size() + 40
        self.stops = [tokenizer.backend.token_to_id(text) for text in ("</s>", "<|end|>")]
        texts = [tokenizer.token_bytes(token) for token in range(self.size)]
        closes = np.array([bool({*text} & {*b'"]},'}) for text in texts])
        self.weights = np.where(closes, 10.0, 1.0)
        self.weights[[*map(tokenizer.backend.token_to_id, [*SPECIAL, "<tool_call>"])]] = 20

    def matcher(self, grammar):
        return grammar.matcher("test", self.tokenizer, self.size, self.stops)

    def draw(self, mask):
        tokens = unpacked(mask)
        return int(self.random.choice(tokens, p=self.weights[tokens] / self.weights[tokens].sum()))

    def tokens(self, grammar):
        matcher, tokens = self.matcher(grammar), []
        while not matcher.finished:
            assert len(tokens) < 5000
            tokens.append(self.draw(matcher.mask()))
            matcher.advance(tokens[-1])
        return tokens

    def pieces(self, grammar):
        text = grammar.text_stream(self.tokenizer)
        return [*map(text.push, self.tokens(grammar)), text.rest()]

    def accepts(self, grammar, text):
        tokens = [*self.tokenizer.encode(text), self.stops[0]]
        return self.matcher(grammar).allowed_prefix(tokens) == len(tokens)
