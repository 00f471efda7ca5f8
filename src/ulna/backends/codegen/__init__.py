"""What the backends that generate code share: fusion, places, and the arithmetic of elements."""
