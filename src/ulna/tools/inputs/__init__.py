"""Turning a command's arguments, files and noise into a model's input arrays."""
