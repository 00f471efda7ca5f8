"""From a graph to kernel launches: what is fused, where each tensor lives, and in what order."""
