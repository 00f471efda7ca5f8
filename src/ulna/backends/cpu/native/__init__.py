"""Compiled code at run time: linking, loading, worker threads and calls. None of it needs LLVM."""
