"""The operators, one file for each family, and the analyses that are defined on them."""
