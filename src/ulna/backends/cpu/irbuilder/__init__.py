"""The IR builder, in which kernels are written. Only it and `isa` contain LLVM's syntax."""
