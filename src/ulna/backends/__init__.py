"""The backend interface, and the backends that come with Ulna."""
