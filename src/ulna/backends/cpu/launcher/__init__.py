"""The generated code round the kernels: the main function, Python's way in, threads and signals."""
