"""Translations of ONNX operators, one file for each family. Every file here is loaded."""
