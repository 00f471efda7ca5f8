"""File sniffing: telling the user what a file is when it is not a model that Ulna reads."""

import re

_REDOWNLOAD = "download the file itself, from its raw address"
_DESCRIPTIONS_BY_MAGIC = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"(?is)\W*<(!doctype html|html|head|body)": f"is an HTML page, not a model; {_REDOWNLOAD}",
    rb"(?s)\W*<\?xml": f"is XML, such as a server's error or an OpenVINO model; {_REDOWNLOAD}",
    rb'\s*\{\s*"': "is JSON, such as a server's error or a model's configuration",
    rb"PK\x03\x04": "is a ZIP archive, such as a PyTorch checkpoint, a .pt2 that was cut short, "
    "or a Keras or MediaPipe bundle; unpack it, or export it to .pt2, ONNX or TFLite",
    rb"\x1f\x8b": "is compressed with gzip; unpack it first",
    rb"\x89HDF": "is an HDF5 file, such as a Keras model; export it to TFLite or ONNX",
    rb"\x80[\x02-\x05]": "is a Python pickle, such as a PyTorch checkpoint; use torch.export",
    rb'(?s).{4}\0{4}\{"': "is a safetensors file, which holds weights but no graph",
    rb"GGUF": "is a GGUF file, which holds no graph; use ulna.LanguageModel or `ulna chat`",
    rb"(?s).{4}ORTM": "is in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb"\x89PNG|\xff\xd8\xff": "is a picture; the model comes first, and then its inputs",
}


def describe_unknown_file(data: bytes) -> str:
    """An error message that names the kind of file, judged by its first bytes."""
    start = bytes(data[:256])
    for pattern, description in _DESCRIPTIONS_BY_MAGIC.items():
        if re.match(pattern, start):
            return f"the file {description}"
    if len(data) < 8:
        return f"the file has only {len(data)} bytes, so it was cut short"
    return f"the file is not a model in a format that Ulna reads; it starts with {start[:16]!r}"
