"""Encrypts logged values, so that only the holder of a private key can read them.

A token is a compact JWE (RFC 7516) with `RSA-OAEP-256` and `A256GCM`.
"""

import base64
import hashlib
import json
import os
from pathlib import Path
from typing import Protocol, runtime_checkable

from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey, RSAPublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

__all__ = [
    "DecryptionError",
    "EncryptionService",
    "InvalidKeyError",
    "NoopEncryptionService",
    "PublicKeyEncryptionService",
    "decrypt",
    "load_private_key",
]

_ALGORITHMS = {"alg": "RSA-OAEP-256", "enc": "A256GCM"}
_OAEP = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), label=None)
_TAG_BYTES = 16
NOOP_PREFIX = "eyJ2Ijo"  # {"v": in base64, which starts each payload and corpus header

Pem = str | bytes | Path


class InvalidKeyError(ValueError):
    """A key cannot be parsed, or has the wrong type or size."""


class DecryptionError(ValueError):
    """A token cannot be decrypted. `key_fingerprint` identifies its key, if that is known."""

    def __init__(self, message: str, key_fingerprint: str | None = None) -> None:
        super().__init__(message)
        self.key_fingerprint = key_fingerprint


class MissingKeyError(DecryptionError):
    """None of the given keys has the token's fingerprint."""


@runtime_checkable
class EncryptionService(Protocol):
    """Any object with `encrypt`. An optional `key_fingerprint` attribute is also logged."""

    def encrypt(self, plaintext: str) -> str: ...


class NoopEncryptionService:
    """Encodes as base64, without encryption. For development only."""

    def encrypt(self, plaintext: str) -> str:
        return base64.b64encode(plaintext.encode()).decode()


class PublicKeyEncryptionService:
    """Encrypts to an RSA public key of 2048 bits or more: an object, PEM text, or a `Path`."""

    def __init__(self, key: RSAPublicKey | Pem) -> None:
        self._key = _load_public_key(key)
        self.key_fingerprint = _compute_fingerprint(self._key)
        header = json.dumps({**_ALGORITHMS, "kid": self.key_fingerprint}, separators=(",", ":"))
        self._header = _encode_segment(header.encode())

    def encrypt(self, plaintext: str) -> str:
        random_bytes = os.urandom(44)
        content_key, nonce = random_bytes[:32], random_bytes[32:]
        output = AESGCM(content_key).encrypt(nonce, plaintext.encode(), self._header)
        ciphertext, tag = output[:-_TAG_BYTES], output[-_TAG_BYTES:]
        segments = self._key.encrypt(content_key, _OAEP), nonce, ciphertext, tag
        return b".".join([self._header, *map(_encode_segment, segments)]).decode()


def decrypt(token: str, *private_keys: RSAPrivateKey | Pem) -> str:
    """Decrypt `token` with the key whose fingerprint is in its header.

    Parsing a PEM key takes tens of milliseconds; for many tokens call `load_private_key` once.
    """
    segments = token.strip().split(".")
    try:
        header_json, wrapped_key, nonce, ciphertext, tag = map(_decode_segment, segments)
        header = json.loads(header_json)
        fingerprint = str(header["kid"])
    except ValueError, TypeError, KeyError, RecursionError:
        raise DecryptionError("the token is damaged, or is not a shadowflow token") from None
    if any(header.get(name) != value for name, value in _ALGORITHMS.items()):
        raise DecryptionError("the token does not use RSA-OAEP-256 with A256GCM", fingerprint)
    for key in map(load_private_key, private_keys):
        if _compute_fingerprint(key.public_key()) == fingerprint:
            try:
                cipher = AESGCM(key.decrypt(wrapped_key, _OAEP))
                return cipher.decrypt(nonce, ciphertext + tag, segments[0].encode()).decode()
            except ValueError, InvalidTag:
                message = f"the token for key {fingerprint} is damaged or was tampered with"
                raise DecryptionError(message, fingerprint) from None
    raise MissingKeyError(f"no key was given with the fingerprint {fingerprint}", fingerprint)


def load_private_key(key: RSAPrivateKey | Pem, passphrase: str | None = None) -> RSAPrivateKey:
    """Load an RSA private key. `passphrase` is used only if the key is encrypted."""
    loaded_key: object = key
    if isinstance(key, Pem):
        pem = _read_pem(key)
        if b"PUBLIC KEY-----" in pem and b"PRIVATE KEY-----" not in pem:
            raise InvalidKeyError("this is a public key; decryption requires the private key")
        password = (passphrase or "").encode() if b"ENCRYPTED" in pem else None
        if password == b"":
            raise InvalidKeyError("the key needs a passphrase")
        try:
            loaded_key = serialization.load_pem_private_key(pem, password)
        except ValueError, UnsupportedAlgorithm:
            message = "the passphrase is wrong" if password else "this is not a PEM private key"
            raise InvalidKeyError(message) from None
    if not isinstance(loaded_key, RSAPrivateKey):
        raise InvalidKeyError(f"expected an RSA private key, got {type(loaded_key).__name__}")
    return loaded_key


def _load_public_key(key: object) -> RSAPublicKey:
    pem = _read_pem(key) if isinstance(key, Pem) else None
    if isinstance(key, RSAPrivateKey) or (pem and b"PRIVATE KEY-----" in pem):
        raise InvalidKeyError("this is a private key; give the application only the public key")
    if pem is not None:
        try:
            key = serialization.load_pem_public_key(pem)
        except ValueError, UnsupportedAlgorithm:
            message = "this is not a PEM public key; to read a file, pass a pathlib.Path"
            raise InvalidKeyError(message) from None
    if not isinstance(key, RSAPublicKey):
        raise InvalidKeyError(f"expected an RSA public key, got {type(key).__name__}")
    if key.key_size < 2048:
        raise InvalidKeyError(f"the key has {key.key_size} bits; the minimum is 2048")
    return key


def _read_pem(pem: Pem) -> bytes:
    if isinstance(pem, Path):
        return pem.read_bytes()
    return pem.encode() if isinstance(pem, str) else pem


def _compute_fingerprint(key: RSAPublicKey) -> str:
    key_format = serialization.PublicFormat.SubjectPublicKeyInfo
    return hashlib.sha256(key.public_bytes(serialization.Encoding.DER, key_format)).hexdigest()[:16]


def _encode_segment(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data, padded=False)


def _decode_segment(text: str) -> bytes:
    """Decode base64url. Other characters and non-zero padding bits raise `ValueError`."""
    return base64.b64decode(text, b"-_", padded=False, ignorechars=b"", canonical=True)
