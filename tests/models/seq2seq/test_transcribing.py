"""`transcribe` and its command, against `transformers`."""

import io
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import soundfile
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import burnish as bn
from burnish._cli import main
from burnish.models._sound import Recording
from burnish.models._spoken_languages import CODES

from ..families.rows.seq2seq import WHISPER_SIZES
from ..pretrained import tiny

# A window lasts one second, and so has 51 times.
NAMES = (
    "endoftext startoftranscript en zh de translate transcribe startofprev nospeech notimestamps"
)
IDS = {name: 94 + i for i, name in enumerate(NAMES.split())}
ZERO = IDS["notimestamps"] + 1
RECIPE = {
    "decoder_start_token_id": IDS["startoftranscript"],
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), IDS["endoftext"]),
    "is_multilingual": True,
    "lang_to_id": {f"<|{code}|>": IDS[code] for code in ("en", "zh", "de")},
    "task_to_id": {task: IDS[task] for task in ("translate", "transcribe")},
    "no_timestamps_token_id": IDS["notimestamps"],
    "forced_decoder_ids": [[1, None], [2, IDS["transcribe"]]],
    "suppress_tokens": [3, *range(IDS["startoftranscript"], IDS["notimestamps"])],
    "begin_suppress_tokens": [5, IDS["endoftext"]],
    "max_initial_timestamp_index": 10,
    "max_new_tokens": 14,
}


def noise(seconds, seed):
    rng = np.random.default_rng(seed)
    loudness = rng.uniform(0, 0.3, round(seconds * 10)).repeat(1600) ** 2
    return (rng.normal(size=loudness.size) * loudness).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = WHISPER_SIZES | {"vocab_size": ZERO + 51, "max_source_positions": 50}
    sizes |= {key: value for key, value in RECIPE.items() if key in sizes and "supp" not in key}
    model = tiny.build("WhisperForConditionalGeneration", **sizes, tie_word_embeddings=False)
    # With flat scores, the times together would always outweigh each word.
    model.proj_out.weight.data *= 4
    # And with faint positions, one token would follow itself to the end.
    model.model.decoder.embed_positions.weight.data *= 20
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(RECIPE))
    letters = {letter: i for i, letter in enumerate(sorted(ByteLevel.alphabet())[:94])}
    special = [f"<|{name}|>" for name in IDS]
    tokenizer = transformers.WhisperTokenizer(letters, [], extra_special_tokens=special)
    extractor = transformers.WhisperFeatureExtractor(32, chunk_length=1)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    return bn.models.load(folder)


def assert_as_transformers(transcript, source, samples, timestamps=True, **options):
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    processor = transformers.WhisperProcessor.from_pretrained(source)
    is_long = len(samples) > processor.feature_extractor.n_samples
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor(samples, sampling_rate=16000, return_tensors="pt", **whole).input_features
    found = theirs.generate(features, return_timestamps=timestamps, return_segments=True, **options)
    end, zero = theirs.config.eos_token_id, theirs.generation_config.no_timestamps_token_id + 1
    segments = [each for each in found["segments"][0] if (each["tokens"] < end).any()]
    words = [[token for token in each["tokens"].tolist() if token < end] for each in segments]
    assert [[t for t in each.tokens if t < end] for each in transcript.segments] == words
    assert transcript.text == processor.decode([t for each in words for t in each]).strip()
    if timestamps:
        times = [(float(each["start"]), float(each["end"])) for each in segments]
        assert np.allclose([(each.start, each.end) for each in transcript.segments], times)
        assert all(each.tokens[0] >= zero for each in transcript.segments)
    if "language" not in options:
        (token,) = theirs.detect_language(
            features, num_segment_frames=2 * theirs.config.max_source_positions
        )
        assert processor.decode(token, skip_special_tokens=False) == f"<|{transcript.language}|>"


@pytest.mark.parametrize(
    "options", [{}, {"task": "translate"}, {"language": "German", "num_beams": 3}], ids=str
)
def test_a_batch_of_recordings_gives_the_segments_of_each(ours, folder, options):
    recordings = [noise(2.5, 0), noise(1, 1), noise(1.7, 2)]
    transcripts = ours.transcribe(recordings, **options)
    assert sum(each.tokens[-1] >= ZERO for each in transcripts[0].segments) > 3
    for transcript, samples in zip(transcripts, recordings, strict=True):
        assert_as_transformers(transcript, folder, samples, **options)


def test_a_short_recording_needs_no_times_on_each_device(folder, device):
    transcript = bn.models.load(folder, device=device).transcribe(noise(1, 3), timestamps=False)
    assert transcript.text
    assert_as_transformers(transcript, folder, noise(1, 3), timestamps=False)


def test_a_saved_model_keeps_its_recipe_and_may_state_a_language(ours, tmp_path):
    bn.models.save(tmp_path, ours)
    samples = noise(1, 4)
    assert bn.models.load(tmp_path).transcribe(samples) == ours.transcribe(samples)
    wanted = ours.transcribe(samples, language="zh", task="translate")
    forced = {"forced_decoder_ids": [[1, IDS["zh"]], [2, IDS["translate"]]]}
    for stated in ({"language": "chinese", "task": "translate"}, forced):
        (tmp_path / "generation_config.json").write_text(json.dumps(RECIPE | stated))
        assert bn.models.load(tmp_path).transcribe(samples) == wanted
    (tmp_path / "generation_config.json").write_text(json.dumps({"no_speech_threshold": 0.6}))
    with pytest.raises(bn.FormatError, match="no_speech_threshold"):
        bn.models.load(tmp_path).transcribe(samples)


def test_the_tokenizer_marks_a_text_as_in_transformers(folder, tmp_path):
    options = {"language": "german", "task": "translate"}
    theirs = transformers.WhisperTokenizer.from_pretrained(folder, **options)
    theirs.save_pretrained(tmp_path)
    assert bn.models.Tokenizer.from_folder(tmp_path).encode("ab") == theirs("ab").input_ids


def test_each_language_has_its_names():
    assert TO_LANGUAGE_CODE.items() <= CODES.items()


def test_bad_input_is_named(ours, tmp_path):
    samples = noise(1, 0)
    assert ours.transcribe([]) == []
    for options, error, words in [
        ({"language": "French"}, bn.ArgumentError, "no language 'French'; pass one of de, en, zh"),
        ({"task": "sing"}, bn.ArgumentError, "task must be"),
        ({"sample_rate": 44}, bn.ArgumentError, "in hertz"),
        ({"sample_rate": 8000, "timestamps": False}, bn.ShapeError, "needs timestamps=True"),
    ]:
        with pytest.raises(error, match=words):
            ours.transcribe(samples, **options)
    with pytest.raises(bn.FileError, match=r"recording 1: cannot read .*absent"):
        ours.transcribe([samples, tmp_path / "absent.wav"])
    with pytest.raises(bn.ArgumentError, match="call transcribe"):
        ours.generate([1, 2])
    with pytest.raises(bn.ArgumentError, match="such as Whisper, got Linear"):
        bn.models.transcribe(bn.nn.Linear(1, 1), samples)
    with pytest.raises(bn.ShapeError, match="log_mel"):
        ours(samples[None], [[1]])


def test_the_command_writes_each_format(ours, folder, tmp_path, capsys, monkeypatch):
    soundfile.write(path := str(tmp_path / "a.flac"), noise(2.5, 0), 16000)
    segments = ours.transcribe(path).segments
    monkeypatch.setattr(bn.models, "load", lambda name, device: ours)

    def run(*arguments, status=0):
        assert main(["transcribe", str(folder), *arguments]) == status
        return capsys.readouterr()

    assert run(path).out.splitlines() == [each.text for each in segments]
    cues = re.findall(
        r"(\d+)\n00:00:(\d\d),(\d{3}) --> .*\n(.*)\n\n", run(path, "--format=srt").out
    )
    found = [(int(n), float(f"{whole}.{part}"), text) for n, whole, part, text in cues]
    assert found == [(n, each.start, each.text) for n, each in enumerate(segments, 1)]
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "a.flac").read_bytes()))
    )
    assert run("-", "--format=vtt").out.startswith(
        f"WEBVTT\n\n00:00:{segments[0].start:06.3f} --> "
    )

    out, err = run(str(tmp_path / "absent.wav"), path, "--format=json", status=1)
    assert "absent.wav" in err and json.loads(out)["segments"] == [vars(each) for each in segments]
    assert "one recording" in run(path, path, "--format=srt", status=1).err


@pytest.mark.slow
def test_a_published_model_hears_synthesised_speech(tmp_path):
    name, path = "openai/whisper-tiny", tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-w", path, "Good morning, everyone."], check=True)
    transcript = bn.models.load(name).transcribe(path)
    assert transcript.language == "en" and "morning" in transcript.text
    with torch.no_grad():
        assert_as_transformers(transcript, name, Recording("test", path, 16000).read())


def test_paths_in_a_column_or_an_iterator_and_open_files(ours, folder, tmp_path):
    samples, path = noise(1, 0), tmp_path / "a.wav"
    soundfile.write(path, samples, 16000, "FLOAT")
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    expected = extractor(samples, sampling_rate=16000, return_tensors="np").input_features
    one = ours.transcribe(samples)
    columns = [pd.Series([path], index=[3]), np.array([str(path)]), pa.array([str(path)])]
    for several in (*columns, tmp_path.glob("*.wav")):
        assert ours.transcribe(several) == [one]
    with path.open("rb") as file:
        assert ours.transcribe(file) == ours.transcribe(pd.Series(samples)) == one
    tiny.assert_close(ours.log_mel(tmp_path.glob("*.wav")), expected)
