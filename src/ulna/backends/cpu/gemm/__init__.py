"""Convolutions and matrix products, which take most of a model's time.

    problem      `GemmProblem`: one description of both
    algorithm    what an algorithm must provide
    algorithms/  one module for each algorithm: its condition, cost, packing and microkernel
    schedule     lists the candidates and picks one: algorithm, register tile, loop order, unrolling
    tile_cost    the estimate for a register tile
    operands     which dot-product instruction applies, and converting the operands for it
    kernel       the loops round a microkernel, and the epilogue
    blocks/      the parts of the algorithm for weights in block formats, such as GGUF's
    scaled       the base of the algorithms for `precision="float16"`

The other modules serve particular algorithms.
"""
