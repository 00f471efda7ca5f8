"""Matrix products, convolutions and attention."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any

from ulna.errors import UnsupportedError
from ulna.formats.pt2.operands import computed_in, converted, per_axis
from ulna.formats.pt2.registry import Scalar, Site, operator
from ulna.ir.conditions import require
from ulna.ir.dims import product
from ulna.ir.nodes import Value
from ulna.ops.attention import Attention, window_mask
from ulna.ops.contraction import Conv, FullyConnected, MatMul, matmul, same_pads
from ulna.ops.conv_transpose import ConvTranspose, from_inputs_first
from ulna.ops.einsum import Einsum
from ulna.ops.elementwise import broadcast_shapes, cast, widen
from ulna.ops.movement import Pads, broadcast_to, channels_first, channels_last, check_axis, reshape


@operator("mm bmm matmul mv dot vdot")
def _matmul(site: Site, a: Value, b: Value) -> Value:
    require(a.rank and b.rank, "each operand needs an axis")
    return matmul(a, b)


@operator("addmm baddbmm addmv")
def _addmm(site: Site, x: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    is_bias = b.rank == 2 and x.shape == b.shape[-1:] and x.dtype.kind not in "iu"
    if is_bias and alpha == 1 and beta == 1:
        return MatMul()(a, b, x)
    total = _matmul(site, widen(a), widen(b))
    total = total if alpha == 1 else total * converted(alpha, total.dtype)
    # With a beta of 0, even a NaN in `x` is ignored.
    return total if beta == 0 else total + cast(x, total.dtype) * converted(beta, total.dtype)


@operator("linear")
def _linear(site: Site, x: Value, weight: Value, bias: Value | None = None) -> Value:
    is_vector = bias is not None and bias.shape == weight.shape[:1] and bias.dtype.kind not in "iu"
    if bias is not None and is_vector and weight.rank == 2:
        return FullyConnected()(x, weight, bias)
    total = FullyConnected()(x, weight) if weight.rank == 2 else _matmul(site, x, weight)
    return total if bias is None else total + cast(bias, total.dtype)


@operator("bilinear")
def _bilinear(site: Site, a: Value, b: Value, weight: Value, bias: Value | None = None) -> Value:
    total = Einsum("...i,oij,...j->...o")(widen(a), widen(weight), widen(b))
    return total if bias is None else total + cast(bias, total.dtype)


@operator("_trilinear")
def _trilinear(
    site: Site,
    a: Value,
    b: Value,
    c: Value,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
    unroll_dim: int = 1,
) -> Value:
    """PyTorch's decomposition of `bilinear`: an einsum that lists the axes that each term lacks."""
    rank = a.rank + len(expand1)
    require(rank <= len(ascii_lowercase), "it has too many axes")

    def without(axes: Sequence[int]) -> str:
        absent = {check_axis(axis, rank) for axis in axes}
        return "".join(ascii_lowercase[axis] for axis in range(rank) if axis not in absent)

    terms = ",".join(map(without, (expand1, expand2, expand3)))
    return Einsum(f"{terms}->{without(sumdim)}")(widen(a), widen(b), widen(c))


@operator("outer")
def _outer(site: Site, a: Value, b: Value) -> Value:
    require(a.rank == b.rank == 1, "it needs two vectors")
    dtype = computed_in(site.dtype)
    return cast(a, dtype)[:, None] * cast(b, dtype)


@operator("einsum")
def _einsum(site: Site, equation: str, tensors: Sequence[Value], path: Any = None) -> Value:
    return Einsum(equation)(*tensors)


def _convolved(op: Conv | ConvTranspose, x: Value, weights: Value, bias: Value | None) -> Value:
    """`x` may lack its batch axis."""
    batched = x if x.rank == weights.rank else x[None]
    # Products of small integers are summed in a wider type, which the bias must have too.
    is_apart = x.dtype.kind in "iu"
    image = op(channels_last(batched), weights, *([] if bias is None or is_apart else [bias]))
    if bias is not None and is_apart:
        image += cast(bias, image.dtype)
    return channels_first(image) if batched is x else channels_first(image)[0]


@operator("convolution")
def _convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    require(weight.rank > 2, "the weights need three axes or more")
    strides, margins, dilations, extras = (
        per_axis(each, weight.rank - 2) for each in (stride, padding, dilation, output_padding)
    )
    if not transposed:
        pads: Pads = tuple((margin, margin) for margin in margins)
        return _convolved(Conv(strides, pads, dilations, groups), x, channels_last(weight), bias)
    pads = tuple((margin, margin - extra) for margin, extra in zip(margins, extras, strict=True))
    op = ConvTranspose(strides, pads, dilations, groups)
    return _convolved(op, x, from_inputs_first(weight, groups), bias)


@operator("conv1d conv2d conv3d")
def _conv(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    return _convolution(site, x, weight, bias, stride, padding, dilation, False, [0], groups)


@operator("conv1d.padding conv2d.padding conv3d.padding")
def _conv_with_named_padding(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: str = "valid",
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    require(padding in ("valid", "same"), "the padding is unknown")
    if padding == "valid":
        return _conv(site, x, weight, bias, stride, [0], dilation, groups)
    require(2 < weight.rank <= x.rank + 1, "the operands' ranks do not fit")
    strides, dilations = (per_axis(each, weight.rank - 2) for each in (stride, dilation))
    pads = same_pads(x.shape[2 - weight.rank :], weight.shape[2:], strides, dilations)
    return _convolved(Conv(strides, pads, dilations, groups), x, channels_last(weight), bias)


@operator("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _conv_transpose(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Value:
    geometry = stride, padding, dilation
    return _convolution(site, x, weight, bias, *geometry, True, output_padding, groups)


@operator("scaled_dot_product_attention")
def _attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: Scalar | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise UnsupportedError("it draws random numbers, as in training; call eval() on the module")
    require(min(query.rank, key.rank, value.rank) >= 2, "each operand needs two axes")
    if scale is not None and not isinstance(scale, int | float):
        query, scale = query * converted(scale, query.dtype), 1.0
    rank = max(query.rank, key.rank, value.rank)
    batch = broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))

    def with_four_axes(x: Value) -> Value:
        inner = ((1,) * 3 + x.shape)[-3:]
        return reshape(broadcast_to(x, (*batch, *inner)), (product(batch), *inner))

    masks = [] if attn_mask is None else [attn_mask if rank <= 4 else with_four_axes(attn_mask)]
    if is_causal:
        masks.append(window_mask(query.shape[-2], key.shape[-2], 0, None, 0))
    query, key, value = map(with_four_axes, (query, key, value))
    if query.shape[1] == 1:
        query = broadcast_to(query, (query.shape[0], key.shape[1], *query.shape[2:]))
    # A causal mask leaves each query its first key.
    op = Attention(scale, zero_masked_rows=attn_mask is not None)
    result = op(query, key, value, *masks)
    return reshape(result, (*batch, *result.shape[1:])[-rank:])


@operator("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: Scalar | None = None,
) -> Value:
    return _attention(site, query, key, value, attn_mask, dropout_p, is_causal, scale)
