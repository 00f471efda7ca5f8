"""Import this before timm, torchvision or transformers."""

import torch

# A torchvision that was built for CUDA cannot load its operators beside PyTorch's CPU build, and
# then fails to import unless these two are declared.
try:
    import torchvision  # noqa: F401
except RuntimeError:
    for name in ("nms", "qnms"):
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        torch.library.define(f"torchvision::{name}", schema)
