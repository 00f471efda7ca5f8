"""The intermediate representation: `dims`, `types`, `nodes`, `graph`, `rewrite` and `verify`."""
