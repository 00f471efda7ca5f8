"""The shader generators, one for each kind of statement."""
