"""Continuing texts with a decoder in float32: one, a batch, and with a penalty."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jobs.job import Job, Peer, equal

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty years, and",
    "Here is how to bake bread. First,",
    "The three largest cities of Japan are",
    "Once upon a time,",
]
NEW_TOKENS = 32


def _ours(name: str, prompts: list[str], **options: Any) -> Callable[[], Any]:
    import burnish as bn

    model = bn.models.load(name)
    return lambda: model.generate(prompts, max_new_tokens=NEW_TOKENS, **options)


def _transformers(name: str, prompts: list[str], **options: Any) -> Callable[[], Any]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    options |= {"max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.pad_token_id}

    def call() -> Any:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        new = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
        return tokenizer.batch_decode(new, skip_special_tokens=True)

    return call


def _job(label: str, name: str, prompts: list[str], **options: Any) -> Job:
    ours, theirs = (partial(side, name, prompts, **options) for side in (_ours, _transformers))
    return Job(f"generate-{label}", ours, {"transformers": Peer(theirs)}, equal)


JOBS = [
    _job("gpt2-one", GPT2, PROMPTS[:1]),
    _job("gpt2-many", GPT2, PROMPTS),
    _job("llama-one", SMOL, PROMPTS[:1], repetition_penalty=1.2),
    _job("llama-many", SMOL, PROMPTS),
]
