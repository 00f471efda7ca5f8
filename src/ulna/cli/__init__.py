"""The `ulna` command."""
