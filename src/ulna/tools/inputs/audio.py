"""Reading an audio file, and converting it to a model's waveform input."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ulna.errors import InputError, UnsupportedError
from ulna.ir.types import INT16, Array, DType, is_float, limits

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
DEFAULT_RATE = 16000
MIN_RATE, MAX_RATE = 1000, 768_000
# Float samples may overshoot 1 a little. Far beyond it, they were saved on an integer type's scale.
_MAX_AMPLITUDE = 8


class Audio(NamedTuple):
    """`samples` go from -1 to 1, with a column for each channel. `rate` is in hertz."""

    samples: Array
    rate: int


def read_audio(path: Path) -> Audio:
    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise UnsupportedError(f"reading {path} needs soundfile and libsndfile: {error}") from None
    try:
        with path.open("rb") as file:
            samples, rate = soundfile.read(file, always_2d=True)
    except (soundfile.SoundFileError, ValueError) as error:
        reason = getattr(error, "error_string", error)
        raise InputError(f"cannot read the audio file {path}: {reason}") from None
    if not len(samples) or not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(
            f"expected samples at {MIN_RATE} to {MAX_RATE} Hz in {path}, "
            f"but got {len(samples)} at {rate} Hz"
        )
    if not (peak := np.abs(samples).max()) <= _MAX_AMPLITUDE:
        raise InputError(f"expected samples from -1 to 1 in {path}, but they reach {peak:g}")
    return Audio(samples, rate)


def audio_as_input(
    sound: Audio, shape: Sequence[int | str], dtype: DType, rate: int
) -> tuple[Array, list[str]]:
    """The mono waveform at `rate`, and a description of each step that made it.

    If the length in `shape` is dynamic, the whole recording is used.
    """
    fixed = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size != 1]
    axes = fixed or [axis for axis, size in enumerate(shape) if size != 1][-1:]
    if len(axes) != 1 or not (is_float(dtype) or dtype == INT16):
        raise InputError(
            f"{dtype}{list(shape)} is not a waveform: expected floats or int16 along one axis; "
            "give a .npy file instead"
        )
    samples, steps = sound.samples.mean(1), []
    if sound.samples.shape[1] > 1:
        steps.append("mixed to mono")
    if sound.rate != rate:
        samples = _resampled(samples, max(round(len(samples) * rate / sound.rate), 1))
        steps.append(f"resampled from {sound.rate} to {rate} Hz")
    length = size if isinstance(size := shape[axes[0]], int) else len(samples)
    if length != len(samples):
        action = "cut" if length < len(samples) else "padded with silence"
        steps.append(f"{action} from {len(samples)} to {length} samples")
        samples = np.pad(samples[:length], (0, max(length - len(samples), 0)))
    if dtype == INT16:
        samples = np.rint(samples * 2**15).clip(*limits(INT16))
    steps.append("int16 samples" if dtype == INT16 else f"{dtype} from -1 to 1")
    sizes = [length if axis in axes else 1 for axis in range(len(shape))]
    return samples.astype(dtype).reshape(sizes), steps


def _resampled(samples: Array, length: int) -> Array:
    """Resample by FFT. Truncating the spectrum removes the frequencies that would alias."""
    return np.fft.irfft(np.fft.rfft(samples, norm="forward"), length, norm="forward")
