"""Sentry, OpenTelemetry and Prometheus. They have global state, so each test uses a subprocess."""

import socket
from importlib.util import find_spec

import pytest
from servers import Server
from support import parse_json_lines, run_python, wait_until


def test_sentry_scope_is_isolated_and_events_exclude_content():
    run_python(
        """
        import json, logging, os, sentry_sdk, shadowflow
        from sentry_sdk.integrations.logging import LoggingIntegration
        events = []

        class InMemoryTransport(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                events.extend(filter(None, [envelope.get_event()]))

        logs = LoggingIntegration(event_level=logging.ERROR)
        sentry_sdk.init("http://key@127.0.0.1/1", transport=InMemoryTransport,
                        attach_stacktrace=True, integrations=[logs])
        logging.basicConfig()
        sentry_sdk.set_user({"id": "live"})
        sentry_sdk.set_tag("side", "live")

        def candidate(secret):
            sentry_sdk.set_user({"id": "candidate"})
            sentry_sdk.set_tag("side", "candidate")
            raise SystemExit(secret)

        flow = shadowflow.ShadowFlow("f", 100, encryption=shadowflow.NoopEncryptionService())
        flow.compare(str, candidate, os.environ["SECRET"])
        flow.wait()
        sentry_sdk.capture_message("live")
        assert [(e["user"]["id"], e["tags"]["side"]) for e in events] == [("live", "live")] * 2
        before, leaked_secret, _ = json.dumps(events, default=str).partition(os.environ["SECRET"])
        assert not leaked_secret, before[-500:]
        """,
        env={"SECRET": "hunter2hunter2"},
    )


def test_shadow_span_is_linked_to_the_request_span():
    run_python("""
        import shadowflow
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        flow = shadowflow.ShadowFlow("f", 100)
        spans, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(spans))
        trace.set_tracer_provider(provider)

        def candidate():
            trace.get_current_span().set_status(trace.StatusCode.ERROR)
            raise ValueError("secret")

        with trace.get_tracer("app").start_as_current_span("request"):
            flow.compare(int, candidate)
            flow.wait()
        shadow, request = spans.get_finished_spans()
        assert request.status.is_unset and shadow.parent is None and not shadow.events
        assert [link.context.span_id for link in shadow.links] == [request.context.span_id]
    """)


def test_sentry_event_in_a_shadow_does_not_read_the_live_body():
    run_python("""
        import flask, logging, sentry_sdk, shadowflow
        from sentry_sdk.integrations.logging import LoggingIntegration
        events = []

        class InMemoryTransport(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                events.extend(filter(None, [envelope.get_event()]))

        logs = LoggingIntegration(event_level=logging.ERROR)
        sentry_sdk.init("http://key@127.0.0.1/1", transport=InMemoryTransport,
                        integrations=[logs])
        logging.basicConfig()
        app, flow = flask.Flask("app"), shadowflow.ShadowFlow("f", 100, share=[events])

        @app.post("/")
        def view():
            flow.compare(int, lambda: sentry_sdk.capture_message("candidate") and 0)
            flow.compare(lambda: iter(""), int)  # uncomparable, which is logged as an error
            flow.wait()
            return flask.request.stream.read()

        assert app.test_client().post("/", json={"card": 1}).text == '{"card": 1}'
        assert len(events) == 2 and not any("request" in event for event in events)
        assert flow.stats.match == 1
    """)


@pytest.fixture
def agent_url():
    """A reserved loopback port with no listener, so that a tracer cannot reach a real agent."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.skipif(not find_spec("ddtrace"), reason="ddtrace has no build for Python 3.15")
def test_shadow_has_a_separate_datadog_trace(agent_url):
    run_python(
        """
        import shadowflow
        from ddtrace.trace import TraceFilter, tracer
        traces = []

        class TraceCollector(TraceFilter):
            def process_trace(self, trace):
                traces.append(trace)  # returning None discards the trace, so nothing is sent

        tracer.configure(trace_processors=[TraceCollector()])

        def candidate():
            tracer.current_span().set_tag("side", "candidate")
            tracer.current_root_span().set_tag("side", "candidate")
            with tracer.trace("work"):
                raise ValueError

        flow = shadowflow.ShadowFlow("f", 100)
        with tracer.trace("request") as live:
            live.set_tag("side", "live")
            flow.compare(int, candidate)
            flow.wait()
        shadow, request = traces
        assert [span.name for span in shadow] == ["shadowflow.shadow", "work"]
        assert request == [live] and live.get_tag("side") == "live" and not live.error
        assert shadow[0].trace_id != live.trace_id
        """,
        env={
            "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "0",
            "DD_REMOTE_CONFIGURATION_ENABLED": "0",
            "DD_TRACE_AGENT_URL": agent_url,
        },
    )


def test_configure_raises_if_a_requested_integration_cannot_start():
    process = run_python("""
        import sys, shadowflow
        sys.modules["sentry_sdk"] = None
        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(int, int)
        assert flow.wait() and flow.stats.match == 1
        try:
            shadowflow.configure(integrations=["sentry"])
        except ImportError as error:
            print(error)
    """)
    assert "the sentry integration cannot start" in process.stdout


@pytest.mark.parametrize(
    ("name", "break_library", "restore_library"),
    [
        (
            "sqlalchemy",
            "original = vars(sqlalchemy).pop('Connection')",
            "sqlalchemy.Connection = original",
        ),
        (
            "django",
            "original, metadata.version = metadata.version, lambda _: '4.2'",
            "metadata.version = original",
        ),
        (
            "flask",
            "original = vars(flask.globals).pop('_cv_app')",
            "flask.globals._cv_app = original",
        ),
    ],
)
def test_shadows_are_dropped_while_an_integration_is_failed(name, break_library, restore_library):
    process = run_python(f"""
        import {name}, pytest, shadowflow
        from importlib import metadata
        from shadowflow.testing import run_suite
        {break_library}
        flow, calls = shadowflow.ShadowFlow("f", 100), []
        assert flow.compare(abs, calls.append, -1) == 1
        assert flow.wait() and flow.stats == shadowflow.Stats(sampled=1, dropped=1)
        with pytest.raises(ImportError, match="{name}"):
            run_suite(flow, abs, calls.append, [1])
        assert not calls
        shadowflow.configure(integrations=[])
        flow.compare(int, int)
        {restore_library}
        shadowflow.configure(integrations=None)
        flow.compare(int, int)
        assert flow.wait() and flow.stats.match == 2
    """)
    [line] = [
        e for e in parse_json_lines(process.stderr) if e["event"] == "shadowflow.integration_failed"
    ]
    assert f"the {name} integration cannot start" in line["reason"]


def test_django_integration_installs_without_settings():
    run_python("""
        import django, shadowflow
        flow = shadowflow.ShadowFlow("f", 100)
        from shadowflow.integrations.django import isolation, types
        from django.conf import settings
        from django.http import HttpRequest
        flow.compare(int, int)
        assert flow.wait() and flow.stats.match == 1 and not settings.configured
        patched_read = HttpRequest.read
        isolation.INTEGRATION.uninstall()
        assert HttpRequest.read is patched_read.__wrapped__
    """)


def test_prometheus_aggregates_across_gunicorn_workers(tmp_path):
    expected_lines = [
        'shadowflow_comparisons_total{flow="f",milestone="m1",outcome="match"} 30.0',
        'shadowflow_comparisons_total{flow="f",milestone="m1",outcome="mismatch"} 10.0',
        'shadowflow_duration_seconds_count{flow="f",milestone="m1",side="candidate"} 40.0',
        'shadowflow_duration_seconds_count{flow="f",milestone="m1",side="current"} 40.0',
        'shadowflow_dropped_total{flow="f",milestone="m1",reason="database"} 5.0',
    ]
    command = "gunicorn -w 2 --preload --max-requests 15"
    with Server(command, "prometheus_site:app", PROMETHEUS_MULTIPROC_DIR=str(tmp_path)) as server:
        pids = {
            server.request(f"/{route}")[1] for route in ["same"] * 30 + ["other"] * 10 + ["db"] * 5
        }
        assert len(pids) > 1
        wait_until(lambda: set(expected_lines) <= set(server.request("/metrics")[1].splitlines()))
