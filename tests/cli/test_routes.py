"""Routes, call counts and warnings, from the log line to the report."""

import csv
import io
import json
from functools import partial
from unittest import mock

import pytest
from sample_logs import RENDERERS, generate_log, get_report, run_main

from shadowflow import NoopEncryptionService
from shadowflow._comparison import Comparison, Outcome, WarningName
from shadowflow._logs.events import FlowLogger
from shadowflow.testing import assert_diff_rate_below

ORDER, CART = "GET /orders/<int:pk>/", "POST /cart/[b]'a\"=<script>"
URL = "https://shop.example/orders/7/?name=private-name"


def log_comparison(candidate_result=1, renderer="json", encryption=None, **fields):
    """Return the lines of one comparison, whose `Result` has `fields`."""
    log_result = FlowLogger.log_result

    def log_with_fields(logger, result, *args):
        for name, value in fields.items():
            setattr(result, name, value)
        log_result(logger, result, *args)

    with mock.patch.object(FlowLogger, "log_result", log_with_fields):
        return generate_log([(1, candidate_result)], renderer=renderer, encryption=encryption)


def generate_shop_log(renderer="json"):
    log = partial(log_comparison, renderer=renderer)
    warnings = [WarningName.LOCK_REMOVED, WarningName.TRANSACTION_REMOVED]
    return [
        *log(route=ORDER, current_calls=2, candidate_calls=42),
        *log(route=ORDER, current_calls=2, candidate_calls=2),
        *log(route=ORDER, current_calls=900, candidate_calls=None, outcome=Outcome.TIMEOUT),
        *log(2, route=ORDER),
        *log(2, route=CART) * 2,
        *log(route=CART, warnings=warnings, current_calls=5, candidate_calls=1) * 2,
        *log(),
    ]


@pytest.mark.parametrize("renderer", RENDERERS)
def test_json_report_has_routes_calls_and_warnings(renderer):
    [flow] = get_report(generate_shop_log(renderer))["flows"]
    cart, order = flow["routes"]
    assert (cart["route"], cart["comparisons"], cart["diverged"]) == (CART, 4, 2)
    assert order == {
        "route": ORDER,
        "comparisons": 4,
        "diverged": 2,
        "current_calls": {"mean": 2, "max": 2},
        "candidate_calls": {"mean": 22, "max": 42},
        "more_calls": 1,
    }
    assert (flow["current_calls"]["mean"], flow["candidate_calls"]["mean"]) == (3.5, 11.5)
    assert flow["warnings"] == [
        {"warning": name, "count": 2, "routes": [{"route": CART, "count": 2}]}
        for name in ("lock_removed", "transaction_removed")
    ]
    assert flow["causes"][0]["routes"] == [
        {"route": CART, "count": 2},
        {"route": ORDER, "count": 1},
    ]
    assert (flow["diverged"], flow["comparisons"]) == (4, 9)


def test_csv_export_gives_the_same_routes():
    lines, output = generate_shop_log(), io.StringIO()
    rows = list(map(json.loads, lines))
    writer = csv.DictWriter(output, sorted({key for row in rows for key in row}))
    writer.writeheader()
    writer.writerows(rows)
    [expected], [actual] = get_report(lines)["flows"], get_report(output.getvalue())["flows"]
    assert (actual["routes"], actual["warnings"]) == (expected["routes"], expected["warnings"])


def test_terminal_and_page_show_routes_as_text(tmp_path):
    log = generate_shop_log() + log_comparison(2, route="GET /\x1b[2J")
    text = run_main(log, "report", "--html", tmp_path / "report.html").stdout
    page = (tmp_path / "report.html").read_text()
    for output in text, page:
        assert "22.0 (max 42)" in output
        assert "lock_removed" in output
        assert "\x1b" not in output
    assert f"in {CART} (2)" in text
    assert "in GET /orders/&lt;int:pk&gt;/ (1)" in page
    assert "<script" not in page
    assert page.count('class="increased"') == 1


def test_invalid_fields_are_not_counted():
    [line] = map(json.loads, log_comparison())
    values = [None, -1, "many", [[]], {"a": 1}, 1e400]
    lines = [
        json.dumps(line | dict.fromkeys(["current_calls", "candidate_calls", "warnings"], value))
        for value in values
    ]
    [flow] = get_report(lines)["flows"]
    assert (flow["comparisons"], flow["current_calls"], flow["warnings"]) == (6, None, [])


def test_many_routes_are_pruned_and_a_diverging_one_is_kept(tmp_path):
    [line] = map(json.loads, log_comparison())
    lines = [json.dumps(line | {"route": f"GET /{index}"}) for index in range(11_000)]
    lines = log_comparison(2, route=ORDER) + lines
    [flow] = get_report(lines, "--html", tmp_path / "report.html")["flows"]
    assert (flow["comparisons"], flow["routes"][0]["route"]) == (11_001, ORDER)
    assert len(flow["routes"]) <= 10_000
    assert f"and {len(flow['routes']) - 200:,} more" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("outcome", [Outcome.MISMATCH, Outcome.TIMEOUT])
def test_url_is_only_in_the_payload(outcome):
    fields = {"route": ORDER, "url": URL, "outcome": outcome}
    lines = log_comparison(encryption=NoopEncryptionService(), **fields)
    assert "private-name" not in "".join(lines + log_comparison(**fields)) + str(get_report(lines))
    assert f"  route: {ORDER}\n  url: {URL}\n" in run_main(lines, "decrypt").stdout
    case = json.loads(run_main(lines, "decrypt", "--json").stdout)
    assert (case["route"], case["url"]) == (ORDER, URL)


def test_long_route_and_url_fit_the_lines():
    fields = {"route": "GET /" + "é" * 9000, "url": "/" + "\x01" * 90_000}
    lines = log_comparison(2, encryption=NoopEncryptionService(), **fields)
    assert max(map(len, lines)) < 7000
    case = json.loads(run_main(lines, "decrypt", "--json").stdout)
    assert (len(case["differences"]), case["url"][:3]) == (1, "/\x01\x01")


def test_gate_names_the_route():
    comparison = Comparison("shop", None, Outcome.MISMATCH, True, route=ORDER)
    with pytest.raises(AssertionError, match=f"comparison 0: mismatch in {ORDER}"):
        assert_diff_rate_below([comparison], 0)


@pytest.mark.parametrize(
    "format_entry",
    [
        partial(json.dumps, separators=(",", ":")),
        partial(json.dumps, separators=(", ", " : ")),
        partial(json.dumps, indent="\t"),
        lambda entry: "\x1e" + json.dumps(entry),
    ],
    ids=["json", "older json", "json-pretty", "json-seq"],
)
def test_journal_message_as_an_array_of_bytes(format_entry):
    pairs = [("é" * 900, "b"), (1, 1)]
    lines = generate_log(pairs, "café", "colors", encryption=NoopEncryptionService())
    messages = [[*b"\xffunrelated"], [999], [], None, *[list(line.encode()) for line in lines]]
    entries = [format_entry({"_PID": "7", "MESSAGE": message}) for message in messages]
    report = get_report(entries)
    [flow] = report["flows"]
    assert (flow["flow"], flow["comparisons"], flow["diverged"]) == ("café", 2, 1)
    assert report["unparsed_lines"] == report["cut_lines"] == 0
    assert "é" * 50 in run_main(entries, "decrypt").stdout
