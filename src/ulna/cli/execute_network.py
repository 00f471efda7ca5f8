"""`ulna execute-network`."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from ulna.cli.console import EXIT_FAILURE, show
from ulna.cli.declarations import Option
from ulna.cli.parameters import option
from ulna.errors import InputError

_SHAPES = "shapes are always inferred"
_GPU = "it is for Arm NN's OpenCL backend"
_EXTERNAL = "there is no external profiler; see `ulna profile`"
_TYPES = "the model says what its format and types are"
_MEMORY = "Ulna decides how memory is shared"
# Flags that are accepted and do nothing, and why. Those that end in "=" take a value.
_IGNORED_FLAGS = {
    "--infer-output-shape": _SHAPES,
    "--allow-expanded-dims": _SHAPES,
    "--parse-unsupported": "an unsupported operator is always an error",
    "--enable-fast-math": "the fastest kernels that keep the precision are always used",
    "--tflite-executor -T=": "Ulna reads TFLite files itself; -A compares with LiteRT",
    "--dynamic-backends-path -b=": "plug-in backends are Python packages",
    "--thread-pool-size -P=": "iterations run one after another; see --number-of-threads",
    "--concurrent -n": "iterations run one after another; see --number-of-threads",
    "--reuse-buffers -R": _MEMORY,
    "--import-inputs-if-aligned": _MEMORY,
    "--save-cached-network": "compiled code is always cached; see ULNA_CACHE_DIR",
    "--cached-network-filepath=": "compiled code is always cached; see ULNA_CACHE_DIR",
    "--tuning-level=": _GPU,
    "--tuning-path=": _GPU,
    "--MLGOTuningFilePath=": _GPU,
    "--enable-external-profiling -a": _EXTERNAL,
    "--timeline-profiling": _EXTERNAL,
    "--file-only-external-profiling -g": _EXTERNAL,
    "--outgoing-capture-file -j=": _EXTERNAL,
    "--incoming-capture-file -k=": _EXTERNAL,
    "--counter-capture-period -u=": _EXTERNAL,
    "--file-format=": _EXTERNAL,
    "--model-format -f=": _TYPES,
    "--input-type -y=": _TYPES,
    "--output-type -z=": _TYPES,
}


def _field(number: int, flags: str, why: str) -> tuple[str, Any, Any]:
    declared = option("Ignored", *flags.rstrip("=").split(), help=f"Ignored: {why}.")
    kind: Any = str | None if flags.endswith("=") else bool
    return f"ignored_{number}", Annotated[kind, declared], None if flags.endswith("=") else False


_Ignored: Any = dataclasses.make_dataclass(
    "_Ignored", [_field(n, *item) for n, item in enumerate(_IGNORED_FLAGS.items())]
)


def _option(flags: str, help: str, metavar: str | None = None) -> Any:
    return Option(*flags.split(), help=help, metavar=metavar)


def _items(given: Iterable[str] | None) -> list[str]:
    return [item.strip() for text in given or () for item in text.split(",") if item.strip()]


def _shapes(text: str) -> list[tuple[int, ...]]:
    shapes = [_items([part]) for part in text.replace(";", ":").split(":") if part.strip()]
    if not all(size.isdecimal() and len(size) < 12 for shape in shapes for size in shape):
        raise InputError(f"-s: expected shapes such as 1,2,3:4,5, but got {text!r}")
    return [tuple(map(int, shape)) for shape in shapes]


Names = list[str] | None


def execute_network(
    ignored: _Ignored,
    model: Annotated[Path, _option("--model-path -m", "A .armnn, .tflite or .onnx file.", "FILE")],
    compute: Annotated[
        list[str], _option("--compute -c", "Backends, in order of preference.", "CpuAcc,CpuRef")
    ],
    inputs: Annotated[Names, _option("--input-name -i", "The inputs' order.", "NAMES")] = None,
    outputs: Annotated[Names, _option("--output-name -o", "Tensors to return.", "NAMES")] = None,
    data: Annotated[
        Names, _option("--input-tensor-data -d", "Text or .npy. Default: zeros.", "FILES")
    ] = None,
    shapes: Annotated[
        str, _option("--input-tensor-shape -s", "One for each input.", "1,2:3,4")
    ] = "",
    files: Annotated[Names, _option("--write-outputs-to-file -w", "Text or .npy.", "FILES")] = None,
    iterations: Annotated[int, _option("--iterations -I", "How many runs. Default: 1.", "N")] = 1,
    threads: Annotated[int, _option("--number-of-threads", "Default: every core.", "N")] = 0,
    subgraph: Annotated[int, _option("--subgraph-number -x", "Must be 0.", "N")] = 0,
    quiet: Annotated[bool, _option("--do-not-print-output -N", "Print no outputs.")] = False,
    quantizes: Annotated[bool, _option("--quantize-input -q", "Quantize the input files.")] = False,
    dequantizes: Annotated[
        bool, _option("--dequantize-output -l", "Dequantize the outputs.")
    ] = False,
    half: Annotated[bool, _option("--fp16-turbo-mode", "Compute in float16.")] = False,
    brain: Annotated[bool, _option("--bf16-turbo-mode", "Compute in bfloat16.")] = False,
    layers: Annotated[bool, _option("--print-intermediate-layers -p", "Print JSON lines.")] = False,
    saves: Annotated[
        bool, _option("--print-intermediate-layers-to-file -F", "Write .npy files.")
    ] = False,
    draws: Annotated[bool, _option("--visualize-optimized-model -v", "Write MODEL.dot.")] = False,
    serializes: Annotated[
        bool, _option("--serialize-to-armnn", "Write .armnn; do not run.")
    ] = False,
    profiles: Annotated[
        bool, _option("--event-based-profiling -e", "Print times as JSON.")
    ] = False,
    details: Annotated[
        bool, _option("--output-network-details", "Add layers to the JSON.")
    ] = False,
    only: Annotated[
        bool, _option("--output-network-details-only", "Print only the layers.")
    ] = False,
    threshold: Annotated[
        float, _option("--threshold-time -r", "Fail if a run is slower.", "MS")
    ] = 0,
    tflite: Annotated[bool, _option("--compare-with-tflite -A", "Compare with LiteRT.")] = False,
    others: Annotated[
        Names, _option("--compare-output-with-backend -B", "Compare with these backends.", "NAMES")
    ] = None,
    expected: Annotated[
        Names, _option("--compare-output -C", "Compare with files from -w.", "FILES")
    ] = None,
) -> None:
    """Run a model as Arm NN's ExecuteNetwork does, with its flags, files and output."""
    from ulna.tools.armnn.execute import ExecuteOptions, Execution

    for (flags, why), value in zip(_IGNORED_FLAGS.items(), vars(ignored).values(), strict=True):
        if value not in (None, False):
            show(
                f"Warning: {flags.rstrip('=').split()[0]} has no meaning here: {why}.", stderr=True
            )
    if subgraph != 0:
        raise InputError(f"-x: expected 0, the model's main subgraph, but got {subgraph}")
    if iterations < 1:
        raise InputError(f"-I: expected at least 1, but got {iterations}")
    request = ExecuteOptions(
        model,
        _items(compute),
        input_names=_items(inputs),
        output_names=_items(outputs),
        input_shapes=_shapes(shapes),
        input_files=[Path(name) for name in _items(data)],
        output_files=[Path(name) for name in _items(files)],
        iterations=iterations,
        threads=threads or None,
        precision="float16" if half else "bfloat16" if brain else None,
        quantizes=quantizes,
        dequantizes=dequantizes,
        prints_outputs=not quiet,
        prints_layers=layers,
        saves_layers=saves,
        draws=draws,
        serializes=serializes,
        profiles=profiles and not only,
        describes_layers=details or only,
        threshold_ms=threshold,
        against_tflite=tflite,
        against_backends=_items(others),
        against_files=[Path(name) for name in _items(expected)],
    )
    execution = Execution(request)
    for line in execution:
        print(line)
    if execution.too_slow:
        raise SystemExit(EXIT_FAILURE)
