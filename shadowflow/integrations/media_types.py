"""Normalizes the Content-Type of an HTTP request or a mail part."""

from email.message import Message
from email.utils import collapse_rfc2231_value


def parse_content_type(value: str) -> Message:
    header = Message()
    header["content-type"] = value
    return header


def format_content_type(message: Message, *omitted_names: str) -> str:
    """Return the media type of `message` with its sorted parameters, less `omitted_names`."""
    (media_type, _), *pairs = message.get_params([("text/plain", "")])
    parameters = {name.lower(): collapse_rfc2231_value(value) for name, value in pairs if name}
    if "charset" in parameters:
        parameters["charset"] = parameters["charset"].lower()
    names = sorted(parameters.keys() - omitted_names)
    return "; ".join([media_type.lower(), *(f"{name}={parameters[name]}" for name in names)])
