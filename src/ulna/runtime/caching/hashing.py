"""The hash of the cache's keys, checksums and contents."""

from _blake2 import blake2b

# SHA-256 is about twice as fast, but importing `hashlib` loads OpenSSL, which takes 3 ms.
_WORTH_OPENSSL = 512 << 10


def hash_of(data: bytes | memoryview) -> bytes:
    """A cryptographic hash of 32 bytes."""
    if len(data) < _WORTH_OPENSSL:
        return blake2b(data, digest_size=32).digest()
    import hashlib

    return hashlib.sha256(data).digest()
