"""Identifies a set of texts without a fast hash, from which a short secret in a known text is found by enumeration."""

import hashlib
import hmac

# scrypt takes about 0.1 s and 32 MB with these parameters, and so does each guess of the texts.
_COST, _BLOCK_SIZE = 2**15, 8


def derive_key(digest: str) -> bytes:
    """Return a key that only a holder of all the texts behind `digest` can compute. Never store it."""
    return hashlib.scrypt(digest.encode(), salt=b"mimir-dlm", n=_COST, r=_BLOCK_SIZE, p=1, maxmem=2**26, dklen=32)


def compute_key_id(key: bytes) -> str:
    """Return an identifier of `key` that may be stored."""
    return hmac.digest(key, b"identifier", "sha256").hex()[:32]
