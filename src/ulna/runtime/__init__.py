"""What runs a graph: placement, memory, and `Model`."""
