"""Names that an earlier manual gave to operators and their parameters still work."""

from ulna.ops import attention, normalization


def test_an_earlier_name_gives_the_same_operator():
    assert normalization.Standardize((1,), 0.1) == normalization.LayerNorm((1,), 0.1)
    assert attention.Rotate(interleaved=True) == attention.RotaryEmbedding(True)


def test_an_earlier_name_sets_and_reads_the_same_parameter():
    op = attention.Attention(zeroes_blind=False, zeroes_nan=True)
    assert op == attention.Attention(zero_masked_rows=False, zero_nan_weights=True)
    assert (op.zeroes_blind, op.zeroes_nan) == (False, True)
