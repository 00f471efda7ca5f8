"""Layout and window attributes of convolutions and pools.

ONNX tensors are channels-first (NCHW), and Ulna's operators take them channels-last (NHWC).
"""

from __future__ import annotations

from collections.abc import Sequence

from ulna.formats.onnx.node import OnnxNode
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, Shape, is_static
from ulna.ir.nodes import Value
from ulna.ops.contraction import same_pads
from ulna.ops.movement import Pads


def pad_pairs(pads: Sequence[Dim], rank: int) -> Pads:
    """`(before, after)` for each axis. ONNX lists all the befores, and then all the afters."""
    require(len(pads) == 2 * rank, f"{rank} axes need {2 * rank} pads, not {len(pads)}")
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def strides_and_dilations(node: OnnxNode, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The strides and the dilations."""
    strides, dilations = (
        node.integers(name, ()) or (1,) * rank for name in ("strides", "dilations")
    )
    require(len(strides) == len(dilations) == rank, f"it needs {rank} strides and dilations")
    return strides, dilations


def kernel_shape(node: OnnxNode, x: Value, w: Value) -> Shape:
    """The spatial sizes of the weights `w`, checked against the attribute if it is there."""
    require(x.rank == w.rank > 2, "the input and the weights need one rank, of at least 3")
    kernel, stated = w.shape[2:], node.integers("kernel_shape", ())
    fits = not stated or not is_static(kernel) or stated == kernel
    require(fits, f"kernel_shape is {list(stated)}, but the weights have {list(kernel)}")
    return kernel


def auto_pad(node: OnnxNode) -> str:
    return (
        node.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""), "") or "NOTSET"
    )


def window_geometry(
    node: OnnxNode, sizes: Sequence[Dim], kernel: Sequence[Dim]
) -> tuple[tuple[int, ...], Pads, tuple[int, ...]]:
    """The strides, pads and dilations of a window that slides over spatial `sizes`."""
    rank, mode = len(sizes), auto_pad(node)
    require(len(kernel) == rank, f"a kernel of {list(kernel)} does not fit {rank} spatial axes")
    strides, dilations = strides_and_dilations(node, rank)
    listed = node.integers("pads", ())
    if mode.startswith("SAME"):
        pads = same_pads(sizes, kernel, strides, dilations)
        return strides, pads if mode == "SAME_UPPER" else tuple((b, a) for a, b in pads), dilations
    return (
        strides,
        pad_pairs(listed if listed and mode == "NOTSET" else (0,) * 2 * rank, rank),
        dilations,
    )
