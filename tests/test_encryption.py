import hashlib

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwcrypto import jwe, jwk

from shadowflow import EncryptionService, NoopEncryptionService, PublicKeyEncryptionService
from shadowflow.encryption import DecryptionError, InvalidKeyError, decrypt

PLAINTEXT = "größer " * 1000


def serialize_public_key(key, encoding=serialization.Encoding.PEM):
    return key.public_key().public_bytes(encoding, serialization.PublicFormat.SubjectPublicKeyInfo)


def serialize_private_key(key):
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def test_jwcrypto_decrypts_token(encryption, private_key):
    token = jwe.JWE()
    token.deserialize(
        encryption.encrypt(PLAINTEXT), jwk.JWK.from_pem(serialize_private_key(private_key))
    )
    fingerprint = (
        hashlib.sha256(serialize_public_key(private_key, serialization.Encoding.DER))
        .digest()[:8]
        .hex()
    )
    assert token.payload.decode() == PLAINTEXT
    assert token.jose_header == {"alg": "RSA-OAEP-256", "enc": "A256GCM", "kid": fingerprint}


def test_key_accepts_bytes_str_and_path_with_bom_and_crlf(private_key, tmp_path):
    pem = serialize_public_key(private_key)
    (tmp_path / "key.pem").write_bytes(b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"))
    for key in (pem, pem.decode(), tmp_path / "key.pem"):
        service = PublicKeyEncryptionService(key)
        assert isinstance(service, EncryptionService)
        assert decrypt(service.encrypt(PLAINTEXT), serialize_private_key(private_key)) == PLAINTEXT


def test_decrypt_selects_key_by_fingerprint(encryption, private_key):
    token, other_key = encryption.encrypt(""), rsa.generate_private_key(65537, 2048)
    assert decrypt(token, other_key, private_key) == ""
    assert token != encryption.encrypt("")
    with pytest.raises(DecryptionError, match=f"no key .* {encryption.key_fingerprint}"):
        decrypt(token, other_key)
    with pytest.raises(InvalidKeyError, match="public key"):
        decrypt(token, serialize_public_key(private_key))


@pytest.mark.parametrize("segment_index", range(5))
@pytest.mark.parametrize("char_index", [0, -1])
def test_tampered_token_is_rejected(encryption, private_key, segment_index, char_index):
    segments = [list(segment) for segment in encryption.encrypt(PLAINTEXT).split(".")]
    segments[segment_index][char_index] = "B" if segments[segment_index][char_index] != "B" else "C"
    with pytest.raises(DecryptionError, match="damaged"):
        decrypt(".".join(map("".join, segments)), private_key)


@pytest.mark.parametrize(
    ("create_key", "cause"),
    [
        (lambda _: rsa.generate_private_key(65537, 1024).public_key(), "1024 bits"),
        (lambda _: serialize_public_key(ec.generate_private_key(ec.SECP256R1())), "RSA"),
        (lambda key: key, "private key"),
        (serialize_private_key, "private key"),
        (lambda _: "key.pub.pem", "pathlib.Path"),
    ],
)
def test_invalid_key_error_names_cause(private_key, create_key, cause):
    with pytest.raises(InvalidKeyError, match=cause):
        PublicKeyEncryptionService(create_key(private_key))


@pytest.mark.parametrize("suffix", ["=", "==", "!", "é", "+A", "/A"])
def test_non_base64url_character_is_rejected(encryption, private_key, suffix):
    with pytest.raises(DecryptionError, match="not a shadowflow token"):
        decrypt(encryption.encrypt(PLAINTEXT) + suffix, private_key)


def test_noop_is_base64():
    assert NoopEncryptionService().encrypt("é") == "w6k="
