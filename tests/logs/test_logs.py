"""The fields and destination of log lines, and the exclusion of content."""

import json
import threading
from datetime import datetime, timedelta, tzinfo

import pytest
import structlog
from support import create_failing_function, parse_json_lines, run_python, wait_until

from shadowflow import NoopEncryptionService, ShadowFlow
from shadowflow.encryption import decrypt

NOOP = NoopEncryptionService()


SECRET_SCRIPT = """
    import logging, os, sys, structlog, shadowflow
    from cryptography.hazmat.primitives.asymmetric import rsa
    SETUP
    secret = os.environ["SECRET"]

    def raise_value_error(*args):
        local = secret
        raise ValueError(secret)

    def raise_uncomparable(_):
        raise shadowflow.UncomparableError(secret)

    class FailingService:
        def encrypt(self, plaintext):
            raise ValueError(plaintext)

    key = shadowflow.PublicKeyEncryptionService(rsa.generate_private_key(65537, 2048).public_key())
    for options in (
        {}, {"normalize": raise_value_error}, {"normalize": raise_uncomparable},
        {"hooks": [raise_value_error]}, {"compare_errors": True},
        {"encryption": key, "capture_inputs": True, "plaintext_paths": True},
        {"encryption": FailingService(), "capture_inputs": True},
    ):
        flow = shadowflow.ShadowFlow("leaky", 100, **options)
        flow.compare(lambda s: {"a": s, s: 1}, lambda s: {"a": s + "!", s: 2}, secret)
        flow.compare(lambda s: s, raise_value_error, secret)
        flow.compare(lambda s: {s: iter(s)}, str, secret)
        flow.compare(lambda s: 1, lambda s: sys.exit(s), secret)
        try:
            flow.compare(raise_value_error, str, secret)
        except ValueError:
            flow.compare(str, raise_value_error, secret)
        flow.percentage = raise_value_error
        flow.compare(int, int)
        flow.wait()
"""


@pytest.mark.parametrize(
    "setup",
    [
        "",
        "import rich; structlog.configure(processors=[structlog.dev.ConsoleRenderer()])",
        "p = structlog.processors; structlog.configure([p.dict_tracebacks, p.JSONRenderer()])",
        "logging.basicConfig(level=logging.DEBUG)",
        "logging.basicConfig(format='%(missing)s')",  # `logging` prints the error and the line
    ],
)
def test_secret_is_never_logged(setup):
    process = run_python(
        SECRET_SCRIPT.replace("SETUP", setup), env={"SECRET": "ann4711@example.com"}
    )
    output = process.stdout + process.stderr
    assert output.count("shadowflow.comparison") >= 30
    assert "4711@" not in output


MISMATCH_SCRIPT = """
    import logging, structlog, shadowflow
    flow = shadowflow.ShadowFlow("f", 100)
    structlog.contextvars.bind_contextvars(trace_id="t1")
    SETUP
    flow.compare(lambda: 1, lambda: not structlog.contextvars.bind_contextvars(trace_id="t2"))
    flow.wait()
    assert not structlog.is_configured() or "structlog" in '''SETUP'''
"""


def test_default_output_is_json_on_stderr():
    process = run_python(MISMATCH_SCRIPT.replace("SETUP", ""))
    [line] = parse_json_lines(process.stderr)
    assert process.stdout == ""
    assert line.pop("timestamp").endswith("Z")
    assert line.pop("current_ms") >= 0 <= line.pop("candidate_ms")
    assert line == {
        "event": "shadowflow.comparison",
        "component": "shadow-flow",
        "instance": "f",
        "outcome": "mismatch",
        "diverged": True,
        "percentage": 100,
        "count": 1,
        "paths": ["$"],
        "level": "info",
        "trace_id": "t1",
    }


@pytest.mark.parametrize(
    ("setup", "prefixes"),
    [
        ("logging.basicConfig()", ["INFO:shadowflow:{"]),
        ("logging.basicConfig(level=10)", ["DEBUG:shadowflow:{", "INFO:shadowflow:{"]),
        ("logging.basicConfig(); logging.getLogger('shadowflow').setLevel(30)", []),
        ("structlog.configure(processors=[lambda _, level, e: level])", ["debug", "info"]),
    ],
)
def test_logging_configured_after_flow_creation_is_used(setup, prefixes):
    process = run_python(MISMATCH_SCRIPT.replace("SETUP", setup))
    lines = (process.stdout + process.stderr).splitlines()
    assert [line[: len(prefix)] for line, prefix in zip(lines, prefixes, strict=True)] == prefixes


def test_unconfigured_structlog_logger_omits_debug_lines(capsys):
    flow = ShadowFlow("f", 100, logger=structlog.get_logger())
    flow.compare(int, int)
    flow.wait()
    [line] = capsys.readouterr().out.splitlines()
    assert "shadowflow.comparison" in line


def test_structlog_stdlib_wrapper_with_non_stdlib_logger(capsys):
    structlog.configure(wrapper_class=structlog.stdlib.BoundLogger)
    flow = ShadowFlow("f", 100)
    flow.compare(int, int)
    flow.wait()
    assert "shadowflow.comparison" in capsys.readouterr().out


def test_caller_thread_never_logs_encrypts_or_calls_hooks(create_flow):
    threads = set()

    class Spy:
        def info(self, *_, **__):
            threads.add(threading.current_thread())
            return "token"

        debug = warning = error = encrypt = info

    flow = create_flow(logger=Spy(), encryption=Spy(), hooks=[Spy().info], max_concurrent=2)
    flow.compare(lambda: iter(""), int)
    for _ in range(5):
        flow.compare(int, flow.hang)
    flow.release.set()
    assert flow.wait()
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("options", "is_logged"),
    [
        ({}, True),
        ({"plaintext_paths": False}, False),
        ({"encryption": NOOP}, False),
        ({"encryption": NOOP, "plaintext_paths": True}, True),
    ],
)
def test_options_control_plaintext_paths(create_flow, options, is_logged):
    flow = create_flow(**options)
    flow.compare(lambda: {"alice": 1}, lambda: {"alice": 2})
    flow.compare(lambda: {"alice": iter("")}, int)
    for record in (*flow.get_events("comparison"), *flow.comparisons):
        assert ("alice" in str(record)) == is_logged


def test_payload_format(create_flow, encryption, private_key):
    flow = create_flow(encryption=encryption)
    flow.compare(lambda: {"a@b.c": "\ud800é", "gone": 1}, lambda: {"a@b.c": "x", "new": None})
    assert flow.line["key_fingerprint"] == encryption.key_fingerprint
    assert json.loads(decrypt(flow.line["encrypted_values"], private_key)) == {
        "v": 2,
        "differences": [
            {
                "path": path,
                "masked_path": masked,
                "kind": kind,
                "current": current,
                "candidate": candidate,
            }
            for path, masked, kind, current, candidate in [
                ('$["a@b.c"]', "$.*", "changed", '"\ud800é"', '"x"'),
                ("$.gone", "$.gone", "removed", "1", None),
                ("$.new", "$.new", "added", None, "null"),
            ]
        ],
        "truncated": False,
    }


def test_payload_has_path_of_uncomparable_value(create_flow):
    flow = create_flow(encryption=NOOP)
    flow.compare(lambda: {"rows": iter([])}, int)
    assert flow.payload["error"]["message"].endswith(" at $.rows")


def test_payload_has_inputs_when_candidate_is_skipped(create_flow):
    class Local(tzinfo):
        def utcoffset(self, value):
            return value and timedelta(hours=value.month % 2)

    flow = create_flow(encryption=NOOP, capture_inputs=True)
    flow.compare(lambda *_: iter([]), int, 1, datetime(2031, 3, 9, tzinfo=Local()))
    assert flow.payload["inputs"]["args"] == [1, {"$object": "Local"}]


@pytest.mark.parametrize("cls", [bytes, bytearray])
def test_payload_has_binary_inputs_within_size_limit(create_flow, cls):
    flow = create_flow(encryption=NOOP, capture_inputs=True)
    flow.compare(len, bool, cls(4096))
    assert flow.payload["inputs"]["args"] == [{f"${cls.__name__}": "00" * 4096}]


def test_started_event_is_logged_while_shadow_runs(create_flow):
    flow = create_flow()
    flow.compare(lambda: None, flow.hang)
    wait_until(lambda: flow.lines)
    flow.release.set()
    assert flow.outcomes == ["match"]
    assert [line["event"] for line in flow.lines] == ["shadowflow.started", "shadowflow.comparison"]


def test_payload_has_error_message_and_traceback(create_flow):
    flow = create_flow(encryption=NOOP)
    flow.compare(int, create_failing_function(ValueError("no such shelf")))
    error = flow.payload["error"]
    assert (error["type"], error["message"]) == ("ValueError", "no such shelf")
    assert error["traceback"].startswith("Traceback")


def test_truncation_preserves_first_difference(create_flow):
    flow = create_flow(encryption=NOOP)
    flow.compare(
        lambda: "a" * 99_000 + "OLD" + "z" * 99_000, lambda: "a" * 99_000 + "NEW" + "z" * 9
    )
    [difference] = flow.payload["differences"]
    assert "aOLDz" in difference["current"]
    assert "aNEWz" in difference["candidate"]
    assert flow.payload["truncated"]


class HexEncodingService:
    def encrypt(self, plaintext):
        return plaintext.encode().hex(" ")


@pytest.mark.parametrize("service", [None, NOOP, HexEncodingService()])
@pytest.mark.parametrize(
    "create_value",
    [
        lambda n: [n] * 5000,
        lambda n: {"😀" * 30_000: "\x00" * 50_000 + str(n)},
        lambda n: {
            "long_field_name" + "_" * k: {"nested_field_name": [[n]] * 9} for k in range(30)
        },
        lambda n: n or create_failing_function(ValueError("😀" * 50_000))(),
    ],
)
def test_line_is_under_8000_bytes(create_flow, encryption, service, create_value):
    flow = create_flow(encryption=service or encryption, plaintext_paths=True, capture_inputs=True)
    flow.compare(lambda _: create_value(1), lambda _: create_value(0), "é" * 4000)
    assert flow.wait()
    assert max(len(json.dumps(line)) for line in flow.lines) < 6500
    assert flow.line["encrypted_values"]
    assert len(flow.line.get("paths", [])) <= 20


def test_line_is_logged_when_encryption_fails(create_flow):
    flow = create_flow(
        encryption=type(
            "FailingService", (), {"encrypt": create_failing_function(ConnectionError())}
        )()
    )
    flow.compare(lambda: 1, lambda: 2)
    assert (flow.line["outcome"], flow.line["encrypt_error_type"]) == (
        "mismatch",
        "ConnectionError",
    )
    assert "encrypted_values" not in flow.line
