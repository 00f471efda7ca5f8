import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support.command import SHAPES, save_identity
from tests.support.resources import model_path, sample_path


def tone(hertz, rate):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate // 10) / rate)


def save_wav(*channels, rate=16000, width=2):
    codes = np.rint(np.stack(channels, 1) * 2 ** (8 * width - 1)).astype("<i4") + 128 * (width == 1)
    with wave.open("sound.wav", "wb") as file:
        file.setparams((len(channels), width, rate, 0, "NONE", ""))
        file.writeframes(codes[..., None].view(np.uint8)[..., :width].tobytes())


@pytest.fixture
def heard(ulna_command):
    """The array that an input of this shape gets from sound.wav, and the note about it."""

    def run(shape, *flags, dtype="float32", file="sound.wav"):
        model = save_identity("m.onnx", shape, dtype)
        done = ulna_command("run", model, file, "-o", "out.npz", "--json", *flags)
        return np.load("out.npz")["y"], done.json["inputs"]["x"]

    return run


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_samples_of_any_width_read_the_same(heard, width):
    save_wav(tone(440, 16000), width=width)
    samples, _ = heard(["batch", "length"])
    np.testing.assert_allclose(samples, [tone(440, 16000)], atol=max(256.0**-width, 1e-7))


@pytest.mark.parametrize(
    ("file", "container", "samples"),
    [
        ("a.wav", "WAV", "FLOAT"),
        ("a.wav", "WAV", "DOUBLE"),
        ("a.WAV", "WAVEX", "PCM_24"),
        ("a.wav", "WAVEX", "FLOAT"),
        ("a.wav", "RF64", "PCM_24"),
        ("a.flac", "FLAC", "PCM_24"),
    ],
)
def test_float_and_extensible_wav_and_flac_read_the_same(heard, file, container, samples):
    soundfile.write(file, tone(440, 16000), 16000, samples, format=container)
    np.testing.assert_allclose(heard(["length"], file=file)[0], tone(440, 16000), atol=2e-7)


@pytest.mark.parametrize("scale", [2**15, np.nan])
def test_floats_on_another_scale_get_a_message(ulna_command, scale):
    soundfile.write("a.wav", tone(440, 16000) * scale, 16000, "FLOAT")
    done = ulna_command("run", save_identity("m.onnx", ["length"]), "a.wav", status=2)
    assert "from -1 to 1" in done.err


def test_it_is_mixed_and_resampled_without_aliasing(heard):
    save_wav(tone(440, 44100), tone(12000, 44100), rate=44100)
    samples, note = heard(["length"])
    np.testing.assert_allclose(samples, tone(440, 16000) / 2, atol=1e-4)
    assert "mixed to mono, resampled from 44100 to 16000 Hz" in note
    assert heard(["length"], "--rate", 44100)[0].shape == (4410,)


def test_a_fixed_length_cuts_or_pads(heard):
    save_wav(tone(440, 16000))
    samples, note = heard(["batch", 100, 1], dtype="int16")
    np.testing.assert_array_equal(samples[0, :, 0], np.rint(tone(440, 16000)[:100] * 2**15))
    assert "cut from 1600 to 100 samples" in note
    samples, note = heard([2000])
    assert samples[:1600].any() and not samples[1600:].any() and "silence" in note


def test_a_mistake_gets_a_message(ulna_command):
    save_wav(tone(440, 16000))
    assert "waveform" in ulna_command("run", SHAPES, "sound.wav", status=2).err
    model, whole = save_identity("m.onnx", ["length"]), Path("sound.wav").read_bytes()
    for damaged in (b"", b"not a recording", whole[:30], whole[:44]):
        Path("sound.wav").write_bytes(damaged)
        assert "sound.wav" in ulna_command("run", model, "sound.wav", status=2).err


def test_yamnet_hears_speech(ulna_command):
    done = ulna_command("run", model_path("yamnet.tflite"), sample_path("yes_1000ms.wav"), "--json")
    assert done.json["outputs"][0]["top"][0][0]["label"] == "Speech"
