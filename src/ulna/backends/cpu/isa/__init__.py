"""The instruction sets, a file for each architecture. `host` says what this CPU has."""
