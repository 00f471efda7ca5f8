"""Benchmarks of Ulna against other engines. Run each from the repository's root with `python -m`.

A *peer* is another engine that reads the same file. A model's *own engine* is the usual one for its
format, LiteRT or ONNX Runtime, and supplies the expected outputs. A *catalog* is a folder of models
with a `catalog.json`, which `fetch` makes.
"""
