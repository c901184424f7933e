"""A query cache whose entries cannot be found from a guess of one text."""

import hmac
from collections.abc import Iterable, Mapping
from pathlib import Path

from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.cache import QueryCache
from mimir_dlm_plugin.utils.key_derivation import compute_key_id


class KeyedQueryCache(QueryCache):
    """A plain digest is a fast hash of a query's tokens, so enumeration finds a short secret in a known text."""

    def __init__(self, directory: Path, key: bytes) -> None:
        super().__init__(directory / f"keyed-{compute_key_id(key)}")
        self._key = key

    def get(self, fingerprint: str, digests: Iterable[bytes]) -> dict[bytes, Array]:
        digest_by_mac = {self._compute_mac(digest): digest for digest in digests}
        return {digest_by_mac[mac]: result for mac, result in super().get(fingerprint, digest_by_mac).items()}

    def put(self, fingerprint: str, results: Mapping[bytes, Array]) -> None:
        super().put(fingerprint, {self._compute_mac(digest): result for digest, result in results.items()})

    def _compute_mac(self, digest: bytes) -> bytes:
        return hmac.digest(self._key, digest, "sha256")
