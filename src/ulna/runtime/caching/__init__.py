"""The compile cache, its keys, and the store of packed weights."""
