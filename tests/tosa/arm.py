"""Arm's own TOSA programs."""

import functools
import os
import subprocess

import numpy as np

from tests.support.resources import tosa_environment
from ulna.backends.tosa.worker import Worker


def python():
    return tosa_environment("tosa-tools") / "bin" / "python"


@functools.cache
def packaged(name):
    """A file that tosa-tools carries. Its programs start sooner than their Python wrappers."""
    (path,) = tosa_environment("tosa-tools").glob(f"lib/*/site-packages/tosa_tools/bin/{name}")
    return path


def call(*command, check=True):
    environment = {**os.environ, "TOSA_MODEL_NO_BACKTRACE": "1", "OMP_NUM_THREADS": "1"}
    environment["PATH"] = f"{python().parent}{os.pathsep}{environment['PATH']}"
    environment.pop("PYTHONPATH", None)  # tosa-tools has a package named `tests` too.
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if check and done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stdout[-500:]} {done.stderr[:1500]}")
    return done


def validate(path, metadata):
    """Hold a file to the profiles and extensions that it is said to need, at level 8K."""
    text = path.with_suffix(".mlir")
    call(packaged("tosa-translate"), "--deserialize", path, "-o", text)
    target = " ".join(f"{name}={','.join(metadata[name])}" for name in ("profiles", "extensions"))
    options = (f"--tosa-attach-target={target}", "--tosa-validate=strict-op-spec-alignment")
    call(packaged("tosa-opt"), *options, text, "-o", os.devnull)


@functools.cache
def _worker():
    return Worker(str(python()))


def run_reference_model(path, arrays, like):
    """The outputs of a file, with the dtypes and shapes of those in `like`."""
    outputs = _worker().run(path.read_bytes(), [array.tobytes() for array in arrays])
    return [np.frombuffer(b, x.dtype).reshape(x.shape) for b, x in zip(outputs, like, strict=True)]


def convert(source, target):
    converter = tosa_environment("tosa-converter-for-tflite") / "bin" / "tosa-converter-for-tflite"
    call(converter, source, "--bytecode", "-o", target.with_suffix(".mlirbc"))
    call(packaged("tosa-translate"), "--serialize", target.with_suffix(".mlirbc"), "-o", target)


def vela(path):
    """What Vela reports when it compiles a file for an Ethos-U85."""
    program = tosa_environment("ethos-u-vela") / "bin" / "vela"
    options = ("--accelerator-config", "ethos-u85-256", "--output-dir", path.parent)
    return call(program, path, *options).stdout
