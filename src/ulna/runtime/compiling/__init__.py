"""From a graph to a `Program`. A warm load imports only the light modules here."""
