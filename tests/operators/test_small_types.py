"""Conversions of the small types against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from ulna.ir.nodes import constant
from ulna.ops.known import known
from ulna.ops.small_types import convert

FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS += ["float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def converted(array, name, **options):
    return known(convert(constant(array), np.dtype(name), **options))


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("name", FLOATS)
def test_every_half_rounds_as_ml_dtypes_does(name, source):
    x = HALVES[~np.isnan(HALVES)].astype(source)
    greatest = float(ml_dtypes.finfo(name).max)
    for saturates, bounded in ((False, x), (True, np.clip(x, -greatest, greatest))):
        result = converted(converted(x, name, saturates=saturates), "float32")
        expected = bounded.astype(name).astype(np.float32)
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_array_equal(np.signbit(result[x == 0]), np.signbit(expected[x == 0]))


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_integers_wrap(name):
    x = np.arange(-20, 20, dtype=np.int32)
    result = converted(converted(x, name), "int32")
    np.testing.assert_array_equal(result, x.astype(name).astype(np.int32))


@pytest.mark.parametrize(
    ("rounding", "exponents"),
    [
        ("up", [-127, 0, 1, 1, 127]),
        ("down", [-127, 0, 0, 0, 127]),
        ("nearest", [-127, 0, 0, 1, 127]),
    ],
)
def test_powers_of_two(rounding, exponents):
    x = np.float32([0, 1, 1.25, 1.5, np.inf])
    result = converted(converted(x, "float8_e8m0fnu", power_rounding=rounding), "float64")
    np.testing.assert_array_equal(np.log2(result), exponents)
