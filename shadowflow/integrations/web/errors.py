"""Recognizes the exceptions that a web framework turns into a deliberate error response."""

from ..._values.introspection import get_base_names

_HTTP_ERRORS = frozenset(
    {
        *("django.Http404", "django.PermissionDenied", "django.BadRequest"),
        *("django.SuspiciousOperation", "django.MultiPartParserError"),
        *("rest_framework.APIException", "werkzeug.HTTPException"),
    }
)


def is_http_error(cls: type) -> bool:
    """Whether raising an instance of `cls` is a view's result, and not a failure."""
    return not _HTTP_ERRORS.isdisjoint(get_base_names(cls))


def is_drf_error_response(value: object) -> bool:
    """Whether DRF created `value` from an exception, in which case it also requests a rollback."""
    is_response = "rest_framework.Response" in get_base_names(type(value))
    return is_response and vars(value).get("exception") is True
