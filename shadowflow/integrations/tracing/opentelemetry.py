"""Runs a shadow in a new root span, linked to the request's span, which is unchanged."""

from contextlib import AbstractContextManager
from functools import cache

from opentelemetry import trace
from opentelemetry.context import Context

from ..._context import ShadowRun
from ..base import Integration, Isolation


@cache
def _get_tracer() -> trace.Tracer:
    return trace.get_tracer("shadowflow")


class OpenTelemetryIsolation(Isolation):
    def isolate_shadow(self, shadow: ShadowRun) -> AbstractContextManager[object]:
        live_context = trace.get_current_span().get_span_context()
        return _get_tracer().start_as_current_span(
            "shadowflow.shadow",
            context=Context(),
            links=[trace.Link(live_context)] if live_context.is_valid else [],
            record_exception=False,  # its message may contain application data
            set_status_on_exception=False,
        )


INTEGRATION = Integration(
    private_names={"opentelemetry.trace": "Link get_current_span get_tracer"},
    isolations=[OpenTelemetryIsolation],
)
