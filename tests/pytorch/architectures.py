"""Compare `torch.compile(backend="ulna")` with eager PyTorch, on small forms of many architectures.

    python -m tests.pytorch.architectures [--export] [NAME_GLOB...]

It needs the Python of `.ci/torch-models-python`. Each model must be one graph, with no operator
left to PyTorch, that serves three sizes of batch and length with one compilation.
"""

import argparse
import io
import logging
import sys
import time
import warnings
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import ulna
from benchmarks import torch_architectures as full_size
from benchmarks.torch_architectures import (
    Case,
    DetectorHeads,
    Segmenter,
    calibrated,
    decoding_step,
    images,
    text,
    tokens,
    transformers_case,
)
from ulna import api

# Batch and length. They differ from each other and from the models' widths, or else PyTorch would
# assume that they always agree.
SIZES = ((3, 11), (2, 19), (5, 7))
TOLERANCE = 1e-4


timm_case = partial(full_size.timm_case, side=64, num_classes=10)


def timm_class(kind, **settings):
    def make():
        import timm

        return getattr(timm.models, kind)(num_classes=10, **settings)

    return Case(make, images(64))


LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = {**LAYERS, "intermediate_size": 48}
TEXT = {**ENCODER, "vocab_size": 96, "pad_token_id": 1}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
BOTH_SIDES = {"d_model": 32} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
text_to_text = partial(full_size.text_to_text, vocab_size=96)
vision = partial(transformers_case, keywords="pixel_values", inputs=images(64))


VIT = {"img_size": 64, "embed_dim": 48, "depth": 2, "num_heads": 4}
CASES = {
    "resnet": timm_case("test_resnet"),
    "resnest": timm_case("resnest14d", layers=[1, 1, 1, 1], channels=(8, 16, 16, 16)),
    "efficientnet": timm_case("test_efficientnet"),
    "efficientnet_group_norm": timm_case("test_efficientnet_gn"),
    "mobilenetv3": timm_case("tf_mobilenetv3_small_075"),
    "mobilenetv4": timm_case("mobilenetv4_conv_small_035"),
    "convnext": timm_case("test_convnext"),
    "convnextv2": timm_case("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32)),
    "byobnet": timm_case("test_byobnet"),
    "nfnet": timm_case("test_nfnet"),
    "densenet": timm_case("densenet121", block_config=(2, 2, 2), growth_rate=8),
    "vgg": timm_case("vgg11_bn", side=32, mlp_ratio=0.01),
    "mambaout": timm_case("test_mambaout"),
    "poolformer": timm_class("MetaFormer", depths=[1, 1, 1, 1], dims=[8, 16, 24, 32]),
    "mlp_mixer": timm_class("MlpMixer", img_size=64, num_blocks=2, embed_dim=32),
    "deit": timm_case("deit_tiny_distilled_patch16_224", **VIT),
    "beit": timm_case("beit_base_patch16_224", **VIT),
    "eva02": timm_case("eva02_tiny_patch14_224", **VIT | {"img_size": 56}, side=56),
    "swin": timm_case(
        "swin_tiny_patch4_window7_224",
        img_size=64,
        window_size=4,
        embed_dim=16,
        depths=(2, 2),
        num_heads=(2, 4),
    ),
    "pvt": timm_case("pvt_v2_b0", depths=(1, 1, 1, 1), embed_dims=(8, 16, 40, 32)),
    "retinanet": Case(partial(DetectorHeads, "RetinaNet", 4), images(64)),
    "fcos": Case(partial(DetectorHeads, "FCOS", 4), images(64)),
    "faster_rcnn_proposals": Case(partial(DetectorHeads, "FasterRCNN", 4), images(64)),
    "ssdlite": Case(partial(DetectorHeads, "SSDLite", 4), images(64)),
    "lraspp": Case(partial(Segmenter, 4), images(64)),
    "bert": text("BertModel", **TEXT),
    "roberta": text("RobertaModel", **TEXT),
    "distilbert": text("DistilBertModel", **TEXT, hidden_dim=48),
    "albert": text("AlbertModel", **TEXT, embedding_size=16),
    "mpnet": text("MPNetModel", **TEXT),
    "deberta_v2": text("DebertaV2Model", **TEXT, relative_attention=True, pos_att_type=["c2p"]),
    "modernbert": text("ModernBertModel", **TEXT, local_attention=8),
    "gpt2": text("GPT2LMHeadModel", **LAYERS, vocab_size=96, use_cache=False),
    "gpt_neox": text("GPTNeoXForCausalLM", **TEXT, use_cache=False),
    "llama_with_cache": decoding_step(**DECODER),
    "qwen3": text("Qwen3ForCausalLM", **DECODER),
    "gemma2": text("Gemma2ForCausalLM", **DECODER, sliding_window=6),
    "phi3": text("Phi3ForCausalLM", **DECODER),
    "t5": text_to_text("T5Model", d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4),
    "bart": text_to_text("BartModel", **BOTH_SIDES),
    "whisper": transformers_case(
        "WhisperForConditionalGeneration",
        "input_features decoder_input_ids",
        lambda batch, length: [torch.randn(batch, 80, 60), tokens(batch, length)[0]],
        **BOTH_SIDES,
        max_source_positions=30,
        use_cache=False,
    ),
    "wav2vec2": transformers_case(
        "Wav2Vec2Model",
        "input_values",
        lambda batch, length: [torch.randn(batch, 100 * length)],
        **ENCODER,
        conv_dim=(16, 16),
        conv_stride=(5, 4),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
    ),
    "vit": vision("ViTModel", **ENCODER, image_size=64),
    "dinov2": vision("Dinov2Model", **LAYERS, image_size=48, patch_size=8),
    "clip_vision": vision("CLIPVisionModel", **ENCODER, image_size=64, patch_size=16),
    "segformer": vision(
        "SegformerForSemanticSegmentation",
        depths=[1, 1, 1, 1],
        hidden_sizes=[8, 16, 40, 32],
        decoder_hidden_size=16,
    ),
    "yolos": vision("YolosForObjectDetection", **ENCODER, image_size=[64, 96]),
    "detr": vision(
        "DetrForObjectDetection",
        **BOTH_SIDES,
        num_queries=6,
        backbone_config={
            "model_type": "resnet",
            "depths": [1, 1, 1, 1],
            "hidden_sizes": [8, 16, 24, 32],
        },
    ),
}


def build(case):
    """The model, with sound statistics, and no weight left at a 0 or 1 that would hide a fault."""
    torch.manual_seed(0)
    model = case.make().eval()
    for weight in model.parameters():
        if weight.std().isnan() or weight.std() < 0.03:
            weight.add_(torch.randn_like(weight) * 0.05)
    return calibrated(model, case, 16)


def error_of(actual, expected):
    """The worst of the outputs' L2 errors, each relative to that output's norm."""
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    assert all(a.shape == b.shape and a.dtype == b.dtype and b.norm() > 0 for a, b in pairs)
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


class Failing(logging.Handler):
    """Ulna warns of whatever it leaves to PyTorch."""

    def emit(self, record):
        raise AssertionError(record.getMessage())


@contextmanager
def recorded_models():
    """The models that the backend loads meanwhile. It may leave nothing to PyTorch."""
    models, load = [], api.load

    def recorded_load(*source, **options):
        models.append(load(*source, **options))
        return models[-1]

    failing = mock.patch.object(logging.getLogger("ulna.pytorch"), "handlers", [Failing()])
    with mock.patch.object(api, "load", recorded_load), failing:
        yield models


def dynamic_inputs(case, sizes):
    inputs, others = case.inputs(*sizes), case.inputs(*(n + 1 for n in sizes))
    for x, other in zip(inputs, others, strict=True):
        for axis in (n for n in range(x.ndim) if x.shape[n] != other.shape[n]):
            torch._dynamo.maybe_mark_dynamic(x, axis)
    return inputs


def check_compiled(case, model):
    torch.compiler.reset()
    compiled = torch.compile(
        model, backend="ulna", fullgraph=True, options={"specialize": False, "cache_dir": False}
    )
    errors = []
    with recorded_models() as models:
        for sizes in SIZES:
            inputs = dynamic_inputs(case, sizes)
            errors.append(error_of(compiled(*inputs), model(*inputs)))
    assert len(models) == 1, f"{len(models)} graphs"
    assert models[0].compilations == 1, f"{models[0].compilations} compilations"
    return errors


def check_exported(case, model):
    """A file as `torch.export.save` writes it, decomposed only if Ulna asks for that."""
    program = torch.export.export(model, tuple(dynamic_inputs(case, SIZES[0])))

    def load(program):
        torch.export.save(program, file := io.BytesIO())
        return ulna.load(file.getvalue(), specialize=False, cache_dir=False)

    try:
        loaded = load(program)
    except ulna.UnsupportedError as error:
        assert "run_decompositions" in str(error), error
        print("   ", *str(error).splitlines()[1:-1])
        loaded = load(program.run_decompositions())
    errors = [
        error_of([*map(torch.from_numpy, loaded.run(*inputs).values())], model(*inputs))
        for inputs in (case.inputs(*sizes) for sizes in SIZES)
    ]
    assert loaded.compilations == 1, f"{loaded.compilations} compilations"
    return errors


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--export", action="store_true", help="check saved .pt2 files instead")
    arguments = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    chosen = [name for name in CASES if any(fnmatch(name, glob) for glob in arguments.names)]
    check, failures = check_exported if arguments.export else check_compiled, 0
    for name in chosen:
        started = time.process_time()
        try:
            errors = check(CASES[name], build(CASES[name]))
            assert all(error <= TOLERANCE for error in errors), f"the errors are {errors}"
            verdict = f"error {max(errors):.1e}"
        except Exception as error:
            failures += 1
            verdict = f"FAILED {type(error).__name__}: {str(error)[:600]}"
        print(f"{name:<26}{time.process_time() - started:5.1f} s  {verdict}", flush=True)
    print(f"{len(chosen) - failures} of {len(chosen)} agree with eager PyTorch")
    return int(failures > 0 or not chosen)


if __name__ == "__main__":
    sys.exit(main())
