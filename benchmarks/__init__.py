"""Ulna beside other engines. Run a module from the repository's root, with `python -m`."""
