"""Make a catalog of recent vision networks, as `torch.onnx.export` writes them at batch 1.

Run it with the Python of `.ci/torch-models-python`. Then time the folder with `benchmarks.models`.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from benchmarks import torch_libraries  # noqa: F401
from ulna.files import replacing


class Network(NamedTuple):
    file: str
    make: Callable[[], nn.Module]
    size: tuple[int, int]
    task: str
    source: str


class Fields(nn.Module):
    """A transformers model that returns a tuple of the named fields of its output."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output = self.model(image)
        return tuple(output[name] for name in self.names)


def from_timm(name: str, pretrained: bool) -> nn.Module:
    import timm

    model = timm.create_model(name, pretrained=pretrained)
    # An untrained ResNet has whole layers of zero weights, unlike any model that people run.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and not module.weight.any():
            nn.init.ones_(module.weight)
    return model


def dinov2() -> nn.Module:
    from transformers import AutoModel

    return Fields(AutoModel.from_pretrained("facebook/dinov2-small"), "last_hidden_state")


def detr() -> nn.Module:
    from transformers import AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Fields(model, "logits", "pred_boxes")


def classifier(file: str, name: str, side: int = 224, pretrained: bool = True) -> Network:
    source = f"hf://timm/{name}" if pretrained else f"timm's {name}, with random weights"
    make = partial(from_timm, name, pretrained)
    return Network(file, make, (side, side), "classification ImageNet", source)


NETWORKS = (
    classifier("efficientnet_b0.onnx", "efficientnet_b0.ra_in1k"),
    classifier("mobilenetv4_conv_small.onnx", "mobilenetv4_conv_small.e2400_r224_in1k"),
    classifier("convnext_tiny.onnx", "convnext_tiny.fb_in1k"),
    classifier("mobilevit_xs.onnx", "mobilevit_xs", side=256, pretrained=False),
    classifier("swin_tiny.onnx", "swin_tiny_patch4_window7_224", pretrained=False),
    Network("dinov2_small.onnx", dinov2, (224, 224), "features", "hf://facebook/dinov2-small"),
    Network("detr_resnet50.onnx", detr, (480, 640), "detection", "hf://facebook/detr-resnet-50"),
)


def export(network: Network, path: Path) -> None:
    torch.manual_seed(0)
    model, image = network.make().eval(), torch.rand(1, 3, *network.size)
    program = torch.onnx.export(model, (image,), input_names=["image"], verbose=False)
    with replacing(path) as file:
        file.write(program.model_proto.SerializeToString())


def catalog_entry(network: Network) -> dict[str, object]:
    image = {"shape": [1, 3, *network.size], "dtype": "float32", "fill": "noise"}
    described = {"file": network.file, "group": "exports", "numbers": "fp32", "task": network.task}
    return described | {"inputs": [image], "source": network.source}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models are kept: about 540 MB")
    parser.add_argument("--only", action="append", default=[], metavar="GLOB", help="repeatable")
    arguments = parser.parse_args(argv)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    # The catalog is read with whichever of its files exist.
    with replacing(arguments.folder / "catalog.json") as file:
        file.write(json.dumps([*map(catalog_entry, NETWORKS)], indent=1).encode() + b"\n")
    for network in NETWORKS:
        path = arguments.folder / network.file
        if any(fnmatch(path.name, glob) for glob in arguments.only or "*") and not path.exists():
            export(network, path)
            print(path, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
