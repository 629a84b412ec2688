"""Django's mail backends, including those that an application adds."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend

from ..._recording.interceptor import Interceptor
from ..._recording.patching import Hook, intercept
from ..base import Integration
from ..client_calls import skip_call
from .channel import MAIL, intercept_step

_ADDRESS_FIELDS = "to", "cc", "reply_to"
# Any other attribute of a message is a provider's option, such as a template or its data.
_STANDARD_FIELDS = {*_ADDRESS_FIELDS, "bcc", "from_email", "subject", "body", "alternatives"}
_STANDARD_FIELDS |= {"attachments", "extra_headers", "connection", "content_subtype"}
_STANDARD_FIELDS |= {"mixed_subtype", "encoding", "anymail_status", "request"}

_duck_typed_backends: set[type] = set()  # those that have been patched
_undo_stack = ExitStack()


def _get_server(backend: Any) -> Any:
    host, port = vars(backend).get("host"), str(vars(backend).get("port"))
    return (host, int(port)) if isinstance(host, str) and port.isdigit() else None


def _to_text(text: object) -> str:
    """Convert a lazy or safe string, which is sent like any other, to an exact `str`."""
    return str.__str__(str(text))


def _encode_attachment(attachment: Any) -> Any:
    if hasattr(attachment, "as_bytes"):
        return attachment.as_bytes()
    filename, content, media_type = attachment
    if hasattr(content, "message"):
        return filename or "", media_type, _encode_message(content)
    content = content.as_bytes() if hasattr(content, "as_bytes") else content
    return filename or "", media_type or "application/octet-stream", content


def _encode_message(message: Any, includes_options: bool = False) -> Any:
    """Read the fields. Generating MIME is slow, so that is done only if a subclass overrides it."""
    fields = vars(message) if includes_options else {}
    option_names = [name for name in fields if name not in _STANDARD_FIELDS and name[0] != "_"]
    envelope = {
        "sender": str(message.from_email),
        "recipients": [*map(str, message.recipients())],
        "options": {name: fields[name] for name in option_names},
    }
    if type(message).message is not EmailMessage.message:
        return {**envelope, "raw": message.message().as_bytes()}
    headers = {name.replace("_", "-"): getattr(message, name) for name in _ADDRESS_FIELDS}
    headers |= {"subject": [message.subject], "from": [message.from_email]}
    headers |= {name.lower(): [value] for name, value in message.extra_headers.items()}
    parts: list[Any] = [(None, f"text/{message.content_subtype}", _to_text(message.body))]
    for content, media_type in getattr(message, "alternatives", ()):
        data = content if isinstance(content, bytes) else _to_text(content)
        parts.append((None, media_type, data))
    return {
        **envelope,
        "headers": [(name, _to_text(value)) for name in headers for value in headers[name]],
        "parts": [*parts, *map(_encode_attachment, message.attachments)],
    }


def _build_request(backend: Any, messages: Any) -> dict[str, Any]:
    is_provider = not type(backend).__module__.startswith("django.")
    encoded = [_encode_message(item, is_provider) for item in messages if item.recipients()]
    server, alias = _get_server(backend), vars(backend).get("alias")
    destination = {
        "server": server or f"{type(backend).__module__}.{type(backend).__qualname__}",
        "mailer": None if alias == "default" else alias,
    }
    return {"server": server, "destination": destination, "messages": encoded}


def _send_messages(
    interceptor: Interceptor, original: Any, backend: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if args and hasattr(args[0], "__next__"):
        args = iter(messages := list(args[0])), *args[1:]
    else:
        messages = [*args, *kwargs.values(), None][0] or []
    try:
        return interceptor.intercept_call(
            MAIL,
            partial(_build_request, backend, messages),
            partial(original, backend, *args, **kwargs),
            lambda sent_count, _: {"sent": sent_count, "refused": {}},
            lambda response: response["sent"],
        )
    except OSError:
        if interceptor.is_replaying and getattr(backend, "fail_silently", False):
            return 0
        raise


def _run_step(
    name: str, interceptor: Interceptor, original: Any, backend: Any, *args: Any, **kwargs: Any
) -> Any:
    send, default = partial(original, backend, *args, **kwargs), True if name == "open" else None
    return intercept_step(interceptor, name, _get_server(backend), send, default)


def _get_connection(_: Interceptor, original: Any, *args: Any, **kwargs: Any) -> Any:
    """A backend need not inherit from `BaseEmailBackend`. It is then patched on first use."""
    backend = original(*args, **kwargs)
    if not isinstance(backend, (BaseEmailBackend, *_duck_typed_backends)):
        for patch in _BACKEND_PATCHES:
            patch.apply(type(backend), _undo_stack)
        _duck_typed_backends.add(type(backend))
        _undo_stack.callback(_duck_typed_backends.discard, type(backend))
    return backend


_BASE_CLASS = "django.core.mail.backends.base:BaseEmailBackend"
_BACKEND_PATCHES = [
    intercept(_BASE_CLASS, "send_messages", _send_messages, includes_subclasses=True),
    intercept(_BASE_CLASS, "open", partial(_run_step, "open"), includes_subclasses=True),
    intercept(_BASE_CLASS, "close", partial(_run_step, "close"), includes_subclasses=True),
]

INTEGRATION = Integration(
    minimum_versions={"django": "5.2"},
    patches=[
        *_BACKEND_PATCHES,
        Hook("django.core.mail", install=skip_call, uninstall=lambda _: _undo_stack.close()),
        intercept("django.core.mail", "get_connection", _get_connection),
        intercept("django.core.mail.handler:MailersHandler", "create_connection", _get_connection),
    ],
)
