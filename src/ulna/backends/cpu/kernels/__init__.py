"""The kernel generators, each written once for every instruction set and number type."""
