"""Shared by the code-generating backends: operator fusion, buffer views and elementwise math."""
