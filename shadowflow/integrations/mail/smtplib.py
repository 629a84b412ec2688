"""The standard library's `smtplib`. A shadow never connects, starts TLS or logs in.

It may store a client that it created in a global. Those steps then run at the first live use.
"""

from contextlib import suppress
from functools import partial, wraps
from typing import Any
from weakref import ref

from ..._context import block_operation, get_context, use_interceptor
from ..._recording.interceptor import Interceptor
from ..._recording.patching import Patch, intercept
from ..._recording.recorder import Recorder
from ..._recording.replayer import Replayer
from ..._values.paths import UnreadableError
from ..base import Integration
from ..client_calls import is_called_by_finalizer, is_simulated
from .channel import MAIL, intercept_step

_RAW_COMMANDS = "raw SMTP commands are not recorded; use sendmail, send_message or effects.writes"
# The success code of each step, by the name of its method or of its SMTP command.
_METHOD_CODES = {"helo": 250, "starttls": 220, "login": 235, "auth": 235, "quit": 221}
_COMMAND_CODES = {"AUTH": 235, "NOOP": 250, "QUIT": 221, "RSET": 250}
_DEFAULT_FEATURES = {"8bitmime": "", "auth": "PLAIN LOGIN", "smtputf8": "", "starttls": ""}
_TRANSFER_OPTIONS = "BODY=", "SIZE=", "SMTPUTF8"  # they describe only how the message is encoded
_SETUP_STEPS = frozenset({"connect", "ehlo", "helo", "starttls", "login", "auth", "AUTH"})


def _get_server(smtp: Any) -> Any:
    with suppress(AttributeError, OSError):
        peer = smtp.sock.getpeername()
        return peer[:2] if isinstance(peer, tuple) else None
    return None


def _parse_server(
    smtp: Any, host: str = "localhost", port: int = 0, *_: Any, **_options: Any
) -> Any:
    name, _separator, number = (host, "", port) if port else str(host).partition(":")
    return name, int(number) if str(number).isdigit() else smtp.default_port


def _create_client(_: Replayer, original: Any, smtp: Any, *args: Any, **kwargs: Any) -> None:
    if shadow := get_context().shadow:
        smtp._shadowflow_creator, smtp._shadowflow_steps = ref(shadow), ()
    original(smtp, *args, **kwargs)


def _defer_step(smtp: Any, name: str, server: Any, send: Any) -> None:
    get_creator = vars(smtp).get("_shadowflow_creator")
    is_creator = get_creator and get_creator() is get_context().shadow
    if is_creator and name in _SETUP_STEPS and is_simulated(MAIL, {"server": server}):
        smtp._shadowflow_steps = (send,) if name == "connect" else (*smtp._shadowflow_steps, send)


def _run_deferred_steps(smtp: Any) -> None:
    steps, smtp._shadowflow_steps = smtp._shadowflow_steps, ()
    try:
        with use_interceptor(None):
            for step in steps:
                step()
                smtp.ehlo_or_helo_if_needed()
    except BaseException:  # the next use starts again
        smtp.close()
        smtp._shadowflow_steps, smtp.ehlo_resp, smtp.helo_resp = steps, None, None
        raise


def _connect_on_first_use(original: Any) -> Any:
    @wraps(original)
    def call_connected(smtp: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(smtp).get("_shadowflow_steps") and not is_simulated(MAIL, {"server": None}):
            if original.__name__ == "connect":  # live code sets up the session itself
                smtp._shadowflow_steps = ()
            elif not is_called_by_finalizer():
                _run_deferred_steps(smtp)
        return original(smtp, *args, **kwargs)

    return call_connected


def _store_server(original: Any) -> Any:
    """A shadow's client has no socket, so the arguments of `connect` identify its server."""

    @wraps(original)
    def connect(smtp: Any, *args: Any, **kwargs: Any) -> Any:
        reply = original(smtp, *args, **kwargs)
        smtp._shadowflow_server = _parse_server(smtp, *args, **kwargs)
        return reply

    return connect


def _connect(interceptor: Interceptor, original: Any, smtp: Any, *args: Any, **kwargs: Any) -> Any:
    server, send = _parse_server(smtp, *args, **kwargs), partial(original, smtp, *args, **kwargs)
    reply = intercept_step(interceptor, "connect", server, send, (220, b"Ready"))
    _defer_step(smtp, "connect", server, send)
    return reply


def _run_step(
    name: str, interceptor: Interceptor, original: Any, smtp: Any, *args: Any, **kwargs: Any
) -> Any:
    send = partial(original, smtp, *args, **kwargs)
    code = _METHOD_CODES.get(name) or _COMMAND_CODES[name]
    reply = intercept_step(interceptor, name, server := _get_server(smtp), send, (code, b"OK"))
    _defer_step(smtp, name, server, send)
    return reply


def _run_command(
    interceptor: Interceptor, original: Any, smtp: Any, cmd: str, *args: Any, **kwargs: Any
) -> Any:
    if (name := str(cmd).upper().partition(" ")[0]) in _COMMAND_CODES:
        return _run_step(name, interceptor, original, smtp, cmd, *args, **kwargs)
    return original(smtp, cmd, *args, **kwargs)


def _send_ehlo(
    interceptor: Interceptor, original: Any, smtp: Any, *args: Any, **kwargs: Any
) -> Any:
    def send_request() -> Any:
        return original(smtp, *args, **kwargs), smtp.esmtp_features

    default = (250, b"OK"), _DEFAULT_FEATURES
    reply, features = intercept_step(interceptor, "ehlo", _get_server(smtp), send_request, default)
    if smtp.sock is None:  # the shadow created this client, so it is not a live one
        smtp.esmtp_features = dict(features)
        if args or kwargs:  # `_run_deferred_steps` sends the default greeting
            _defer_step(smtp, "ehlo", None, send_request)
    return reply


def _close_unless_simulated(_: Replayer, original: Any, smtp: Any) -> None:
    if not is_simulated(MAIL, {"server": _get_server(smtp)}):
        original(smtp)


def _block_raw_command(_: Replayer, original: Any, smtp: Any, *args: Any, **kwargs: Any) -> Any:
    if is_simulated(MAIL, {"server": _get_server(smtp)}):
        raise block_operation(_RAW_COMMANDS)
    return original(smtp, *args, **kwargs)


def _send_unrecorded_data(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    recorder.mark_incomplete(UnreadableError(_RAW_COMMANDS, has_path=False))
    return original(*args, **kwargs)


def _encode_options(options: Any) -> list[str]:
    len(options or ())  # an iterator must not be consumed here
    return sorted(item for item in options or () if not item.upper().startswith(_TRANSFER_OPTIONS))


def _build_request(
    smtp: Any,
    from_addr: Any,
    to_addrs: Any,
    msg: Any,
    mail_options: Any = (),
    rcpt_options: Any = (),
) -> dict[str, Any]:
    recipients = [to_addrs] if isinstance(to_addrs, str) else to_addrs
    len(recipients)  # smtplib fails on an iterator, so it must not be consumed here first
    options = {"mail": _encode_options(mail_options), "rcpt": _encode_options(rcpt_options)}
    message = {
        "sender": str(from_addr),
        "recipients": list(map(str, recipients)),
        "raw": msg.encode("ascii") if isinstance(msg, str) else bytes(msg),
        "options": {f"{command}_options": values for command, values in options.items() if values},
    }
    destination = {"server": vars(smtp).get("_shadowflow_server"), "mailer": None}
    return {"server": _get_server(smtp), "destination": destination, "messages": [message]}


def _send_mail(interceptor: Interceptor, original: Any, *args: Any, **kwargs: Any) -> Any:
    return interceptor.intercept_call(
        MAIL,
        partial(_build_request, *args, **kwargs),
        partial(original, *args, **kwargs),
        lambda rejected, _: {"sent": 1, "refused": rejected},
        lambda response: response["refused"],
    )


INTEGRATION = Integration(
    patches=[
        Patch("smtplib:SMTP", "connect ehlo_or_helo_if_needed send", _connect_on_first_use),
        intercept("smtplib:SMTP", "__init__", replay=_create_client),
        intercept("smtplib:SMTP", "connect", _connect),
        intercept("smtplib:LMTP", "connect", _connect),
        Patch("smtplib:SMTP", "connect", _store_server),
        Patch("smtplib:LMTP", "connect", _store_server),
        intercept("smtplib:SMTP", "ehlo", _send_ehlo),
        *(intercept("smtplib:SMTP", name, partial(_run_step, name)) for name in _METHOD_CODES),
        intercept("smtplib:SMTP", "docmd", _run_command),
        intercept("smtplib:SMTP", "sendmail", _send_mail),
        intercept("smtplib:SMTP", "data", record=_send_unrecorded_data),
        intercept("smtplib:SMTP", "send", replay=_block_raw_command),
        intercept("smtplib:SMTP", "close", replay=_close_unless_simulated),
    ]
)
