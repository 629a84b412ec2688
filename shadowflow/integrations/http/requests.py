"""requests sends through urllib3, so only the state of a `Session` needs isolation."""

from typing import Any

from ..._recording.interceptor import return_unchanged
from ..base import Integration
from ..client_state import copy_containers, isolate_attributes

_SESSION = "requests.sessions:Session"
_SETTINGS = "auth cert cookies max_redirects stream trust_env verify"


def _copy_headers(headers: Any) -> Any:
    return None if headers is None else headers.copy()


INTEGRATION = Integration(
    minimum_versions={"requests": "2.30"},  # the first for urllib3 2
    private_names={"requests.models:Response": "_content"},
    patches=[
        isolate_attributes(_SESSION, "headers", _copy_headers),
        isolate_attributes(_SESSION, "adapters params proxies"),
        isolate_attributes(_SESSION, "hooks", copy_containers),
        isolate_attributes(_SESSION, _SETTINGS, return_unchanged),
        isolate_attributes("requests.adapters:HTTPAdapter", "max_retries", return_unchanged),
    ],
)
