"""Tools for those who work on Ulna. Run each from the repository's root, with `python -m`."""
