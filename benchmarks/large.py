"""Time large float models: batched text embedding, ViT-B/16, speech synthesis and detection."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from benchmarks import common, models, networks
from benchmarks.catalog import Entry
from ulna.files import replacing
from ulna.runtime.sources import local_path

GROUP = "large"
# Phoneme ids from the voice's table, each followed by the padding id that Piper inserts.
PHONEMES = [code for n in range(50) for code in (14 + 7 * n % 25, 0)]


class LargeModel(NamedTuple):
    """`source` is an `hf://` address, or a function that builds the model."""

    file: str
    source: str | Callable[[], onnx.ModelProto]
    inputs: Sequence[Mapping[str, Any]]

    def provide(self, path: Path) -> None:
        with replacing(path) as file:
            if isinstance(self.source, str):
                with local_path(self.source).open("rb") as download:
                    shutil.copyfileobj(download, file)
            else:
                file.write(self.source().SerializeToString())


def tensor(shape: Sequence[int], dtype: str, fill: Any) -> dict[str, Any]:
    return {"shape": shape, "dtype": dtype, "fill": fill}


LARGE_MODELS = (
    LargeModel(
        "minilm_l6_32x256.onnx",
        "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
        [tensor((32, 256), "int64", fill) for fill in ("tokens", 1, 0)],
    ),
    LargeModel(
        "vit_b16_224.onnx",
        networks.vision_transformer,
        [tensor((1, 3, 224, 224), "float32", "noise")],
    ),
    LargeModel(
        "piper_ljspeech_medium.onnx",
        "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        [
            tensor((1, len(PHONEMES)), "int64", PHONEMES),
            tensor((1,), "int64", len(PHONEMES)),
            # With both noise scales at zero, the output is deterministic.
            tensor((3,), "float32", (0, 1, 0)),
        ],
    ),
    LargeModel(
        "detector_3x3_640.onnx", networks.detector, [tensor((1, 3, 640, 640), "float32", "noise")]
    ),
)


def entries(folder: Path, only: Sequence[str]) -> Iterator[Entry]:
    """Each chosen model, which is made or downloaded if `folder` lacks it."""
    folder.mkdir(parents=True, exist_ok=True)
    for model in LARGE_MODELS:
        if any(fnmatch(name, glob) for glob in only or "*" for name in (model.file, GROUP)):
            if not (path := folder / model.file).exists():
                model.provide(path)
            yield Entry(path, GROUP, "fp32", model.inputs, folder)


def main(argv: Sequence[str] | None = None) -> int:
    parser = common.parser_for(__doc__, reads_catalog=False)
    parser.add_argument("folder", type=Path, help="where the models are kept: about 550 MB")
    parser.add_argument("--seconds", type=float, default=2, help="for each engine and model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args(argv)
    common.limit_peers(arguments)
    results = models.measure_all(entries(arguments.folder, arguments.only), arguments)
    return models.summarize(results, arguments)


if __name__ == "__main__":
    sys.exit(main())
