"""The parts of `algorithms/stored_blocks`, the GEMM for weights in block formats.

operators    which nodes it takes, and their weights as rows of blocks
packing      the weights' layout in panels
decoding     reading codes and scales from a panel, for any block format
inputs       quantizing the inputs
microkernel  the products of a register tile

A *code* is a weight's stored integer, and a *block* is the weights that a format stores together.
The depth is cut in three ways, from the finest up:

step         four inputs, which one lane of a dot-product instruction takes
span         the inputs whose products are summed before they get their multiplier (see `inputs`)
run          up to 32 weights with one scale, whose integer sum is then added to the float total
"""
