"""Converts a message to comparable data, from either MIME bytes or Django's fields.

A request has the `server`, and either `messages` or a `step` of the SMTP session, such as a login.
With `messages` it has a `destination`, which unlike `server` is compared.
A message has the envelope's `sender` and `recipients`, and either `raw` MIME bytes, or `headers`
as pairs and `parts`. A part is MIME bytes, or a file name, a media type and the content.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from email import message_from_bytes, policy
from email.header import decode_header, make_header
from email.utils import getaddresses
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..._recording.allowlist import Allowlist
from ..._recording.channel import Channel, MatchedWrite, Target, Write
from ..._recording.interceptor import Interceptor
from ..._values.paths import declare_field_names
from ..client_calls import is_simulated
from ..media_types import format_content_type, parse_content_type

_VOLATILE_HEADERS = "message-id", "date", "mime-version", "dkim-signature"
# These describe how the content is packaged. Each `_Part` has what they mean.
_MIME_HEADERS = "content-type", "content-disposition", "content-transfer-encoding", "content-length"
_ADDRESS_HEADERS = "from", "to", "cc", "reply-to"
_BODY_FIELDS = {"text/plain": "body", "text/html": "html"}
_CONTENT_ID_URL = re.compile(r"""(?<=cid:)[^\s"'<>()]+""")

declare_field_names(["alternatives", "body_headers", "html_headers", "mailer", "content-id"])
declare_field_names(["mail_options", "rcpt_options"])


class _Part(NamedTuple):
    filename: str | None  # None unless it is named or is an attachment
    content_type: str
    content: Any
    headers: dict[str, list[str]]
    is_alternative: bool


def _parse_mime(raw: bytes) -> Any:
    return message_from_bytes(raw, policy=policy.default)


def _group_headers(pairs: Iterable[tuple[str, Any]], *omitted_names: str) -> dict[str, list[str]]:
    headers: dict[str, list[str]] = {}
    for name, value in pairs:
        if name.lower() not in _VOLATILE_HEADERS + omitted_names:
            headers.setdefault(name.lower(), []).append(str(value))
    return headers


def _iterate_parts(
    message: Any, *, is_root: bool = False, is_alternative: bool = False
) -> Iterator[_Part]:
    if message.get_content_maintype() == "multipart" and message.is_multipart():
        subtype = message.get_content_subtype()
        for index, part in enumerate(message.get_payload()):
            # The first part of `multipart/related` represents it, and the others are resources.
            is_child_alternative = subtype == "alternative" or (is_alternative and not index)
            yield from _iterate_parts(part, is_alternative=is_child_alternative)
        return
    filename = message.get_filename() or ("" if message.is_attachment() else None)
    content: Any = message.get_payload(decode=True)
    if message.is_multipart():  # an attached message
        content = b"".join(part.as_bytes() for part in message.get_payload())
    if message.get_content_maintype() == "text":
        with suppress(LookupError, UnicodeError):
            content = content.decode(message.get_content_charset("utf-8"))
    headers = _group_headers(() if is_root else message.items(), *_MIME_HEADERS)
    if filename and not message.is_attachment():
        headers["content-disposition"] = ["inline"]
    content_type = format_content_type(message, "charset", "name")
    yield _Part(filename, content_type, content, headers, is_alternative)


def _iterate_django_parts(parts: Iterable[Any]) -> Iterator[_Part]:
    for part in parts:
        if isinstance(part, bytes):
            yield from _iterate_parts(_parse_mime(part))
        else:
            filename, media_type, content = part
            content_type = format_content_type(parse_content_type(media_type), "charset", "name")
            yield _Part(filename, content_type, content, {}, filename is None)


def _extract_part_fields(parts: list[_Part]) -> dict[str, object]:
    # A Content-ID is often random, so it is replaced by its index, also in each `cid:` URL.
    indexes: dict[str, str] = {}
    for part in parts:
        if content_ids := part.headers.get("content-id"):
            index = indexes.setdefault(content_ids[0].strip("<> "), f"<{len(indexes)}>")
            part.headers["content-id"] = [index]
    fields: dict[str, Any] = {"body": None, "html": None, "attachments": []}
    alternatives = []
    for filename, content_type, data, headers, is_alternative in parts:
        if isinstance(data, str):
            data = data.replace("\r\n", "\n").rstrip("\n")
            data = _CONTENT_ID_URL.sub(lambda url: indexes.get(unquote(url[0]), url[0]), data)
        media_type, _, parameters = content_type.partition("; ")
        if is_alternative and data:
            alternatives.append(media_type)
        if filename is None and (field := _BODY_FIELDS.get(media_type)) and fields[field] is None:
            fields[field] = data or None
            if headers := headers | ({"content-type": [content_type]} if parameters else {}):
                fields[f"{field}_headers"] = headers
        else:
            attachment = {"filename": filename, "type": content_type, "content": data}
            fields["attachments"].append(attachment | {"headers": headers})
    # A reader shows only the last alternative that it supports, but every part of a mixed message.
    has_usual_order = alternatives == [*_BODY_FIELDS]
    has_choice = len(alternatives) > 1 or bool(fields["body"] and fields["html"])
    return fields | ({"alternatives": alternatives} if has_choice and not has_usual_order else {})


def _parse_addresses(values: Sequence[str]) -> list[tuple[str, str]]:
    pairs = [pair for value in values for pair in getaddresses([value]) if any(pair)]
    # An address that cannot be parsed must still be compared.
    pairs = pairs or [("", value) for value in values if value]
    return [(str(make_header(decode_header(name))), address) for name, address in pairs]


def _extract_address_fields(message: Any, headers: dict[str, list[str]]) -> dict[str, object]:
    """Remove the address headers from `headers`, and return them with the envelope's fields."""
    fields: dict[str, object] = {}
    mailboxes = {key: _parse_addresses(headers.pop(key, ())) for key in _ADDRESS_HEADERS}
    for key, pairs in mailboxes.items():
        texts = [f"{name} <{address}>" if name else address for name, address in pairs]
        fields[key.replace("-", "_")] = ", ".join(texts) if key == "from" else texts
    # The envelope determines delivery. It is included where it differs from the headers.
    listed = {address for _, address in mailboxes["to"] + mailboxes["cc"]}
    delivered = {address for _, address in _parse_addresses(message["recipients"])}
    senders = [address for _, address in _parse_addresses([message["sender"]])]
    fields["bcc"], fields["not_sent_to"] = sorted(delivered - listed), sorted(listed - delivered)
    authors = [address for _, address in mailboxes["from"]]
    return fields | {"bounces_to": None if senders == authors else senders}


def _build_content(message: Any) -> dict[str, object]:
    if "raw" in message:
        mime = _parse_mime(message["raw"])
        headers = _group_headers(mime.items(), *_MIME_HEADERS)
        parts = _iterate_parts(mime, is_root=True)
    else:
        headers, parts = _group_headers(message["headers"]), _iterate_django_parts(message["parts"])
    content: dict[str, Any] = {"subject": "\n".join(headers.pop("subject", ()))}
    content |= _extract_address_fields(message, headers) | _extract_part_fields([*parts])
    return {**content, "headers": headers, "options": message.get("options", {})}


class _MailChannel(Channel):
    """The response to `messages` has the number `sent`, and the `refused` recipients."""

    name = "mail"
    is_ordered = True

    def get_writes(self, request: Any) -> Sequence[Write] | None:
        if "step" in request:
            return None
        destination = request.get("destination", {})  # an older case has none
        contents = map(_build_content, request["messages"])
        return [Write(("mail",), content | destination) for content in contents]

    def get_identity(self, request: Any) -> object:
        return request["step"]

    def is_affected_by(self, request: Any, target: Target) -> bool:
        return False

    def is_allowed(self, request: Any, allowlist: Allowlist) -> bool:
        server = request["server"]
        return allowlist.allows_everything or bool(server and allowlist.covers_address(*server))

    def build_response(self, request: Any, matches: Sequence[MatchedWrite | None]) -> Any:
        sent_count = 0
        rejected: dict[str, object] = {}
        for match in matches:
            if not (match and (response := match.interaction.response)):
                sent_count += 1
            elif isinstance(response["sent"], int):
                sent_count += match.write_index < response["sent"]
                rejected |= response["refused"]
            else:  # the backend returned something other than a count
                return response
        return {"sent": sent_count, "refused": rejected}


MAIL = _MailChannel()


def intercept_step(
    interceptor: Interceptor, name: str, server: object, send: Callable[[], Any], default: object
) -> Any:
    """Intercept a step that sends no message. A shadow gets the recorded response, or `default`."""
    request = {"step": name, "server": server}
    send_request = (lambda: default) if is_simulated(MAIL, request) else send
    return interceptor.intercept_call(MAIL, lambda: request, send_request)
