"""The error bound that every backend keeps on float32 sums, products and convolutions."""

# A result is within this many times the sum of the magnitudes of its own terms.
TOLERANCE = 1e-4
# The relative error of one float32 rounding is at most this.
ROUNDING = 2.0**-24
# A sum of n terms, added in any order, errs by at most n roundings. Longer sums than this are
# added in blocks, or in float64.
LONGEST_PLAIN_SUM = 1536
