"""The standard library's cookie jar, which requests, httpx and urllib all use."""

from ..base import Integration
from ..client_state import copy_containers, isolate_attributes

INTEGRATION = Integration(
    private_names={"http.cookiejar:CookieJar": "_cookies"},
    patches=[isolate_attributes("http.cookiejar:CookieJar", "_cookies", copy_containers)],
)
