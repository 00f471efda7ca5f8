"""The intermediate representation (IR): an immutable dataflow graph of typed tensors.

Start with `nodes`, which defines `Op`, `Node` and `Value`, and then `graph`. `types` has tensor
types, `dims` symbolic sizes, and `rewrite` the machinery that passes are built on.
"""
