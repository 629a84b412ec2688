"""Runs a shadow in a new Datadog trace, linked to the request's span, which is unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager

from ddtrace.trace import tracer

from ..._context import ShadowRun
from ..base import Integration, Isolation


class DatadogIsolation(Isolation):
    @contextmanager
    def isolate_shadow(self, shadow: ShadowRun) -> Iterator[None]:
        live_context = tracer.current_trace_context()
        if live_context is None:  # the application is not tracing this call
            yield
            return
        tracer.context_provider.activate(None)
        span = tracer.start_span("shadowflow.shadow", activate=True)
        if live_context.trace_id and live_context.span_id:
            span.set_link(live_context.trace_id, live_context.span_id)
        try:
            yield
        finally:
            span.finish()  # `with span` would record an exception's message


INTEGRATION = Integration(isolations=[DatadogIsolation])
