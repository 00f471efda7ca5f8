"""Fused attention: scores, softmax and weighted sum a block of keys at a time (FlashAttention).

    problem    which nodes it takes, and their sizes
    lowering   the operators that replace such a node
    schedule   register tiles, blocks, and which of the two kernels runs
    operands   what both kernels share: addressing, masks, the online softmax and the last step
    tiles      the kernel for many queries, with a query in each lane
    products   its two products, in float32 or in 16-bit integers
    rows       the kernel for a few queries, with the head size along the lanes
    cache_copy carries a KV cache over to a new buffer

Both kernels read keys and values in the usual `[keys, size]` order, with any strides between rows,
so a KV cache is never repacked.

A *record* is the online softmax's state for one query: its weighted sum of values, and then its
`Statistic`s. A *split* is the part of one head's keys that a work item of the row kernel takes.
"""
