"""Translating, summarising, judging pairs and transcribing. The speech needs `espeak-ng`."""

import io
import subprocess
import wave
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jobs.job import Job, Peer, equal

SENTENCES = [
    "The town council met on Tuesday evening to decide the future of the old railway bridge.",
    "It has been closed since the floods of last winter.",
    "Engineers told the meeting that two of the five stone arches had moved.",
    "A new bridge of steel would cost a little less, and could be ready a year sooner.",
    "Many people who live near the river spoke against the plan.",
    "They said that the bridge brings visitors to the shops and hotels of the town.",
    "Farmers on the north bank now drive twelve miles to reach the market.",
    "After three hours of debate, the council voted by nine to four to repair the bridge.",
    "The work will begin in March, and a ferry will carry people across until it is finished.",
    "The mayor thanked everyone who had come.",
]
ARTICLE = " ".join(SENTENCES)
GERMAN = [f"translate English to German: {sentence}" for sentence in SENTENCES]
PAIRS = [(sentence, "This text is about transport.") for sentence in SENTENCES]

Call = Callable[[], Any]


def _load(kind: str, name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name)


def _ours(method: str, name: str, inputs: Any, options: dict[str, Any]) -> Call:
    import burnish as bn

    return partial(getattr(bn.models.load(name), method), inputs, **options)


def _their_replies(name: str, prompts: list[str], options: dict[str, Any]) -> Call:
    model, tokenizer = _load("AutoModelForSeq2SeqLM", name), _load("AutoTokenizer", name)

    def call() -> Any:
        ids = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), **options)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return call


def _generating(job: str, name: str, prompts: list[str], **options: Any) -> Job:
    peer = Peer(partial(_their_replies, name, prompts, options))
    return Job(
        job, partial(_ours, "generate", name, prompts, options), {"transformers": peer}, equal
    )


def _their_labels(name: str) -> Call:
    import torch

    model = _load("AutoModelForSequenceClassification", name)
    tokenizer = _load("AutoTokenizer", name)

    @torch.inference_mode()
    def call() -> Any:
        logits = model(**tokenizer(PAIRS, padding=True, return_tensors="pt")).logits
        return [model.config.id2label[index] for index in logits.softmax(-1).argmax(-1).tolist()]

    return call


def _classifying(job: str, name: str) -> Job:
    ours = partial(_ours, "classify", name, PAIRS, {"verbose": False})
    peers = {"transformers": Peer(partial(_their_labels, name))}
    return Job(job, ours, peers, lambda a, b: equal([next(iter(each)) for each in a], b))


def speech(text: str) -> np.ndarray:
    """Return samples at 16 kHz, which is all that the peer takes."""
    command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", text]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as file:
        samples = np.frombuffer(file.readframes(2**28), np.int16) / 2**15
        count = len(samples) * 16000 // file.getframerate()
    return (np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)).astype(np.float32)


def _our_transcript(name: str, text: str) -> Call:
    call = _ours("transcribe", name, speech(text), {"verbose": False})
    return lambda: call().text


def _their_transcript(name: str, text: str) -> Call:
    samples = speech(text)
    model, processor = _load("AutoModelForSpeechSeq2Seq", name), _load("AutoProcessor", name)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * 16000 else {}

    def call() -> Any:
        inputs = processor(samples, sampling_rate=16000, return_tensors="pt", **whole)
        (ids,) = model.generate(inputs.input_features, return_timestamps=True)
        return processor.decode(ids, skip_special_tokens=True).strip()

    return call


def _transcribing(job: str, name: str, text: str) -> Job:
    peers = {"transformers": Peer(partial(_their_transcript, name, text))}
    return Job(job, partial(_our_transcript, name, text), peers, equal)


JOBS = [
    _generating("translate-t5", "google-t5/t5-small", GERMAN[:1], max_new_tokens=64),
    _generating("translate-t5-batch", "google-t5/t5-small", GERMAN, max_new_tokens=64),
    _generating(
        "translate-flan-beams", "google/flan-t5-small", GERMAN[:1], max_new_tokens=64, num_beams=4
    ),
    _generating("summarise-bart", "facebook/bart-large-cnn", [ARTICLE]),
    _classifying("classify-bart", "facebook/bart-large-mnli"),
    _transcribing("transcribe-tiny-long", "openai/whisper-tiny", ARTICLE),
    _transcribing("transcribe-base-short", "openai/whisper-base", SENTENCES[0]),
]
