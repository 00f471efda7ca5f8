"""The parts of `algorithms/stored_blocks`, the GEMM for weights in block formats.

operators    which nodes it takes, and their weights as rows of blocks
packing      the weights' layout in panels
decoding     reading codes and scales from a panel, for any block format
inputs       quantizing the inputs
microkernel  the products of a register tile
"""
