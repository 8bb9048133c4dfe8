"""Reading sound as users have it, and its spectrogram."""

import io
import wave

import av
import numpy as np
import pytest
import soundfile
import transformers

import burnish as bn
from burnish.models._sound import Recording

from ..pretrained import tiny


def chord(rate, seconds=1):
    """Return a sound that fades in and out, so that its value is known at any rate."""
    t = np.arange(rate * seconds) / rate
    tones = sum(np.sin(2 * np.pi * hertz * t) for hertz in (220, 700, 1900))
    return (0.2 * tones * np.sin(np.pi * t / seconds) ** 2).astype(np.float32)


def read(audio, rate=None):
    return Recording("transcribe", audio, 16000, rate).read()


def assert_is_chord(samples, share):
    """A codec may add silence at the end."""
    clean = chord(16000)
    assert 16000 <= len(samples) < 17600
    assert np.linalg.norm(samples[:16000] - clean) <= share * np.linalg.norm(clean)


def encode(target, codec, rate, form=None):
    with av.open(target, "w", form) as container:
        stream = container.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([chord(rate)] * 2), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_16", 16000, 1),
        ("a.wav", "PCM_24", 44100, 2),
        ("a.wav", "FLOAT", 8000, 6),
        ("a.wav", "PCM_32", 96000, 10),
        ("né b.flac", "PCM_16", 48000, 2),
        ("a.aiff", "PCM_16", 22050, 1),
    ],
)
def test_any_rate_and_channels_give_their_mean(tmp_path, name, subtype, rate, channels):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    soundfile.write(path := tmp_path / name, chord(rate)[:, None] * gains, rate, subtype)
    # The resampler's passband is flat to a thousandth.
    assert_is_chord(read(path), 1e-3)
    assert np.array_equal(read(path.read_bytes()), read(str(path)))


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [("a.mp3", "mp3", 44100), ("a.m4a", "aac", 44100), ("a.ogg", "libopus", 48000)],
)
def test_lossy_files_are_read_whatever_their_name(tmp_path, name, codec, rate):
    encode(path := tmp_path / name, codec, rate)
    # A wrong gain, or a shift by one sample, would be off by more than a third.
    assert_is_chord(read(path.rename(tmp_path / "recording.wav")), 0.1)


def test_a_file_may_change_its_rate_midway():
    parts = [io.BytesIO(), io.BytesIO()]
    for part, rate in zip(parts, (44100, 22050), strict=True):
        encode(part, "aac", rate, "adts")
    assert 32000 <= len(read(b"".join(part.getvalue() for part in parts))) < 36000


def test_samples_come_in_any_layout_and_dtype():
    clean, fast = chord(16000), chord(44100)
    for audio in (clean.tolist(), bn.asarray(clean), clean.astype(float)[:, None]):
        assert np.array_equal(read(audio), clean)
    assert_is_chord(read((clean * 2**15).astype(np.int16)), 1e-3)
    assert_is_chord(read(np.round(clean * 128 + 128).astype(np.uint8)), 2e-2)
    for stereo in (np.stack([fast * 0.5, fast * 1.5]), np.stack([fast, fast], 1)):
        assert_is_chord(read(stereo, 44100), 1e-3)


def test_what_is_no_sound_is_named(tmp_path):
    with wave.open(str(tmp_path / "header.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), 16000, "FLOAT")
    soundfile.write(tmp_path / "a.wav", chord(16000), 16000)
    encode(tmp_path / "whole.m4a", "aac", 44100)
    files = {"empty.mp3": b"", "text.wav": b"no sound here\n" * 9, "image.pgm": b"P5 1 1 255 x"}
    files["cut.m4a"] = (tmp_path / "whole.m4a").read_bytes()[:2000]
    files["list.ffconcat"] = b"ffconcat version 1.0\nfile a.wav\n"
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for name in (*files, "header.wav", "nan.wav"):
        with pytest.raises(bn.FormatError, match=f"cannot read .*{name} as sound"):
            read(tmp_path / name)
    for path in (tmp_path / "absent.wav", tmp_path):
        with pytest.raises(bn.FileError, match="cannot read"):
            read(path)
    with pytest.raises(bn.ArgumentError, match="states its own rate"):
        read(tmp_path / "a.wav", 16000)


@pytest.mark.parametrize(
    ("audio", "error", "words"),
    [
        (np.zeros(0), bn.ShapeError, "not empty"),
        (np.zeros((80, 3000)), bn.ShapeError, r"\(80, 3000\)"),
        ([[0.0], [0.0, 0.0]], bn.ShapeError, "ragged"),
        (np.arange(9), bn.DTypeError, "int64"),
        (np.array([0, np.nan]), bn.ArgumentError, "nan"),
        (np.array([9000.0]), bn.ArgumentError, "scale them"),
        ({"array": [0.0]}, TypeError, "dict"),
    ],
)
def test_what_are_no_samples_is_named(audio, error, words):
    with pytest.raises(error, match=words):
        read(audio)


@pytest.mark.parametrize("bands", [80, 128])
def test_spectrograms_are_those_of_transformers(bands):
    sizes = {"vocab_size": 9, "d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
    model = bn.models.Whisper({"num_mel_bins": bands, **sizes})
    noise = np.random.default_rng(0).normal(0, 0.1, 480_000).astype(np.float32)
    recordings = [noise, noise[:79_999], noise[:1], 0 * noise[:9]]
    extract = transformers.WhisperFeatureExtractor(bands)
    wanted = extract(recordings, sampling_rate=16000, return_tensors="np").input_features
    # A logarithm magnifies the rounding of the weakest bands.
    tiny.assert_close(model.log_mel(recordings), wanted, 1e-4)
    with pytest.raises(bn.ShapeError, match=r"at most 30 seconds, got 60\.00; split it"):
        model.log_mel(np.tile(noise, 2))


def test_mp3_files_that_were_joined_with_their_tags_are_read_whole(tmp_path):
    path, tone = tmp_path / "a.mp3", np.sin(np.arange(32000) / 5) / 2
    soundfile.write(path, tone, 16000)
    title = b"TIT2\0\0\0\2\0\0\0a"
    tagged = b"ID3\4\0\0\0\0\0" + bytes([len(title)]) + title + path.read_bytes()
    samples = Recording("transcribe", tagged * 2, 16000).read()
    # The encoder's padding stays at the joint.
    assert 2 * len(tone) <= len(samples) < 2 * len(tone) + 4000
    assert np.square(samples).sum() == pytest.approx(2 * np.square(tone).sum(), rel=0.05)
