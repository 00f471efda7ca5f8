"""One generator for each kind of task."""
