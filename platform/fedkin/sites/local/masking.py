"""A site's own key, and the masks that it shares with each other site.

Each two sites derive a secret from their keys by X25519. HKDF turns that into a key for one sum,
and ChaCha20 into a mask, which the site with the earlier name adds and the other subtracts.
"""

import hmac
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedkin.sites.protocol.refusal import SiteRefusal
from fedkin.sites.protocol.sums import WORD, VectorLayout
from fedkin.storage import files, formats

KEY_BYTES = 32


class SiteKey:
    """A site's private key. Public keys and proofs are given in hexadecimal."""

    def __init__(self, site: str, secret: bytes) -> None:
        self.site = site
        self._secret = secret
        self._key = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw().hex()

    @classmethod
    def stored(cls, site: str, path: Path) -> "SiteKey":
        """Read the key in a file. The first time, the site makes it, so nobody else has seen it."""
        if not path.exists():
            umask = os.umask(0o077)
            try:
                files.write_versioned(path, formats.SITE_KEY, {"key": os.urandom(KEY_BYTES).hex()})
            finally:
                os.umask(umask)
        return cls(site, bytes.fromhex(files.read_versioned(path, formats.SITE_KEY, "key")["key"]))

    def digest(self, content: bytes) -> str:
        """Return a hash that may leave the site, since nobody else can test a guess against it."""
        key = _derived(self._secret, None, b"fedkin-digest-1")
        return hmac.digest(key, content, "sha256").hex()

    def excuse(self, peer_key: str, decliner: str, study: str) -> str:
        """Return the proof that a site has declined a study. Only it and one peer can make this."""
        key = _derived(self._shared_with(peer_key), None, b"fedkin-excuse-1")
        return hmac.digest(key, f"{study} {decliner}".encode(), "sha256").hex()

    def mask(
        self, words: np.ndarray, layout: VectorLayout, keys: Mapping[str, str], context: bytes
    ) -> np.ndarray:
        """Return a vector under its masks.

        Args:
            words: The site's vector, as the layout has flattened it.
            layout: The layout of the sum.
            keys: The public key of each site on the roster.
            context: The hash of the occasion and of the roster.
        """
        for peer, peer_key in keys.items():
            if peer != self.site:
                key = _derived(self._shared_with(peer_key), context, b"fedkin-sum-1")
                words = layout.add(words, _stream(key, len(words)), subtract=peer < self.site)
        return words

    def _shared_with(self, peer_key: str) -> bytes:
        try:
            return self._key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(peer_key)))
        except ValueError as error:
            raise SiteRefusal("the key of another site is not valid") from error


def _derived(secret: bytes, salt: bytes | None, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), KEY_BYTES, salt, purpose).derive(secret)


def _stream(key: bytes, words: int) -> np.ndarray:
    """Return the start of a key's stream. The nonce is zero, since each key is used once."""
    cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
    return np.frombuffer(cipher.update(bytes(words * WORD.itemsize)), WORD)
