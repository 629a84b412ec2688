"""Payload size limits, and unified diffs of long texts."""

import base64
import json
import re
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import compare_values, run_python

from shadowflow import NoopEncryptionService, ShadowFlow
from shadowflow._comparison import Outcome
from shadowflow._logs.payload import INPUTS_TOO_LARGE, MAX_INPUTS_BYTES, MAX_PAYLOAD_BYTES, Payload
from shadowflow._logs.text_diff import format_unified_diff
from shadowflow._result import Failure, Result
from shadowflow._values.paths import format_path
from shadowflow._values.tree import ABSENT, Change, SafeText, SetNode
from shadowflow.testing import assert_diff_rate_below

NOOP = NoopEncryptionService()


def build_payload(changes, max_bytes=MAX_PAYLOAD_BYTES, **fields):
    text = Payload(Result(Outcome.MISMATCH, changes, **fields), format_path, max_bytes).to_json()
    assert len(text.encode()) <= max_bytes
    return json.loads(text)


def apply_diff(text, diff):
    """Apply a unified diff to a text that ends with a newline."""
    old, new, index = text.split("\n"), [], 0
    for row in diff.split("\n") if diff else ():
        if header := re.fullmatch(r"@@ -(\d+),(\d+) \+(\d+),(\d+) @@", row):
            start = int(header[1]) - (header[2] != "0")
            new, index = new + old[index:start], start
            assert len(new) == int(header[3]) - (header[4] != "0")
            continue
        if row[0] != "+":
            assert old[index] == row[1:]
            index += 1
        new += [row[1:]] * (row[0] != "-")
    return "\n".join(new + old[index:])


TEXTS = st.lists(st.sampled_from(["a\n", "b\n", "\n", "a\r\n", "-é\n"]), max_size=30).map("".join)


@given(TEXTS, TEXTS, st.sampled_from([4, 9, 5000]))
def test_diff_transforms_old_text_into_new_text(a, b, window_lines):
    with mock.patch("shadowflow._logs.text_diff._WINDOW_LINES", window_lines):
        diff, is_truncated = format_unified_diff(a, b, 10_000)
    assert (apply_diff(a, diff), is_truncated) == (b, False)


def test_long_text_is_one_difference_with_unified_diff(create_flow):
    old = "".join(f"line {n}\n" for n in range(50_000))
    new = old.replace("line 7\n", "").replace("line 40000\n", "forty thousand\n")
    flow = create_flow(encryption=NOOP)
    flow.compare(lambda: {"page": old}, lambda: {"page": new})
    [difference] = flow.payload["differences"]
    assert (difference["path"], flow.line["count"]) == ("$.page", 1)
    assert apply_diff(old, difference["diff"]) == new
    assert not flow.payload["truncated"]
    assert not flow.get_events("payload")
    with pytest.raises(AssertionError, match=r"-line 40000\n +\+forty thousand\n +line 40001"):
        assert_diff_rate_below([compare_values(old, new)], 0)


def test_diff_shows_missing_newline_and_change_in_long_line():
    assert format_unified_diff("a\nb\n", "a\nb", 500)[0].endswith(
        "-b\n+b\n\\ No newline at end of text"
    )
    diff, is_truncated = format_unified_diff(
        "x" * 10**6 + "old" + "y" * 999, "x" * 10**6 + "new", 5000
    )
    assert is_truncated
    assert re.fullmatch(r"@@ -1,1 \+1,1 @@\n-…x+oldy+…\n\+…x+new", diff)


def test_truncated_diff_shows_both_sides():
    a, b = (
        "same\n" * 9000 + "".join(f"{word} {n}\n" for n in range(90_000)) for word in ("old", "new")
    )
    diff, is_truncated = format_unified_diff(a, b, 3000)
    assert is_truncated
    assert len(diff) < 3300
    assert "\n-old 0\n" in diff
    assert "\n+new 0\n" in diff


def test_maximum_size_inputs_fit_with_error_and_differences():
    inputs = {"args": ["é" * ((MAX_INPUTS_BYTES - 13) // 2)]}
    changes = [Change(("rows", n), n, -n) for n in range(1, 10**5)]
    failure = Failure(ValueError("😀" * 10**5), keeps_messages=True)
    payload = build_payload(changes, inputs=inputs, failure=failure)
    assert payload["inputs"] == inputs
    assert payload["error"]["type"] == "ValueError"
    assert len(payload["differences"]) > 10
    assert (
        build_payload([], inputs={"args": ["x" * MAX_INPUTS_BYTES]})["inputs"] == INPUTS_TOO_LARGE
    )


def test_distinct_paths_precede_repeated_paths():
    changes = [Change(("rows", 1, "price"), 1, 2)] * 10**6 + [Change(("total",), 1, 2)]
    payload = build_payload(changes, 3000)
    assert payload["masked_paths"] == ["$.rows[*].price", "$.total"]
    assert payload["differences"][1]["path"] == "$.total"
    assert payload["truncated"]


@pytest.mark.parametrize(
    "create_values",
    [
        lambda: (ABSENT, [{"text": "x" * 10**6}] * 200),
        lambda: (b"x" * 30_000_000 + b"\xab", b"x" * 30_000_000 + b"\xcd"),
        lambda: ("x" * 30_000_000, None),
        lambda: ({"x" * 30_000_000: 1}, 1),
        lambda: (ABSENT, [[[0] * 1000] * 1000] * 1000),
    ],
)
def test_large_value_is_pruned_before_formatting(create_values):
    change = Change(("value",), *create_values())
    tracemalloc.start()
    payload = build_payload([change], 5000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    [difference] = payload["differences"]
    assert "…" in f"{difference['current']}{difference['candidate']}"
    assert payload["truncated"]
    assert peak_bytes < 2e6


@pytest.mark.parametrize("text", ["<b>", "<b>\n" * 9000])
def test_safe_markup_is_formatted_differently_from_plain_text(text):
    [difference] = build_payload([Change((), SafeText(text), text)], 5000)["differences"]
    assert (difference["current"][:11], difference["candidate"][:4]) == ('markup("<b>', '"<b>')
    assert "diff" not in difference


def test_large_sets_show_only_differing_members():
    members = list(range(50_000))
    change = Change((), SetNode([*members, "a"]), SetNode([*members, "b"]))
    [difference] = build_payload([change], 5000)["differences"]
    assert (difference["current"], difference["candidate"]) == ('…set("a")', '…set("b")')


def test_large_payload_continues_in_lines_of_same_level(create_flow):
    flow = create_flow(encryption=NOOP)
    flow.compare(lambda: [0] * 20_000, lambda: [1] * 20_000)
    continuation_lines = flow.get_events("payload")
    plaintext = base64.b64decode("".join(line["payload_text"] for line in continuation_lines))
    assert MAX_PAYLOAD_BYTES - 1000 < len(plaintext) <= MAX_PAYLOAD_BYTES
    assert [line["payload_line"] for line in continuation_lines] == [
        *range(1, flow.line["payload_lines"] + 1)
    ]
    assert {(line["payload_id"], line["level"]) for line in continuation_lines} == {
        (flow.line["payload_id"], flow.line["level"])
    }
    assert flow.payload["differences"][0]["path"] == "$[0]"


def test_line_with_longest_names_is_under_8000_bytes(encryption):
    lines = []

    class Logger:
        def info(self, _event, **fields):
            lines.append(json.dumps(fields))

        debug = warning = error = info

    name = "😀" * 200
    flow = ShadowFlow(name, 100, milestone=name, logger=Logger(), encryption=encryption)
    flow.compare(lambda: [0] * 99, lambda: [1] * 99)
    flow.wait()
    assert len(lines) > 3
    assert max(map(len, lines)) < 6500


def test_sentry_frame_locals_have_no_content():
    """With these options, each log line is a Sentry event with every frame's locals."""
    run_python(
        """
        import json, logging, os, sentry_sdk, shadowflow
        from cryptography.hazmat.primitives.asymmetric import rsa
        from sentry_sdk.integrations.logging import LoggingIntegration
        events = []

        class InMemoryTransport(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                events.extend(filter(None, [envelope.get_event()]))

        sentry_sdk.init(
            "http://key@127.0.0.1/1", transport=InMemoryTransport, attach_stacktrace=True,
            default_integrations=False, integrations=[LoggingIntegration(event_level=logging.INFO)],
        )
        logging.basicConfig()
        key = rsa.generate_private_key(65537, 2048).public_key()
        service = shadowflow.PublicKeyEncryptionService(key)
        flow = shadowflow.ShadowFlow("f", 100, encryption=service, capture_inputs=True)
        flow.compare(lambda s: [s] * 99, lambda s: [s + "!"] * 99, os.environ["SECRET"])
        flow.compare(lambda s: {s: iter(s)}, str, os.environ["SECRET"])
        flow.wait()
        assert len(events) > 3
        for event in events:
            for frame in event["threads"]["values"][0]["stacktrace"]["frames"]:
                assert "4711" + "@" not in json.dumps(frame["vars"]), frame
        """,
        env={"SECRET": "ann4711@example.com"},
    )


def test_flow_without_encryption_does_not_import_cryptography():
    source = """
        import sys, shadowflow
        flow = shadowflow.ShadowFlow("shop", 100)
        flow.compare(int, float)
        flow.wait()
        print("cryptography" in sys.modules)
    """
    assert run_python(source).stdout.strip() == "False"
