"""The typed vector vocabulary that kernels are written in. Only it and `isa` know LLVM."""
