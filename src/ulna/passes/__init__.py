"""The graph optimizer. Each file has a few related rewrites, and `pipeline` puts them in order."""
