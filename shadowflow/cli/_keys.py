"""Generates and loads keys, and decrypts payloads with them."""

import base64
import getpass
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from .. import encryption
from .._comparison import PAYLOAD_VERSION
from .._terminal import CommandError
from ..encryption import NOOP_PREFIX, DecryptionError, InvalidKeyError, decrypt, load_private_key


def run_keygen(name: str) -> int:
    if not os.path.basename(name):
        raise CommandError("NAME must be a file name without an extension, such as keys/shadow")
    key = rsa.generate_private_key(public_exponent=65537, key_size=3072)
    private_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
    public_pem = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    files = (f"{name}.pem", 0o600, private_pem), (f"{name}.pub.pem", 0o644, public_pem)
    with ExitStack() as rollback:  # write both files or neither
        for path, mode, pem in files:
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            except FileExistsError:
                raise CommandError(f"{path} exists, and keygen never overwrites") from None
            rollback.callback(os.unlink, path)
            with open(descriptor, "wb") as file:
                file.write(pem)
        rollback.pop_all()
    print(f"private key  {name}.pem  (keep it off the servers)")
    print(f"public key   {name}.pub.pem  (give it to the application)")
    print(f"fingerprint  {encryption.PublicKeyEncryptionService(public_pem).key_fingerprint}")
    return 0


def load_key_file(path: str) -> rsa.RSAPrivateKey:
    pem = Path(path).read_bytes()
    passphrase = os.environ.get("SHADOWFLOW_KEY_PASSPHRASE")
    if b"ENCRYPTED" in pem and not passphrase:
        if not sys.stderr.isatty():
            raise CommandError(f"{path}: the key needs a passphrase; set SHADOWFLOW_KEY_PASSPHRASE")
        passphrase = getpass.getpass(f"Passphrase for {path}: ")
    try:
        return load_private_key(pem, passphrase)
    except InvalidKeyError as error:
        raise CommandError(f"{path}: {error}") from None


def decrypt_payload(token: str, keys: list[rsa.RSAPrivateKey]) -> dict[str, Any]:
    """Decrypt and validate a payload. It is untrusted: anyone with the public key can write one."""
    try:
        text = base64.b64decode(token) if token.startswith(NOOP_PREFIX) else decrypt(token, *keys)
        payload: dict[str, Any] = json.loads(text)
        if payload["v"] not in range(1, PAYLOAD_VERSION + 1):
            raise DecryptionError(f"payload format {payload['v']} needs a newer shadowflow")
        entries = payload.setdefault("differences", [])
        if (
            all(type(entry["path"]) is type(entry["kind"]) is str for entry in entries)
            and type(payload.get("error", {})) is dict
            and type(payload.get("masked_paths", [])) is type(payload.get("logs", [])) is list
        ):
            return payload
    except DecryptionError:
        raise
    except ValueError, TypeError, KeyError, RecursionError:
        pass
    raise DecryptionError("the token is damaged, or holds no shadowflow payload")
