"""Encrypts a payload, and splits it into log lines.

The comparison line has a complete token with as much content as fits. If content was omitted, a
second token with the full payload follows in continuation lines, so losing one loses only detail.
"""

import json
import os
from collections.abc import Callable
from typing import Any

from .._comparison import DIVERGED
from .._result import Result
from .._values.paths import Path
from .payload import MAX_PAYLOAD_BYTES, Payload
lazy from ..encryption import EncryptionService  # cryptography is slow to import

MAX_LINE_BYTES = 6200  # of 8,000; the remainder is for the renderer and the application's fields
_TOKEN_OVERHEAD_BYTES = 900  # a JWE's header, nonce, tag and 4096-bit wrapped key
_METADATA_BYTES = 200  # the fields that accompany a token

type Fields = dict[str, Any]


def get_json_size(value: Any) -> int:
    """Return an upper bound on the bytes of `value` in a line. No renderer escapes more."""
    return len(json.dumps(value))


def encrypt_payload(
    service: EncryptionService,
    result: Result,
    mask: Callable[[Path], str],
    max_fields_bytes: int,
    max_line_bytes: int,
) -> tuple[Fields, list[Fields]]:
    """Return the fields for the comparison line, and those of each continuation line."""
    fingerprint = getattr(service, "key_fingerprint", None)
    fields: Fields = {"key_fingerprint": str(fingerprint)[:100]} if fingerprint else {}
    max_token_bytes = max_fields_bytes - _METADATA_BYTES - get_json_size(fields)
    max_payload_bytes = (max_token_bytes - _TOKEN_OVERHEAD_BYTES) * 3 // 4
    inline_token, is_complete = None, False
    while max_payload_bytes > 300:  # a custom service may have more overhead than a JWE
        payload = Payload(result, mask, max_payload_bytes)
        if get_json_size(token := _create_token(service, payload)) <= max_token_bytes:
            inline_token, is_complete = token, not payload.exceeds_limit
            break
        max_payload_bytes //= 2
    continuation_lines = []
    if not is_complete and result.outcome in DIVERGED:  # for noise, the paths are sufficient
        full_token = _create_token(service, Payload(result, mask, MAX_PAYLOAD_BYTES))
        chunks = _split_token(full_token, max(max_line_bytes - _METADATA_BYTES, 100))
        reference = {"payload_id": os.urandom(8).hex(), "payload_lines": len(chunks)}
        fields |= reference
        continuation_lines = [
            {**reference, "payload_line": number, "payload_text": chunk}
            for number, chunk in enumerate(chunks, 1)
        ]
    return fields | ({"encrypted_values": inline_token} if inline_token else {}), continuation_lines


def _create_token(service: EncryptionService, payload: Payload) -> str:
    token = service.encrypt(payload.to_json())
    if not isinstance(token, str):
        raise TypeError("encrypt must return a str")
    return token


def _split_token(token: str, max_bytes: int) -> list[str]:
    chunks, offset = [], 0
    while chunk := token[offset : offset + max_bytes]:
        while get_json_size(chunk) > max_bytes + 2:
            chunk = chunk[: len(chunk) // 2]
        chunks.append(chunk)
        offset += len(chunk)
    return chunks
