"""The fused form of `nn.TransformerEncoderLayer`.

PyTorch chooses it under `no_grad`, even while it compiles, and has no decomposition of it.
"""

from __future__ import annotations

from ulna.formats.pt2.registry import Site, operator
from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL
from ulna.ops.activations import Gelu
from ulna.ops.attention import Attention
from ulna.ops.contraction import FullyConnected
from ulna.ops.elementwise import Clamp, cast, widen
from ulna.ops.movement import reshape, transpose
from ulna.ops.normalization import LayerNorm

# The `mask_type` of a mask with a row of keys for each sequence.
_KEY_PADDING = 1


def _linear(x: Value, weight: Value, bias: Value) -> Value:
    return FullyConnected()(x, widen(weight), widen(bias))


@operator("_transformer_encoder_layer_fwd")
def _encoder_layer(
    site: Site,
    src: Value,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    proj_weight: Value,
    proj_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Value,
    norm_bias_1: Value,
    norm_weight_2: Value,
    norm_bias_2: Value,
    ffn_weight_1: Value,
    ffn_bias_1: Value,
    ffn_weight_2: Value,
    ffn_bias_2: Value,
    mask: Value | None = None,
    mask_type: int | None = None,
) -> Value:
    require(src.rank == 3, "its input needs three axes")
    require(num_heads > 0 and embed_dim % num_heads == 0, "the heads must divide the embedding")
    # Unlike elsewhere in PyTorch, a float mask is not added: it hides the keys where it is not 0.
    masks = [] if mask is None else [~cast(mask, BOOL)]
    if masks and mask_type == _KEY_PADDING:
        masks = [reshape(masks[0], (src.shape[0], 1, 1, src.shape[1]))]

    def attend(x: Value) -> Value:
        shape = (*x.shape[:2], 3, num_heads, embed_dim // num_heads)
        qkv = transpose(reshape(_linear(x, qkv_weight, qkv_bias), shape), (2, 0, 3, 1, 4))
        heads = Attention(zero_masked_rows=False)(qkv[0], qkv[1], qkv[2], *masks)
        return _linear(reshape(transpose(heads, (0, 2, 1, 3)), x.shape), proj_weight, proj_bias)

    def feed_forward(x: Value) -> Value:
        activation = Gelu() if use_gelu else Clamp(0)
        return _linear(activation(_linear(x, ffn_weight_1, ffn_bias_1)), ffn_weight_2, ffn_bias_2)

    def normalized(x: Value, weight: Value, bias: Value) -> Value:
        return LayerNorm((2,), eps)(x) * widen(weight) + widen(bias)

    x = widen(src)
    blocks = (attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)
    for block, weight, bias in blocks:
        if norm_first:
            x += block(normalized(x, weight, bias))
        else:
            x = normalized(x + block(x), weight, bias)
    return x
