"""The part of `onnxruntime.transformers` that optimum needs to run a model.

Under `ulna exec` this package is used only if ONNX Runtime, with the whole package, is absent.
"""
