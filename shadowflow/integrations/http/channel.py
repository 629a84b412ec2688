"""Classifies HTTP requests: which are reads, which reads are equal, and what a write contains.

A request is a dict of `method`, `url`, `headers` (pairs of strings) and `body` (a list of bytes).
It also has `is_read` if a declared read sent it.
A response is a dict of `status`, `reason`, `version`, `headers`, `body`, `whole` (whether the body
is complete) and `error`. If no response arrived, it has only `error`.
"""

import json
import re
from base64 import urlsafe_b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from ..._recording.allowlist import Allowlist
from ..._recording.channel import Channel, Target, Write
from ..._recording.redaction import MASKED, is_credential_name, mask_secret, redact_url
from ..._values.paths import declare_field_names
from ..client_calls import RANDOM_UUID, TRACE_HEADER
from .bodies import parse_body

type Headers = list[tuple[str, str]]

_READ_METHODS = "GET", "HEAD", "OPTIONS"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# In an API where every call is a POST to one URL, these headers name the operation.
_ACTION_HEADERS = "soapaction", "x-amz-copy-source", "x-amz-target", "x-http-method-override"

# Headers that differ between clients or between calls, and change neither effect nor response.
# All other headers are significant, because one such as `X-Tenant` may change both.
_VOLATILE_HEADER = re.compile(
    r"accept-encoding|connection|keep-alive|proxy-.*|transfer-encoding|expect|te"
    r"|(.*-)?user-agent|(x-(amz-|goog-|ms-)?)?date"
    r"|amz-sdk-request|x-goog-api-client|x-stainless-.*|x-stripe-client-telemetry"
    # These are derived from the body, or `parse_body` interprets them.
    r"|content-(encoding|length|md5|type)|(content-|repr-)?digest|x-goog-hash"
    r"|x-amz-(checksum-(crc|sha).*|content-sha256|decoded-content-length)"
)
# Only the presence of these is significant.
_SIGNATURE_HEADER = re.compile(r"(.*-)?(timestamp|nonce|signature(-.*)?)")
_JWT = re.compile(r"eyJ[\w-]+\.([\w-]+)\.[\w-]*")
_VOLATILE_CLAIMS = "exp", "iat", "jti", "nbf"
_SIGNATURE_FIELD = re.compile(
    r"\b(oauth_)?(signature|signedheaders|c?nonce|timestamp|response|nc)=[^,]+", re.IGNORECASE
)
_SIGNATURE_PARAMETER = re.compile(
    r"x-(amz|goog)-(date|signature)|oauth_(nonce|signature|timestamp)", re.IGNORECASE
)

declare_field_names(["action", "content_type", "encoding", "format", *_ACTION_HEADERS])


def get_header(message: Any, name: str) -> str:
    """Return the joined values of a request's or response's header. `name` is in lower case."""
    return ", ".join([value for key, value in message["headers"] if key.lower() == name])


def _normalize_url(url: str) -> tuple[str, list[tuple[str, str]]]:
    """Return the endpoint and the sorted parameters, which are the same for every client."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].lower()
    host = host.removesuffix(_DEFAULT_PORTS.get(parts.scheme, ""))
    path = quote(parts.path or "/", safe="%/:@!$&'()*+,;=")
    query = parse_qsl(parts.query, keep_blank_values=True, errors="surrogateescape")
    query = [pair for pair in query if not _SIGNATURE_PARAMETER.fullmatch(pair[0])]
    return f"{parts.scheme}://{host}{path}", sorted(query, key=lambda pair: pair[0])


def _format_claims(token: re.Match[str]) -> str:
    """A client may sign a new JWT for each request, so only its stable claims identify it."""
    with suppress(ValueError, AttributeError):
        claims = json.loads(urlsafe_b64decode(token[1] + "==")).items()
        return repr(sorted(claim for claim in claims if claim[0] not in _VOLATILE_CLAIMS))
    return token[0]


def _get_significant_headers(request: Any) -> dict[str, str]:
    headers = {
        name: MASKED if _SIGNATURE_HEADER.fullmatch(name) else get_header(request, name)
        for name in sorted({name.lower() for name, _ in request["headers"]})
        if not (_VOLATILE_HEADER.fullmatch(name) or TRACE_HEADER.fullmatch(name))
    }
    if "authorization" in headers and not headers["authorization"].startswith(("Basic", "Bearer")):
        headers["authorization"] = _SIGNATURE_FIELD.sub("", headers["authorization"])
    if "idempotency-key" in headers:  # a library generates one if the application gives none
        headers["idempotency-key"] = RANDOM_UUID.sub("UUID", headers["idempotency-key"])
    if "cookie" in headers:
        headers["cookie"] = "; ".join(sorted(headers["cookie"].split("; ")))
    url = urlsplit(request["url"])
    defaults = {"accept": ["*/*"], "host": [url.netloc, url.hostname]}
    return {name: value for name, value in headers.items() if value not in defaults.get(name, ())}


def _mask_value(value: str) -> str:
    return mask_secret(value.encode(errors="surrogatepass"))


def _mask_header(name: str, value: str) -> str:
    if is_credential_name(name, is_header=True):
        return _mask_value(_JWT.sub(_format_claims, value))
    return redact_url(value, _mask_value)


def _parse_content(request: Any) -> dict[str, object]:
    encoding = get_header(request, "content-encoding")
    return parse_body(b"".join(request["body"]), get_header(request, "content-type"), encoding)


def _redact_request(request: Any) -> dict[str, Any]:
    headers = [
        (name, redact_url(value))
        for name, value in request["headers"]
        if not is_credential_name(name, is_header=True)
    ]
    return {**request, "url": redact_url(request["url"]), "headers": headers, "masked": True}


def _redact_if_masked(request: Any) -> Any:
    """A case's requests are redacted again, because an older release recognized fewer names."""
    return _redact_request(request) if "masked" in request else request


def _redact_response_header(name: str, value: str) -> str:
    """A cookie keeps its name, for code that reads it."""
    if name.lower() == "set-cookie" and "=" in (pair := value.partition(";")[0]):
        return f"{pair.partition('=')[0]}={MASKED}"
    return MASKED if is_credential_name(name, is_header=True) else redact_url(value)


class _HttpChannel(Channel):
    name = "http"

    def get_writes(self, request: Any) -> Sequence[Write] | None:
        method = request["method"]
        is_safe = method in _READ_METHODS and not get_header(request, "x-http-method-override")
        if is_safe or "is_read" in request:
            return None
        request = _redact_if_masked(request)
        endpoint, query = _normalize_url(request["url"])
        url = f"{endpoint}?{urlencode(query, errors='surrogateescape')}" if query else endpoint
        headers = _get_significant_headers(request)
        action = {name: headers.pop(name) for name in _ACTION_HEADERS if name in headers}
        content = {"method": method, "url": redact_url(url, _mask_value), **_parse_content(request)}
        content["headers"] = {name: _mask_header(name, value) for name, value in headers.items()}
        if action:
            content["action"] = action
        host = urlsplit(endpoint).hostname or ""
        return [Write(("http",), content, (method, endpoint, *action.values()), (host,))]

    def is_affected_by(self, request: Any, target: Target) -> bool:
        return target == (self.name, urlsplit(request["url"]).hostname or "")

    def get_identity(self, request: Any) -> object:
        request = _redact_if_masked(request)
        url = _normalize_url(request["url"])
        return request["method"], url, _get_significant_headers(request), _parse_content(request)

    def is_allowed(self, request: Any, allowlist: Allowlist) -> bool:
        return allowlist.allows_everything or allowlist.covers_url(request["url"])

    def redact_for_case(self, request: Any, response: Any) -> tuple[Any, Any]:
        """An error's message may quote a credential, so only its kind is stored."""
        if response:
            error = response["error"] and {"kind": response["error"]["kind"]}
            headers = response.get("headers", ())
            headers = [(name, _redact_response_header(name, value)) for name, value in headers]
            response = {**response, "headers": headers, "error": error}
        return _redact_request(request), response


HTTP = _HttpChannel()
