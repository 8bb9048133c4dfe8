"""Models in int8, beside the same checkpoints in the peers' int8."""

import difflib
import functools
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jobs import images, seq2seq, texts
from jobs.converted import converted
from jobs.job import Job, Peer
from timing import Mismatch

EMBEDDERS = {
    "minilm": texts.EMBEDDER,
    "e5": "intfloat/e5-small-v2",
    "mpnet": texts.LARGER_EMBEDDER,
}
# The least mean cosine with float32, share of a transcript's words, and share of the images
# whose top class in float32 is among the first five.
LEAST_COSINE, LEAST_WORDS, LEAST_CLASSES = 0.995, 0.9, 0.95
CROPS = 64

Call = Callable[[], Any]


def _load(name: str, scheme: str | None) -> Any:
    import burnish as bn

    model = bn.models.load(name)
    return bn.quantize(model, scheme) if scheme else model


def _agreement(measure: str, ours: float, theirs: float, least: float) -> str:
    if not ours >= least:
        raise Mismatch(f"expected {least} of {measure}, got {ours:.4f}")
    return f"{measure}: {ours:.4f}, and the peer {theirs:.4f}"


def _embedding(job: str, name: str, calls: list[list[str]]) -> Job:
    def side(embed: Callable[[list[str]], Any]) -> Call:
        return lambda: np.concatenate([embed(items) for items in calls])

    def ours(scheme: str | None) -> Call:
        model = _load(name, scheme)
        return side(lambda items: model.embed(items, verbose=False).numpy())

    def theirs(runtime: Callable[[str], Any], kind: str, file: str) -> Call:
        return side(texts.exported_embedder(name, runtime(str(converted(kind, name) / file))))

    exact = functools.cache(lambda: ours(None)())

    def compare(*answers: Any) -> str:
        a, b = (float((each * exact()).sum(1).mean()) for each in answers)
        return _agreement("mean cosine with float32", a, b, LEAST_COSINE)

    peers = {
        "ONNX Runtime": Peer(partial(theirs, texts.onnx_runtime, "onnxruntime", "model.onnx"), 1.2),
        "OpenVINO": Peer(partial(theirs, texts.openvino, "openvino", "model.xml"), 1.2),
    }
    return Job(job, partial(ours, "int8"), peers, compare)


def _transcribing(job: str, name: str, text: str) -> Job:
    """Both sides decode greedily, with times, in a given language, and each window by itself."""

    def ours(scheme: str | None) -> Call:
        model, samples = _load(name, scheme), seq2seq.speech(text)
        return lambda: model.transcribe(samples, language="en", num_beams=1, verbose=False).text

    def theirs() -> Call:
        from faster_whisper import WhisperModel

        folder, samples = str(converted("ctranslate2", name)), seq2seq.speech(text)
        threads = int(os.environ.get("BURNISH_NUM_THREADS") or len(os.sched_getaffinity(0)))
        model = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=threads)
        options = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
        return lambda: "".join(x.text for x in model.transcribe(samples, "en", **options)[0])

    def compare(*answers: str) -> str:
        exact = ours(None)().split()
        a, b = (difflib.SequenceMatcher(None, exact, x.split(), False).ratio() for x in answers)
        return _agreement("words as in float32", a, b, LEAST_WORDS)

    return Job(job, partial(ours, "int8"), {"faster-whisper": Peer(theirs, 1.2)}, compare)


def crops(count: int) -> list[Any]:
    """Return squares of many sizes from two photographs, a lot of which show nothing clearly."""
    from PIL import Image

    draw, photos = np.random.default_rng(0), [Image.open(path) for path in images.photographs(2)]
    corners = [
        (side, *draw.integers((640 - side, 427 - side))) for side in draw.integers(200, 420, count)
    ]
    return [photos[i % 2].crop((x, y, x + s, y + s)) for i, (s, x, y) in enumerate(corners)]


def _classifying(job: str, name: str) -> Job:
    """The images are prepared beforehand, so that only the network is timed."""

    def side(scheme: str | None) -> Call:
        import burnish as bn

        model = _load(name, scheme)
        batches, run = (
            bn.split(model.preprocess(crops(CROPS)), CROPS // images.BATCH),
            bn.jit(model),
        )
        return lambda: np.concatenate([run(batch).numpy() for batch in batches])

    def compare(ours: Any, exact: Any) -> str:
        ranks = (~(ours <= np.take_along_axis(ours, exact.argmax(1)[:, None], 1))).sum(1)
        if not (share := (ranks < 5).mean()) >= LEAST_CLASSES:
            raise Mismatch(f"only {share:.0%} of the images keep their class among the first five")
        return f"the same top class: {(ranks == 0).mean():.1%}; among the first five: {share:.1%}"

    return Job(job, partial(side, "int8"), {"float32": Peer(partial(side, None), 1)}, compare)


_WORK = {"sentences": [texts.texts(256, 14)], "queries": [[text] for text in texts.texts(60, 7)]}
JOBS = [
    *(
        _embedding(f"int8-{model}-{work}", name, calls)
        for model, name in EMBEDDERS.items()
        for work, calls in _WORK.items()
    ),
    _embedding("int8-minilm-passages", texts.EMBEDDER, [texts.texts(48, 80)]),
    _transcribing("int8-whisper-tiny-long", "openai/whisper-tiny", seq2seq.ARTICLE),
    _transcribing("int8-whisper-base-short", "openai/whisper-base", seq2seq.SENTENCES[0]),
    _classifying("int8-resnet-18", images.MODELS["classify-resnet-18"]),
    _classifying("int8-resnet-50", images.MODELS["classify-resnet-50"]),
]
