"""Write samples.zip, with a Python that has torch: `python -m tests.pytorch.write_samples`.

It holds small programs as `torch.export.save` writes them, each with inputs and PyTorch's results,
so that the reader is tested where PyTorch is absent.
"""

import io
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.utils._pytree import tree_leaves

randn = torch.randn


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(True))
        self.up = nn.Sequential(nn.ConvTranspose2d(4, 4, 2, 2, groups=2), nn.GroupNorm(2, 4))
        self.stem[1].running_var += 0.5

    def forward(self, image):
        x = functional.max_pool2d(self.stem(image), 2, ceil_mode=True)
        y = functional.interpolate(self.up(x), scale_factor=2, mode="bilinear")
        y = functional.avg_pool2d(functional.pad(y, (1, 2, 0, 1), "reflect"), 3, 2)
        return y, functional.adaptive_avg_pool2d(x, 2).flatten(1)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.project = nn.Embedding(9, 8), nn.Linear(8, 24)
        self.places, self.norm = nn.Parameter(randn(8, 16).T), nn.LayerNorm(8)

    def forward(self, tokens):
        x = self.norm(self.words(tokens) + self.places[: tokens.shape[1]])
        heads = self.project(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return functional.linear(mixed.transpose(1, 2).flatten(2)[:, -1], self.words.weight)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), nn.GRU(4, 3)
        self.rnn = nn.RNN(3, 2, nonlinearity="relu", bias=False, batch_first=True)

    def forward(self, x):
        y, states = self.lstm(x)
        return states, self.gru(y), self.rnn(x)


class Selecting(nn.Module):
    def forward(self, x, rows):
        best, places = x.topk(2)
        kept = x[x[:, 0] > 0].cumsum(0)
        return (
            kept,
            x.scatter(1, places, best * 2).index_put((rows,), x[:2]).var(0),
            x.tril().roll(1, 1),
        )


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        self.total += x
        x.mul_(2)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.total + x,))


class Guarded(nn.Module):
    def forward(self, x, pair):
        if x.shape[0] % 3 == 0 and pair["y"].shape[0] > x.shape[0]:
            x = x * x.shape[0] ** -0.5
        return x.sum() + pair["y"].view(-1, 2)


class InPlace(nn.Module):
    def forward(self, x):
        y = x + 1
        y[0].zero_()
        return y


# Each has a module, what is dynamic, the inputs of some runs, and whether it is decomposed.
def programs():
    free, length = Dim.DYNAMIC, Dim("length", max=16)
    pictures = [(randn(2, 3, 16, 12),), (randn(1, 3, 21, 17),)]
    sentences = [(torch.randint(9, shape),) for shape in ((2, 5), (1, 16), (3, 1))]
    selections = [(randn(5, 4), torch.tensor([4, -5])) for _ in range(2)]
    pairs = [(randn(n), {"y": randn(m)}) for n, m in ((6, 8), (9, 12))]
    return {
        "images": (Images(), None, pictures[:1], False),
        "images_core": (Images(), [{0: free}], [pictures[0], (randn(1, 3, 16, 12),)], True),
        "text": (Text(), [{0: free, 1: length}], sentences, False),
        "text_core": (Text(), [{0: free, 1: length}], sentences, True),
        "recurrent": (Recurrent(), None, [(randn(4, 2, 3),)], False),
        "selecting": (Selecting(), None, selections, True),
        "counter": (Counter(), None, [(torch.ones(3),), (-randn(3).abs(),)], True),
        "guarded": (Guarded(), [{0: Dim.AUTO}, {"y": {0: Dim.AUTO}}], pairs, False),
        "in_place": (InPlace(), None, [(randn(2, 3),)], False),
    }


def saved(program):
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            # These name the files of the machine that exported.
            node.meta.pop("stack_trace", None)
            node.meta.pop("from_node", None)
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def main():
    torch.manual_seed(0)
    with zipfile.ZipFile(Path(__file__).with_name("samples.zip"), "w", zipfile.ZIP_LZMA) as samples:
        for name, (module, dynamic, runs, decomposes) in programs().items():
            program = torch.export.export(module.eval(), runs[0], dynamic_shapes=dynamic)
            program = program.run_decompositions() if decomposes else program
            samples.writestr(f"{name}.pt2", saved(program))
            arrays = {}
            for run, inputs in enumerate(runs):
                before = [x.clone() for x in tree_leaves(inputs)]
                for side, tensors in (("in", before), ("out", tree_leaves(module(*inputs)))):
                    arrays |= {f"{run} {side} {n}": x.detach() for n, x in enumerate(tensors)}
            np.savez(file := io.BytesIO(), **arrays)
            samples.writestr(f"{name}.npz", file.getvalue())


if __name__ == "__main__":
    main()
