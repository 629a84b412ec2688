"""Runs a shadow in new Sentry scopes, so that it cannot change the live user, tags or span."""

from collections.abc import Iterator
from contextlib import contextmanager

from sentry_sdk import Scope, get_current_scope, isolation_scope

from ..._context import ShadowRun
from ..base import Integration, Isolation


@contextmanager
def _fork_scopes() -> Iterator[Scope]:
    with isolation_scope() as forked_scope:
        for scope in forked_scope, get_current_scope():
            scope._session = None  # otherwise a shadow's errors count in the request's session
            # A framework's processors refer to the live request, and read its body into the event.
            scope._event_processors = []
        yield forked_scope


class SentryIsolation(Isolation):
    isolate_logging = staticmethod(_fork_scopes)

    @contextmanager
    def isolate_shadow(self, shadow: ShadowRun) -> Iterator[None]:
        with _fork_scopes() as scope:
            scope.span = get_current_scope().span = None
            scope.set_tag("shadowflow", "candidate")
            yield


INTEGRATION = Integration(
    minimum_versions={"sentry-sdk": "2.12"},
    private_names={"sentry_sdk.scope:Scope": "_event_processors _session"},
    isolations=[SentryIsolation],
)
