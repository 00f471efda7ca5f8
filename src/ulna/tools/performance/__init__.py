"""`ulna bench` and `ulna profile`: timing whole runs and single kernels."""
