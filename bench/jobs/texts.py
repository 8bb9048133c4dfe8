"""Embedding, ranking, classifying and tagging texts of many lengths."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jobs.job import Job, Peer, close, equal

EMBEDDER, EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
LARGER_EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAGGER = "dslim/bert-base-NER"
# The default of sentence-transformers. Each peer gets its texts sorted by length.
BATCH = 32

_NAMES = ("Maria Lopez", "Siemens", "Nairobi", "the United Nations", "Kenji Watanabe", "Lake Erie")
_WORDS = """the a of and to in that was for with on after before said wrote opened closed bought
visited report market river winter train music garden engine letter price meeting harbour
unexpectedly wonderful terrible quiet expensive rarely because although yesterday""".split()  # noqa: SIM905


def texts(count: int, median_words: int) -> list[str]:
    """Return texts whose lengths have a long tail, as real ones do."""
    draw = random.Random(count)

    def text() -> str:
        length = min(2 + round(median_words * draw.lognormvariate(0, 0.6)), 170)
        words = [draw.choice(_NAMES if draw.random() < 0.06 else _WORDS) for _ in range(length)]
        return " ".join(words) + "."

    return [text() for _ in range(count)]


def in_burnish(name: str, job: Callable[[Any], Any]) -> Callable[[], Any]:
    import burnish as bn

    return partial(job, bn.models.load(name))


def sentence_transformer(name: str) -> Callable[[list[str]], Any]:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu").encode


def burnish_embedder(name: str) -> Callable[[list[str]], Any]:
    import burnish as bn

    model = bn.models.load(name)
    return lambda items: model.embed(items, verbose=False).numpy()


def feeds(name: str) -> Callable[[list[str]], dict[str, Any]]:
    """Return a function from texts to the inputs of a model's ONNX file."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()

    def feed(items: list[str]) -> dict[str, Any]:
        found = tokenizer.encode_batch(items)
        return {
            "input_ids": np.array([each.ids for each in found]),
            "attention_mask": np.array([each.attention_mask for each in found]),
        }

    return feed


def published_embedder(runtime: Callable[[str], Any]) -> Callable[[list[str]], Any]:
    from huggingface_hub import hf_hub_download

    run = runtime(hf_hub_download(EXPORTED, "onnx/model.onnx"))
    return exported_embedder(EMBEDDER, lambda x: run(x | {"token_type_ids": 0 * x["input_ids"]}))


def exported_embedder(name: str, run: Callable[[Any], Any]) -> Callable[[list[str]], Any]:
    """Write out the recipe of a model that pools by the mean, around a `run` of its ONNX file."""
    feed = feeds(name)

    def embed(items: list[str]) -> Any:
        order, parts = np.argsort([-len(text) for text in items]), []
        for first in range(0, len(items), BATCH):
            inputs = feed([items[i] for i in order[first : first + BATCH]])
            mask = inputs["attention_mask"][:, None].astype(np.float32)
            parts.append((mask @ run(inputs)[0])[:, 0])
        vectors = np.concatenate(parts)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def onnx_runtime(path: str) -> Any:
    import onnxruntime

    return partial(onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run, None)


def without_telemetry() -> None:
    """OpenVINO's converter, which is not needed, and NNCF would report each use to their makers."""
    for module in ("openvino.tools.ovc", "openvino_telemetry"):
        sys.modules.setdefault(module, None)


def openvino(path: str) -> Any:
    without_telemetry()
    import openvino as ov

    # It would otherwise compute in bfloat16 where the processor can.
    return ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def embedding(name: str, model: str, calls: list[list[str]]) -> Job:
    def side(load: Callable[[], Callable[[list[str]], Any]]) -> Callable[[], Any]:
        embed = load()
        return lambda: np.concatenate([embed(items) for items in calls])

    peers = {"sentence-transformers": Peer(partial(side, partial(sentence_transformer, model)))}
    if model == EMBEDDER:
        for title, runtime in (("ONNX Runtime", onnx_runtime), ("OpenVINO", openvino)):
            peers[title] = Peer(partial(side, partial(published_embedder, runtime)), 1.2)
    return Job(name, partial(side, partial(burnish_embedder, model)), peers)


QUERY, DOCUMENTS = "who visited the harbour in winter", texts(40, 50)
REVIEWS, NEWS = texts(64, 16), texts(32, 20)


def cross_encoder() -> Callable[[], Any]:
    import torch
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(RERANKER, device="cpu", activation_fn=torch.nn.Identity())
    return partial(model.predict, [(QUERY, document) for document in DOCUMENTS])


def pipeline(task: str, name: str, items: list[str], **options: Any) -> Callable[[], Any]:
    import transformers

    run = transformers.pipeline(task, name, device="cpu", batch_size=BATCH // 4, **options)
    order = sorted(range(len(items)), key=lambda index: len(items[index]))

    def call() -> list[Any]:
        found = dict(zip(order, run([items[i] for i in order]), strict=True))
        return [found[index] for index in range(len(items))]

    return call


def same_scores(ours: Any, theirs: Any) -> None:
    equal([list(scores) for scores in ours], [[x["label"] for x in row] for row in theirs])
    close([list(scores.values()) for scores in ours], [[x["score"] for x in row] for row in theirs])


def same_entities(ours: Any, theirs: Any) -> None:
    equal(
        [[(x["label"], x["start"], x["end"]) for x in row] for row in ours],
        [[(x["entity_group"], x["start"], x["end"]) for x in row] for row in theirs],
    )


_CLASSIFY = partial(pipeline, "text-classification", CLASSIFIER, REVIEWS, top_k=None)
_TAG = partial(pipeline, "token-classification", TAGGER, NEWS, aggregation_strategy="first")
JOBS = [
    embedding("embed-sentences", EMBEDDER, [texts(256, 14)]),
    embedding("embed-passages", EMBEDDER, [texts(48, 80)]),
    embedding("embed-queries", EMBEDDER, [[text] for text in texts(60, 7)]),
    embedding("embed-mpnet", LARGER_EMBEDDER, [texts(40, 14)]),
    Job(
        "rerank",
        partial(in_burnish, RERANKER, lambda model: model.rerank(QUERY, DOCUMENTS, verbose=False)),
        {"sentence-transformers": Peer(cross_encoder)},
    ),
    Job(
        "classify-texts",
        partial(in_burnish, CLASSIFIER, lambda model: model.classify(REVIEWS, verbose=False)),
        {"transformers": Peer(_CLASSIFY)},
        same_scores,
    ),
    Job(
        "tag",
        partial(in_burnish, TAGGER, lambda model: model.tag(NEWS, verbose=False)),
        {"transformers": Peer(_TAG)},
        same_entities,
    ),
]
