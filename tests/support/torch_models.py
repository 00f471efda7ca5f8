"""Export small networks with PyTorch: `python torch_models.py FOLDER/NAME...`.

It runs under a Python that has PyTorch, and writes a file for each exporter, with fixed and with
dynamic axes. Beside them, `runs.pickle` has inputs of several sizes and PyTorch's own results.
"""

import itertools
import pickle
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


class Convolutional(nn.Module):
    """An encoder and a decoder, with a classifier between them."""

    dynamic = ({0: "batch", 2: "height", 3: "width"},)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8, padding_mode="reflect"),
            nn.GroupNorm(2, 8),
            nn.SiLU(),
            nn.Conv2d(8, 8, 1),
        )
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
        self.up = nn.ConvTranspose2d(8, 4, 4, 2, 1)
        self.classify = nn.Linear(8, 5)

    def forward(self, image):
        x = self.stem(image)
        x = x + self.block(x) * self.excite(x)
        pooled = functional.max_pool2d(x, 3, 2, 1)
        mask = functional.interpolate(self.up(pooled), size=image.shape[2:], mode="bilinear")
        return self.classify(pooled.mean((2, 3))).softmax(-1), torch.cat([mask, image], 1)

    @staticmethod
    def inputs():
        return [(torch.randn(n, 3, h, w),) for n, h, w in ((2, 24, 32), (1, 33, 19), (3, 16, 40))]


class Transformer(nn.Module):
    """A causal model of tokens, with a padding mask."""

    dynamic = ({0: "batch", 1: "length"},) * 2

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Embedding(64, 16)
        self.project, self.norm = nn.Linear(16, 48), nn.LayerNorm(16)
        self.feed = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.predict = nn.Linear(16, 50)

    def forward(self, tokens, mask):
        batch, length = tokens.shape
        x = self.words(tokens) + self.places(torch.arange(length))
        heads = self.project(self.norm(x)).reshape(batch, length, 3, 4, 4).permute(2, 0, 3, 1, 4)
        visible = torch.ones(length, length).tril().bool() & mask[:, None, None].bool()
        attended = functional.scaled_dot_product_attention(*heads.unbind(), visible)
        x = x + attended.transpose(1, 2).flatten(2)
        x = x + self.feed(x)
        return self.predict(x).log_softmax(-1), x[:, -1]

    @staticmethod
    def inputs():
        return [
            (
                torch.randint(50, (n, length)),
                (torch.arange(length) < length - torch.arange(n)[:, None]).long(),
            )
            for n, length in ((2, 7), (1, 12), (3, 5))
        ]


class Recurrent(nn.Module):
    """Side by side, since the dynamo exporter fixes the length between stacked layers."""

    dynamic = ({0: "batch", 1: "length"}, {1: "batch"})

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 8, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(6, 10, batch_first=True)
        self.predict = nn.Linear(26, 4)

    def forward(self, x, state):
        y, state = self.gru(x, state)
        return self.predict(torch.cat([y, self.lstm(x)[0]], -1)), state

    @staticmethod
    def inputs():
        return [(torch.randn(n, t, 6), torch.randn(1, n, 10)) for n, t in ((2, 7), (1, 12), (3, 4))]


def export(network, folder):
    runs, names = network.inputs(), [f"x{n}" for n in range(len(network.dynamic))]
    # Dynamic first: after a fixed export, PyTorch unrolls recurrent layers for every later one.
    for dynamo, dynamic in itertools.product((True, False), repeat=2):
        axes = {"dynamic_shapes": network.dynamic}
        axes = axes if dynamo else {"dynamic_axes": dict(zip(names, network.dynamic, strict=True))}
        name = f"{'dynamo' if dynamo else 'torchscript'}-{'dynamic' if dynamic else 'fixed'}.onnx"
        options = {"input_names": names, "dynamo": dynamo, **(axes if dynamic else {})}
        torch.onnx.export(network, runs[0], folder / name, **options)
    arrays = [[[x.detach().numpy() for x in xs] for xs in (run, network(*run))] for run in runs]
    (folder / "runs.pickle").write_bytes(pickle.dumps(arrays))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for folder in map(Path, sys.argv[1:]):
        torch.manual_seed(0)
        folder.mkdir()
        export(globals()[folder.name]().eval(), folder)
