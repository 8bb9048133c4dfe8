"""Transcriptions, against `transformers`."""

import io
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers

import burnish as bn
from models.pretrained import tiny
from models.seq2seq.test_transcribing import IDS, assert_as_transformers, folder, noise  # noqa: F401

from .common import assert_refused, post, refusal, serving

SAMPLES = noise(2.5, 0)


def sound(samples, form="WAV", subtype="FLOAT"):
    soundfile.write(file := io.BytesIO(), samples, 16000, subtype, format=form)
    return file.getvalue()


@pytest.fixture(scope="module")
def whisper(folder):  # noqa: F811
    return bn.models.load(folder)


@pytest.fixture(scope="module")
def server(whisper):
    with serving(whisper, max_body_bytes=2**18, max_wait_ms=5) as server:
        yield server


@pytest.fixture
def transcribe(server):
    return partial(server.api.audio.transcriptions.create, model="model", file=sound(SAMPLES))


def test_each_format(transcribe, folder):  # noqa: F811
    verbose = transcribe(response_format="verbose_json", language="de", temperature=0)
    assert_as_transformers(verbose, folder, SAMPLES, language="de")
    assert (verbose.language, verbose.duration) == ("german", 2.5)
    german = partial(transcribe, language="de", timestamp_granularities=["segment"])
    assert german().text == verbose.text
    assert german(response_format="text") == verbose.text + "\n"
    first, count = verbose.segments[0], len(verbose.segments)
    times = f"00:00:{first.start:06.3f} --> 00:00:{first.end:06.3f}"
    srt, vtt = german(response_format="srt"), german(response_format="vtt")
    assert srt.startswith(f"1\n{times.replace('.', ',')}\n{first.text}\n\n2\n")
    assert vtt.startswith(f"WEBVTT\n\n{times}\n") and vtt.count(" --> ") == count
    *deltas, done = german(stream=True)
    assert len(deltas) > 2 and "".join(x.delta for x in deltas) == done.text == verbose.text


def test_the_scores_of_a_window(transcribe, folder):  # noqa: F811
    short = SAMPLES[:16000]
    answer = transcribe(file=sound(short), response_format="verbose_json", language="en")
    segments = [each for each in answer.segments if each.seek == 0]
    reply = [token for each in segments for token in each.tokens]
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    logits = tiny.outputs(
        transformers.WhisperForConditionalGeneration.from_pretrained(folder),
        processor(short, sampling_rate=16000, return_tensors="np").input_features,
        decoder_input_ids=[[IDS["startoftranscript"], IDS["en"], IDS["transcribe"], *reply]],
    ).logits[0]
    logprobs = torch.log_softmax(logits, -1).numpy()
    text = processor.decode([token for token in reply if token < IDS["endoftext"]]).encode()
    expected = (
        logprobs[2 + np.arange(len(reply)), reply].mean(),
        np.exp(logprobs[0, IDS["nospeech"]]),
    )
    assert (segments[0].avg_logprob, segments[0].no_speech_prob) == pytest.approx(expected, 1e-3)
    assert segments[0].compression_ratio == len(text) / len(zlib.compress(text))


def test_recordings_that_come_together_get_their_own_texts(server, transcribe, whisper):
    cases = [(noise(1 + i / 2, i), (None, "de", "zh")[i % 3]) for i in range(6)]

    def ask(case):
        return transcribe(file=sound(case[0]), language=case[1] or openai.omit).text

    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(ask, cases))
    assert texts == [whisper.transcribe(x, language=code).text for x, code in cases]
    translated = server.api.audio.translations.create(model="model", file=sound(SAMPLES))
    assert translated.text == whisper.transcribe(SAMPLES, task="translate").text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt", "Names"),
        ("temperature", 0.5),
        ("timestamp_granularities", ["word"]),
        ("include", ["logprobs"]),
        ("response_format", "diarized_json"),
    ],
)
def test_an_unimplemented_parameter_is_named(transcribe, name, value):
    with refusal(name, param=name):
        transcribe(**{name: value})


def test_bad_uploads(server, transcribe, tmp_path):
    with refusal("cannot read the bytes as sound"):
        transcribe(file=b"no sound")
    with refusal("no language 'xx'"):
        transcribe(language="xx")
    with refusal("limit of 66 seconds", openai.APIStatusError, param="file"):
        transcribe(file=sound(np.zeros(16000 * 70), "FLAC", "PCM_16"))
    assert_refused(post(server, "audio/transcriptions", {}), 400, "multipart/form-data")

    def form(body):
        headers = {"Content-Type": "multipart/form-data; boundary=x"}
        return server.send("POST", "/v1/audio/transcriptions", body.encode(), headers)

    (path := tmp_path / "own.wav").write_bytes(sound(SAMPLES))
    part = f'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n{path}\r\n'
    assert_refused(form(f"{part}--x--\r\n"), 400, "an uploaded file", "file")
    assert_refused(form(f"{part * 2}--x--\r\n"), 400, "twice", "file")
    assert_refused(form(f"{part * 65}--x--\r\n"), 400, "at most 64 parts")
    assert_refused(form(part), 400, "last boundary")
    assert_refused(form("nonsense"), 400, "not valid")
    with refusal("as sound"):
        transcribe(file=(str(path), f"ffconcat version 1.0\nfile '{path}'\n".encode()))
