"""Recognizes credentials by name, to keep them out of cases and differences."""

import os
import re
from collections.abc import Callable
from hashlib import blake2b
from urllib.parse import unquote_plus

MASKED = "masked"

# Both sides are compared in one process, so the key is never stored and a guess cannot be tested.
_HASH_KEY = os.urandom(16)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These patterns are matched against a name's words, in lower case and joined by spaces.
_UNAMBIGUOUS = re.compile(
    r"passw|passphrase|pwd|secret|credential|[cx]srf|authori[sz]ation|jwt|hmac|oidc|bearer"
    r"|(api|access|app|private|session|subscription) ?key|auth user hash"
)
# In a field's name these count only at the end: `auth_code`, but not `author` or `token_count`.
_FINAL_WORD = re.compile(
    r"(token|signature|\b(o?auth|authentication|assertion|cert|certificate|cookies?|cvc|cvv|dsn"
    r"|key|pass|session|sig|[ht]?otp)) ?(id|code|data|hash|header|value)?$|^appid$"
)
_HARMLESS_FIELD = re.compile(
    r"\b((cache|foreign|idempotency|partition|primary|routing|sort) key"
    r"|(continuation|next|page|pagination) token)$"
)
# A header is rarely application data, so any part of its name counts.
_HEADER_PART = re.compile(
    r"auth(?!enticate$)|assertion|cert|cookie|(?<!idempotency )key|otp\b|session|signature|token"
)

_CREDENTIAL_TEXT = re.compile(r"@|credential|passw|passphrase|pass(?![a-z])|pwd|secret", re.I)

_USERINFO = re.compile(r"(?<=://)[^/?#\s]*@")
_PARAMETER_NAME = re.compile(r"[?&;#]([^=?&;#\s]+)=")
_PARAMETER_VALUE = re.compile(r"[^&#>\s]*")


def is_credential_name(name: object, *, is_header: bool = False) -> bool:
    """Whether a field, parameter, attribute or header with this name may hold a credential.

    Case and separators are ignored, so `X-Api-Key`, `HTTP_X_API_KEY` and `apiKey` all qualify.
    """
    words = " ".join(_WORD.findall(str(name))).lower()
    if _UNAMBIGUOUS.search(words) or _UNAMBIGUOUS.search(str(name).lower()):
        return True
    if is_header and _HEADER_PART.search(words):
        return True
    return bool(_FINAL_WORD.search(words)) and not _HARMLESS_FIELD.search(words)


def contains_credential(text: str) -> bool:
    """Whether `text`, such as a URL or a connection string, may contain a credential."""
    return bool(_CREDENTIAL_TEXT.search(text))


def mask_secret(secret: bytes) -> str:
    """Return a keyed hash of `secret`, which can be compared and logged."""
    return f"{MASKED}-{blake2b(secret, key=_HASH_KEY, digest_size=8).hexdigest()}"


def redact_url(text: str, mask: Callable[[str], str] = lambda _value: MASKED) -> str:
    """Remove the userinfo from each URL in `text`, and apply `mask` to its credential parameters.

    Everything else is unchanged, so `text` may be a header that contains URLs, such as `Link`.
    """
    text = _USERINFO.sub("", text)
    parts: list[str] = []
    position = 0
    for name in _PARAMETER_NAME.finditer(text):
        if name.start() >= position and is_credential_name(unquote_plus(name[1])):
            value = _PARAMETER_VALUE.match(text, name.end())
            assert value  # the pattern also matches an empty string
            parts += text[position : name.end()], mask(value[0])
            position = value.end()
    return "".join([*parts, text[position:]])
