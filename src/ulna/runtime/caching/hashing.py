"""The hash of the cache's keys, checksums and contents."""

import hashlib


def hash_of(data: bytes | memoryview) -> bytes:
    """A cryptographic hash of 32 bytes."""
    return hashlib.sha256(data).digest()
