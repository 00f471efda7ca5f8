"""Rewrites, one to a file. `pipeline` puts them in order."""
