"""Compare random programs of views, writes and arithmetic with eager PyTorch.

    python -m tests.pytorch.programs [COUNT [FIRST_SEED]]

Each is called on inputs of two sizes, at several offsets, that may have gaps or overlap.
"""

import logging
import random
import re
import sys
import warnings
from contextlib import suppress

import torch
from torch import nn
from torch.testing import assert_close

import ulna
from tests.pytorch.settings import COMPILED, QUICK

# `x` and `y` stand for any earlier tensors.
VIEWS = (
    "x[::2]; x[..., 1:]; x[..., ::2]; x[-1:]; x[0]; x[..., -1]; x[None]; x.mT; x.movedim(0, -1); "
    "x[:1].expand(3, *x.shape[1:]); x.chunk(2, -1)[-1]; x.split(2)[0]; x.unbind()[0]; "
    "x.unfold(-1, 2, 3); x.diagonal(); x.reshape(1, -1); x.flatten(); x.unflatten(-1, (-1, 1)); "
    "x.as_strided((2, 2), (2, 1)); x.detach(); x.contiguous(); x.float(); x.squeeze(0)"
)
ARITHMETIC = (
    "x.sin(); x + y; x * y.mean(); x.clone(); torch.cat([x, x * 2]); torch.stack([x, y]); "
    "x @ x.mT / 8; x.softmax(0); x.cumsum(-1); x.amax(0); x.sum(-1, keepdim=True); x.flip(0); "
    "x.roll(1, -1); x.tril(); x.sort(-1)[0]; torch.where(x > 0, x, y); x.double().cos().float(); "
    "F.pad(x, (1, 2)); F.layer_norm(x + torch.arange(x.shape[-1]), x.shape[-1:]); x.repeat(2, 1); "
    "x[[0, -1]]; x.select_scatter(x[0] * 2, 0, -1); torch.ones_like(x); x.new_zeros(len(x), 3); "
    "F.avg_pool1d(x, 2); F.scaled_dot_product_attention(x[None], x[None], x[None].cos())"
)
LEFT_TO_PYTORCH = (
    "(x.abs() + 1).lgamma(); torch.fft.fft(x).real / 4; "
    "x + F.adaptive_max_pool2d(torch.ones_like(y)[None], 1, return_indices=True)[1].sum()"
)
WRITES = (
    "x.mul_(0.5); x.add_(y.clone()); x[0] = y.mean(); x[..., -1] += 1; x[:1].zero_(); x.relu_(); "
    "x.copy_(y.mean()); x.fill_(2); x[[0, -1]] = 3.0; x.masked_fill_(x > 0.1, 0); "
    "x.index_copy_(0, torch.tensor([0]), x[-1:] * 2); torch.sin(x.clone(), out=x); "
    "x.index_add_(0, torch.tensor([0, 0]), x[:2] * 1)"
)
# Two inputs, made of two tensors and an offset.
LAYOUTS = (
    lambda p, q, n: (p, q),
    lambda p, q, n: (p[n : n + 6], q[n : n + 8, ::2]),
    lambda p, q, n: (p[n : n + 6], q.mT),
    lambda p, q, n: (p.mT[n : n + 4], q.mT[n : n + 8, :6]),
    lambda p, q, n: (q[n : n + 4], q[5:]),
    lambda p, q, n: (p.unflatten(0, (3, -1)).permute(2, 0, 1), q[n : n + 3, :9]),
)
# By offset, the shapes of those two tensors.
SHAPES = {1: ((9, 8), (11, 14)), 2: ((9, 8), (11, 14)), 3: ((12, 10), (13, 17))}
TOLERANCE = {"atol": 1e-3, "rtol": 1e-3}


def inputs_of(layout, offset):
    generator = torch.Generator().manual_seed(offset)
    return layout(*(torch.randn(n, generator=generator) for n in SHAPES[offset]), offset)


def function_of(lines, results):
    source = "\n    ".join(["def program(a, b):", *lines, f"return {', '.join(results)},"])
    exec(source, scope := {"torch": torch, "F": nn.functional})
    return scope["program"], source


def is_valid(function, layout):
    try:
        results = [x for offset in SHAPES for x in function(*inputs_of(layout, offset))]
    except (RuntimeError, IndexError, ValueError, TypeError):
        return False
    return all(0 < x.numel() < 10_000 and x.abs().max() < 1e3 for x in results)


def random_program(chance, layout, is_whole):
    """A function and its source. If it `is_whole`, Ulna has all of its operators."""
    names, lines, length = ["a", "b"], [], chance.randint(5, 14)
    kinds = [VIEWS, ARITHMETIC, WRITES, LEFT_TO_PYTORCH]
    while len(lines) < length:
        (kind,) = chance.choices(kinds, [8, 6, 3, 0 if is_whole else 2])
        operands = {"x": chance.choice(names[-4:]), "y": chance.choice(names)}
        line = re.sub(r"\b[xy]\b", lambda x, to=operands: to[x[0]], chance.choice(kind.split("; ")))
        new = [] if kind is WRITES else [f"v{len(lines)}"]
        line = " = ".join([*new, line])
        if is_valid(function_of([*lines, line], names + new)[0], layout):
            lines, names = [*lines, line], names + new
    return function_of(lines, [names[-1], *chance.choices(names, k=3)])


def effects(function, inputs):
    """The inputs after a call, its results, and which of those share a storage."""
    tensors = [*inputs, *function(*inputs)]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return tensors, [*map(storages.index, storages)]


def check_compiled(function, layout, options, is_dynamic):
    torch.compiler.reset()
    fast = torch.compile(function, backend="ulna", options=options, dynamic=is_dynamic)
    for offset in SHAPES:
        actual, expected = (effects(each, inputs_of(layout, offset)) for each in (fast, function))
        assert_close(actual, expected, **TOLERANCE)


def check_exported(function, layout, options, is_dynamic):
    class Program(nn.Module):
        def forward(self, a, b):
            return function(a, b)

    def dense(offset):
        return tuple(x.contiguous().clone() for x in inputs_of(layout, offset))

    if not is_valid(function, lambda p, q, offset: dense(offset)):
        return
    sizes = [[torch.export.Dim.AUTO] * x.ndim for x in dense(1)] if is_dynamic else None
    try:
        model = ulna.load(torch.export.export(Program(), dense(1), dynamic_shapes=sizes), **options)
    except ulna.UnsupportedError:
        return
    compare_model(model, function, dense(2))
    # The export's guards may rule out the other size.
    with suppress(ulna.InputError):
        compare_model(model, function, dense(3))


def compare_model(model, function, inputs):
    actual = {name: torch.from_numpy(x) for name, x in model.run(*inputs).items()}
    expected = function(*(changed := [x.clone() for x in inputs]))
    for name, given, after in zip("ab", inputs, changed, strict=True):
        assert_close(actual.pop(f"{name}.updated", given), after, **TOLERANCE)
    assert_close([*actual.values()], expected, **TOLERANCE)


def check(seed):
    chance = random.Random(seed)
    layout, is_exported = chance.choice(LAYOUTS), chance.random() < 0.25
    function, source = random_program(chance, layout, is_whole=is_exported)
    options, is_dynamic = chance.choice([QUICK, COMPILED]), chance.random() < 0.5
    try:
        (check_exported if is_exported else check_compiled)(function, layout, options, is_dynamic)
    except Exception as error:
        error.add_note(f"{LAYOUTS.index(layout)=}, {is_exported=}, {is_dynamic=}\n{source}")
        raise


@torch.no_grad()
def main(count=500, first_seed=0):
    warnings.simplefilter("ignore")
    logging.getLogger("ulna").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    failures = 0
    for seed in range(first_seed, first_seed + count):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"Seed {seed}: {error!r:.400}", *error.__notes__, sep="\n", flush=True)
    print(f"{count - failures} of {count} programs pass")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
