"""Language models: from a checkpoint to a decoder graph, and from a prompt to text."""
