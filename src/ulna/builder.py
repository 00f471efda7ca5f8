"""The `ulna.Builder`."""
