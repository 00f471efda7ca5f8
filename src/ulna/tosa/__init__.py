"""TOSA 1.0: the code that the `.tosa` format and the `tosa` backend share.

`operators` defines each TOSA operator in terms of Ulna's operators, for reading a file. `mapping`
translates Ulna's operators to TOSA's, for writing one. Every operator that the mapping emits goes
through the same checks as one that is read: those of `signatures` and `operators`.
"""
