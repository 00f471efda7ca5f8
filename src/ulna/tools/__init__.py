"""The library behind the `ulna` command. The compatibility APIs and benchmarks use it too."""
