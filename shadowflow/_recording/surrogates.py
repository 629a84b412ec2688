"""Replaces each credential in a case with a surrogate, the same one wherever it occurs.

A surrogate has its secret's length and format, so the application parses it, and looks it up in
the recording, as it did the secret.
"""

import html
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from hashlib import shake_256
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any
from urllib.parse import quote_plus

from .._context import get_context
from .._values.decoding import decompress
from .._values.paths import UnreadableError
from .redaction import is_credential_name, mask_secret

_SEPARATORS = " $+-./:=_|"
# A checkbox may have a credential's name, such as `remember_password`.
_FLAG_VALUES = frozenset({"true", "false", "on", "off", "yes", "no", "0", "1"})
_HEX_TEXT = re.compile(r"[0-9a-f-]+")
_MIN_SEARCHED_LENGTH = 6  # a shorter secret is replaced only in the field that holds it
_MIN_UNIQUE_LENGTH = 16  # a shorter one could be a part of an unrelated word or number
_ESCAPE_FUNCTIONS: tuple[Callable[[str], str], ...] = (
    str,
    html.escape,
    lambda text: html.escape(text).replace("&#x27;", "&#39;").replace("&quot;", "&#34;"),  # Jinja
    lambda text: json.dumps(text)[1:-1],
    lambda text: quote_plus(text, errors="replace"),
)


class Surrogates(dict[str, str]):
    """One case's surrogates, by secret. `replace_secret` adds to the one in the context."""

    def replace_secrets(self, data: Any) -> Any:
        """Return serialized `data` with each secret replaced, also inside of text and bytes."""
        if not self:
            return data
        substrings = {
            encode(escape(secret)): encode(escape(surrogate))
            for secret, surrogate in self.items()
            if len(secret) >= _MIN_UNIQUE_LENGTH or not secret.isalpha()
            for escape in _ESCAPE_FUNCTIONS
            for encode in (_encode_as_latin1, str)
        }
        secrets = sorted(substrings, key=len, reverse=True)

        def replace_substrings(text: str) -> str:
            for secret in [secret for secret in secrets if secret in text]:
                text = _replace_substring(text, secret, substrings[secret])
            return text

        return self._replace_values(data, replace_substrings)

    def _replace_values(self, data: Any, replace: Callable[[str], str]) -> Any:
        if type(data) is str:
            return data if len(data) < _MIN_SEARCHED_LENGTH else self.get(data) or replace(data)
        if type(data) is list:
            return [self._replace_values(item, replace) for item in data]
        if type(data) is not dict:
            return data
        match data:
            case {"$bytes": str(text)} | {"$bytearray": str(text)}:
                return dict.fromkeys(data, self._replace_bytes(bytes.fromhex(text), replace).hex())
            case {"body": [str(text), bool(is_json), str(encoding)]}:  # in a stored result
                with suppress(ValueError, UnreadableError):
                    content = b64decode(text, validate=True)
                    if (decoded := decompress(content, encoding)) is not None:
                        content, encoding = decoded, ""
                    content = self._replace_bytes(content, replace)
                    return {"body": [b64encode(content).decode(), is_json, encoding]}
        return {replace(key): self._replace_values(item, replace) for key, item in data.items()}

    def _replace_bytes(self, content: bytes, replace: Callable[[str], str]) -> bytes:
        text: str = self._replace_values(content.decode("latin-1"), replace)
        return text.encode("latin-1")


def _encode_as_latin1(text: str) -> str:
    """Return the UTF-8 of `text`, in the form in which bytes are searched."""
    return text.encode(errors="replace").decode("latin-1")


def _replace_substring(text: str, secret: str, surrogate: str) -> str:
    if len(secret) >= _MIN_UNIQUE_LENGTH:
        return text.replace(secret, surrogate)
    parts = text.split(secret)
    replaced = parts[0]
    for part in parts[1:]:
        is_in_word = replaced[-1:].isalnum() or part[:1].isalnum()
        replaced += (secret if is_in_word else surrogate) + part
    return replaced


def _create_surrogate(secret: str) -> str:
    seed = mask_secret(secret.encode(errors="surrogatepass")).encode()
    letters = "abcdef" if _HEX_TEXT.fullmatch(secret) else ascii_lowercase
    characters = []
    for character, byte in zip(secret, shake_256(seed).digest(len(secret)), strict=True):
        if character in _SEPARATORS:
            alphabet = character
        elif character.isdigit():
            alphabet = digits
        else:
            alphabet = ascii_uppercase if character.isupper() else letters
        characters.append(alphabet[byte % len(alphabet)])
    return "".join(characters)


def replace_secret(secret: Any, surrogate: str | None = None) -> Any:
    """Return the surrogate of a string, bytes or an integer. Any other value is returned as is.

    Pass `surrogate` for a secret that encodes another, since a generated one would not decode.
    """
    if type(secret) is bytes:
        return replace_secret(secret.decode("latin-1")).encode("latin-1")
    if type(secret) is int:
        return int(_create_surrogate(str(secret)))
    if not isinstance(secret, str) or secret.lower() in _FLAG_VALUES:
        return secret
    surrogate = surrogate or _create_surrogate(secret)
    surrogates = get_context().find_state(Surrogates)
    if surrogates is not None and len(secret) >= _MIN_SEARCHED_LENGTH:
        surrogates[secret] = surrogate
    return surrogate


def replace_credentials(data: Any, is_credential: bool = False) -> Any:
    """Return a copy of plain `data`, with surrogates under each key that names a credential."""
    if (cls := type(data)) in (dict, frozendict):
        return cls(
            (key, replace_credentials(value, is_credential or is_credential_name(key)))
            for key, value in data.items()
        )
    if cls in (list, tuple):
        return cls(replace_credentials(item, is_credential) for item in data)
    return replace_secret(data) if is_credential else data
