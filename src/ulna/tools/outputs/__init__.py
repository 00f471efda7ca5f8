"""Summarizing, formatting and saving what a command produces."""
