"""TOSA 1.0, as the `.tosa` format and the `tosa` backend both need it.

`operators` says what each TOSA operator computes, in Ulna's operators; `mapping` goes the other
way. The mapping checks all that it makes with `operators` and `signatures`, as the reader does.
"""
