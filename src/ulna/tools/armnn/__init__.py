"""Arm NN's names, reports and text files, for `ulna.pyarmnn` and `ulna execute-network`."""
