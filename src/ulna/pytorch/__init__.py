"""`torch.compile(module, backend="ulna")`. PyTorch finds `backend.ulna` by its entry point.

Dynamo captures a graph, and AOTAutograd turns it into functional ATen operators. `partition` cuts
that into segments, between the operators that must stay in PyTorch. A `segment` is compiled for
the weights that it is called with, and `weights` notices when those change. `strides` and `views`
pass tensors that are not contiguous. `mutations` handles the inputs that a graph changes, and
`overlaps` and `offsets` find the graphs that need PyTorch's own memory. `interpolation` stops
AOTAutograd from decomposing a resize.
"""
