"""Run PyTorch's own operator samples (OpInfo) through the importer, with a Python that has torch.

    python -m tests.pytorch.opinfo [--dtype float32] [--samples N] [NAME_GLOB...]

Each sample is run in PyTorch. Every ATen call that it makes, before and after PyTorch decomposes
it, is then made into a graph of one operator, which must give PyTorch's result or be refused.
The first graph of each operator and dtype is compiled, and so is a share of the others. The rest
run on the reference backend.
"""

import argparse
import collections
import functools
import itertools
import operator
import re
import sys
import warnings
from fnmatch import fnmatch

import numpy as np
import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import ulna
from ulna.formats.pt2.from_torch import DTYPE_CODES, archive_of_graph, name_of
from ulna.formats.pt2.operators import translations
from ulna.formats.pt2.program import Role
from ulna.pytorch.tensors import as_array, as_tensor

DTYPES = ["float32", "int64", "bool", "float64", "float16", "bfloat16", "uint8", "int8", "int32"]
DTYPES += ["int16", "uint16", "uint32", "uint64"]
# The bound for a sum is relative to its terms, so the absolute part scales with the largest result.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# OpInfo's names for the operators that it does not call as ATen does.
OTHER_NAMES = (
    *("interpolate", "upsample_*", "grid_sample*", "fold", "*batch_norm*", "embedding_bag"),
    *("conv*", "linalg.vector_norm", "__getitem__", "__rpow__", "fft.rfft", "fft.irfft", "T"),
    *("rand*", "float", "long", "byte", "bool", "half", "resize_", "*pool*", "empty*"),
    "unique",
)
# These have no defined result, or several right ones.
UNDEFINED = re.compile(r"(new_)?empty")
ONE_IN_COMPILED = 25


def core_operators():
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()]
    found = []
    for stem, _, overload in (name.partition(".") for name in names if "::" not in name):
        found.append(getattr(getattr(torch.ops.aten, stem), overload or "default"))
    return {name_of(target) for target in found if torch.Tag.core in target.tags}


class Recorder(TorchDispatchMode):
    """Notes each ATen call, and those that PyTorch's decomposition of it makes."""

    decompositions = core_aten_decompositions()

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, target, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = target(*args, **kwargs)
        if not target._schema.is_mutable:
            self.calls.append((target, args, kwargs))
            try:
                with self:
                    if target.decompose(*args, **kwargs) is NotImplemented:
                        self.decompositions.get(target, lambda *a, **k: None)(*args, **kwargs)
            except Exception:
                pass  # A decomposition may not cover the sample. Its calls so far still count.
        return result


def scalar_forms(target, args, kwargs):
    """OpInfo gives binary operators tensors only. One with no axes can stand for a number."""
    if len(args) == 2 and isinstance(args[1], torch.Tensor) and not args[1].ndim:
        for name in ("Scalar", "Scalar_mode", "Tensor_Scalar"):
            if name in target.overloadpacket.overloads():
                yield getattr(target.overloadpacket, name), (args[0], args[1].item()), kwargs


def one_operator_archive(target, args, kwargs, expected):
    graph, inputs = fx.Graph(), []

    def placeholder(tensor):
        inputs.append(tensor)
        node = graph.placeholder(f"x{len(inputs)}")
        node.meta["val"] = tensor
        return node

    call = graph.call_function(target, *tree_map_only(torch.Tensor, placeholder, (args, kwargs)))
    results = [call]
    call.meta["val"] = torch.empty(()) if expected is None else expected
    if isinstance(expected, list | tuple):
        # The others are only for gradients.
        is_first_only = re.search("embedding_bag|flash|rms_norm|adaptive_max|mkldnn", str(target))
        count = 1 if is_first_only else len(expected)
        results = [graph.call_function(operator.getitem, (call, n)) for n in range(count)]
    graph.output(results)
    roles = [Role("user_input", "")] * len(inputs), [Role("user_output", "")] * len(results)
    module = collections.namedtuple("Module", "graph")(graph)
    return archive_of_graph(module, *roles, {}, {}), inputs


def assert_agrees(name, args, actual, expected):
    if UNDEFINED.match(name):
        assert actual[0].shape == expected[0].shape
        return
    if name in ("sort", "topk") and args[0].ndim:
        # Equal elements may come in any order.
        dim = (*args[2 if name == "topk" else 1 :], -1)[0]
        actual, expected = [actual[0], args[0].gather(dim, actual[1])], [expected[0]] * 2
    if name == "argsort" and args[0].ndim:
        dim = (*args[1:], -1)[0]
        actual, expected = ([args[0].gather(dim, each[0])] for each in (actual, expected))
    for ours, theirs in zip(actual, expected, strict=False):
        tolerance = TOLERANCES.get(theirs.dtype, 0)
        finite = theirs[theirs.isfinite()].double().abs()
        scale = max(finite.max().item() if finite.numel() else 0, 1) if tolerance else 0
        torch.testing.assert_close(
            ours, theirs, rtol=tolerance, atol=tolerance * scale / 10, equal_nan=True
        )


def outcome_of(target, args, kwargs, load):
    """ "passed", or what went wrong, which starts with "refused" or "FAILED"."""
    name = name_of(target)
    try:
        expected = target(*args, **kwargs)
    except Exception:
        return None
    if name.startswith("grid_sampler") and expected.element_size() == 2:
        # PyTorch rounds the coordinates to 16 bits at every step, so its float32 is the oracle.
        expected = target(args[0].float(), args[1].float(), *args[2:]).to(expected.dtype)
    tensors = [x for x in tree_leaves((args, kwargs, expected)) if isinstance(x, torch.Tensor)]
    is_real = all(x.dtype in DTYPE_CODES and x.layout == torch.strided for x in tensors)
    if not tree_leaves(expected) or not (is_real or name == "_fft_r2c"):
        return None
    if not all(isinstance(x, torch.Tensor) for x in tree_leaves(expected)):
        return None
    try:
        archive, inputs = one_operator_archive(target, args, kwargs, expected)
        model = load(archive)
        actual = [*map(as_tensor, model.run(*map(as_array, inputs)).values())]
        assert_agrees(name, args, actual, tree_leaves(expected))
    except ulna.UnsupportedError as error:
        if f"({name})" in str(error):
            return "refused: " + str(error).splitlines()[1].partition("): ")[2]
        return f"FAILED without its name: {error}"
    except (AssertionError, ulna.UlnaError) as error:
        return f"FAILED: {' '.join(str(error).split())[:200]}"
    return "passed"


class Loader:
    """Samples that differ only in their values share a model."""

    def __init__(self):
        self.counts, self._compiled_kinds = collections.Counter(), set()
        self.load = functools.lru_cache(256)(self._load)

    def _load(self, kind, archive):
        is_compiled = kind not in self._compiled_kinds or self.counts.total() % ONE_IN_COMPILED == 0
        backend = "cpu" if is_compiled else "reference"
        model = ulna.load(archive, backends=[backend], cache_dir=False, threads=1)
        self._compiled_kinds.add(kind)
        self.counts[backend] += 1
        return model


def described(item):
    return f"{item.dtype}{list(item.shape)}"[6:] if isinstance(item, torch.Tensor) else item


def calls_of(info, dtype, most_samples):
    samples = list(info.sample_inputs("cpu", dtype))
    for sample in samples[:: -(-len(samples) // most_samples) or 1]:
        with Recorder() as recorder:
            try:
                info.op(sample.input, *sample.args, **sample.kwargs)
            except Exception:
                continue
        for call in recorder.calls:
            yield from (call, *scalar_forms(*call))


def unsampled_calls():
    """Calls of the core operators that OpInfo's samples miss, or reach only by chance."""
    aten, x, bags = torch.ops.aten, torch.randn(2, 8, 12), torch.tensor([0, 2, 2])
    yield aten.col2im.default, (x, [5, 4], [2, 2], [1, 2], [0, 1], [2, 1]), {}
    yield aten.col2im.default, (x[0], [4, 5], [2, 2], [1, 1], [0, 0], [1, 1]), {}
    # Points that are halfway between pixels, inside the image and outside it.
    ties = torch.arange(-24, 24).reshape(1, 4, 6, 2) / 4
    for padding, aligned in itertools.product(range(3), (False, True)):
        yield aten.grid_sampler_2d.default, (x[None, :, :5, :4], ties, 1, padding, aligned), {}
    scales = [(None, None), (0.3, 1.05), (1.7, 0.45), (1.1, 0.99)]
    for kind, (down, across) in itertools.product(("bilinear", "bicubic"), scales):
        size = [int(8 * down), int(12 * across)] if down else [3, 17]
        resize = getattr(aten, f"_upsample_{kind}2d_aa").default
        yield resize, (x[None], size, False, down, across), {}
    yield aten.copy.default, (x, torch.arange(12)), {}
    yield aten.pow.Scalar, (2, x), {}
    yield aten.pow.Scalar, (3, bags), {}
    for mode in range(3):
        yield aten._embedding_bag.default, (x[0], torch.tensor([1, 7, 3]), bags, False, mode), {}
    statistics = x[0, :, 0], x[1, :, 0].abs()
    yield aten._native_batch_norm_legit.default, (x, None, None, *statistics, False, 0.1, 0.01), {}


def all_calls(globs, dtypes, most_samples):
    infos = [x for x in op_db if is_relevant(x) and any(fnmatch(x.name, glob) for glob in globs)]
    yield from unsampled_calls()
    for dtype, info in itertools.product((getattr(torch, name) for name in dtypes), infos):
        if dtype in info.supported_dtypes("cpu"):
            yield from calls_of(info, dtype, most_samples)


def is_relevant(info):
    name = info.name.removeprefix("nn.functional.")
    stems = {known.partition(".")[0] for known in translations()}
    return name in stems or any(fnmatch(name, glob) for glob in OTHER_NAMES)


# Without autograd, composite operators such as `linear` reach the recorder whole.
@torch.inference_mode()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="globs of OpInfo's names")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="default: all")
    parser.add_argument("--samples", type=int, default=10**6, help="the most for each dtype")
    arguments = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    torch.set_num_threads(1)
    core, loader = core_operators(), Loader()
    counts = collections.defaultdict(collections.Counter)
    for target, args, kwargs in all_calls(
        arguments.names, arguments.dtype or DTYPES, arguments.samples
    ):
        name = name_of(target)
        if not (name in core or name in translations()):
            continue
        kind = name, next((x.dtype for x in tree_leaves(args) if isinstance(x, torch.Tensor)), None)
        outcome = outcome_of(target, args, kwargs, functools.partial(loader.load, kind))
        if outcome and outcome.startswith("FAILED"):
            if counts[name]["FAILED"] < 3:
                text = f"{name}{tree_map(described, (args, kwargs))}"
                print(text[:300], outcome, sep="\n    ", flush=True)
            outcome = "FAILED"
        counts[name].update([outcome] if outcome else [])
    totals = collections.Counter()
    for name, outcomes in sorted(counts.items()):
        for outcome, count in outcomes.items():
            totals[outcome.partition(":")[0]] += count
            if outcome != "passed":
                print(f"{name}: {count} of {outcomes.total()} {outcome}")
    sampled = {name for name, outcomes in counts.items() if outcomes}
    if arguments.names == ["*"]:
        print("Core operators that are refused:", *sorted(core - translations().keys()))
        print("Translated, but with no sample:", *sorted(core & translations().keys() - sampled))
    print("Graphs by backend:", dict(loader.counts))
    print(dict(totals), f"on {len(sampled)} operators, {len(sampled & core)} of {len(core)} core")
    return int(bool(totals["FAILED"]) or not totals["passed"])


if __name__ == "__main__":
    sys.exit(main())
