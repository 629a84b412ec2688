"""Logs that are truncated, exported or corrupted."""

import csv
import io
import json
import tracemalloc
from argparse import Namespace

import pytest
from sample_logs import (
    RENDERERS,
    create_logger,
    generate_log,
    get_report,
    run_main,
    wrap_in_docker_json,
)
from support import create_failing_function, parse_json_lines

from shadowflow import NoopEncryptionService, ShadowFlow
from shadowflow.cli._reader import read_events

NOOP = NoopEncryptionService()
ROWS = [{"price": n, "label": "x" * 90} for n in range(150)]
LARGE_RESULTS = {"rows": ROWS}, {"rows": [{"price": -1, "label": "y" * 90}] * 150}


def generate_half_diverged_log(renderer, **options):
    """Four calls that current serves and two that the candidate does; half of each diverge."""
    lines = []
    logger = create_logger(lines, renderer)
    flow = ShadowFlow("a/b c", 100, milestone="é=1", logger=logger, **options)
    for flow.serve, candidate in [
        (0, lambda: LARGE_RESULTS[0]),
        (0, lambda: LARGE_RESULTS[1]),
        (0, lambda: LARGE_RESULTS[0]),
        (0, create_failing_function(KeyError("x" * 9000))),
        (100, lambda: LARGE_RESULTS[0]),
        (100, lambda: LARGE_RESULTS[1]),
    ]:
        flow.compare(lambda: LARGE_RESULTS[0], candidate)
        flow.wait()
    return lines


def get_rates(report):
    names = ("flow", "milestone", "served", "comparisons", "diff_rate")
    return [tuple(map(flow.get, names)) for flow in report["flows"]]


EXPECTED_RATES = [("a/b c", "é=1", "current", 4, 0.5), ("a/b c", "é=1", "candidate", 2, 0.5)]


@pytest.mark.parametrize("renderer", RENDERERS)
def test_truncated_lines_give_correct_rate(renderer, encryption):
    lines = generate_half_diverged_log(renderer, encryption=encryption, plaintext_paths=True)
    assert max(len(line.encode()) for line in lines) < 7000
    prefix = "Mar  9 06:00:00 web app[7]: "
    for truncate in (
        lambda line: line[:1024],
        lambda line: (prefix + line)[:1000] + "...[truncated]" * (len(prefix + line) > 1000),
        lambda line: wrap_in_docker_json(line[:1024]),
        lambda line: wrap_in_docker_json(line)[:1024],
    ):
        report = get_report(map(truncate, lines))
        assert get_rates(report) == EXPECTED_RATES
        assert report["cut_lines"] >= 3
        assert [sum(p["judged"] for p in flow["timeline"]) for flow in report["flows"]] == [4, 2]
    assert get_report([line[:1024] for line in lines])["unparsed_lines"] == 0


@pytest.mark.parametrize("renderer", RENDERERS)
def test_truncation_at_any_offset_never_miscounts(renderer):
    [line] = [
        x
        for x in generate_half_diverged_log(renderer, encryption=NOOP)
        if "candidate/mismatch" in x
    ]
    report = get_report([line[:end] for end in range(1, 1100)])
    [(*section, count, rate)] = get_rates(report)
    assert (*section, rate) == ("a/b c", "é=1", "candidate", 1)
    assert count > 850


def test_decrypt_reports_truncated_line():
    process = run_main([generate_log([(1, "x" * 2000)], encryption=NOOP)[0][:1024]], "decrypt")
    assert process.returncode == 2
    assert "line 1: the line is truncated" in process.stderr


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def format_flattened_csv(lines):
    events = [json.loads(line) for line in lines]
    names = sorted({name for event in events for name in event})
    cells = [[event.get(name, "") for name in names] for event in events]
    rows = [[json.dumps(x) if type(x) is list else x for x in row] for row in cells]
    return format_csv([[f"jsonPayload.{name}" for name in names], *rows])


def create_loki_export(lines):
    labels = {"instance": "web-1", "component": "shadow-flow"}
    values = [[str(1930000000 * 10**9 + n), line] for n, line in enumerate(lines)]
    return {"status": "success", "data": {"result": [{"stream": labels, "values": values}]}}


def format_with_name_in_parent(lines):
    events = map(json.loads, lines)
    return json.dumps([{"message": event.pop("event"), "attributes": event} for event in events])


DOCUMENTS = {
    "cloudwatch": lambda lines: {
        "events": [{"timestamp": 1930000000000, "message": x + "\n", "id": 10**30} for x in lines],
        "nextToken": "f/1",
    },
    "insights": lambda lines: {"results": [[{"field": "@message", "value": x}] for x in lines]},
    "gcp": lambda lines: [
        {"jsonPayload": json.loads(x)} if x[0] == "{" else {"textPayload": x} for x in lines[::-1]
    ],
    "loki": create_loki_export,
    "strings": list,
    "line_and_fields": lambda lines: [
        {"message": x, "parsed": json.loads(x) if x[0] == "{" else {}} for x in lines
    ],
}
EXPORTS = {
    **{name: lambda x, f=build: json.dumps(f(x)) for name, build in DOCUMENTS.items()},
    **{
        f"pretty_{k}": lambda x, f=build: json.dumps(f(x), indent=2)
        for k, build in DOCUMENTS.items()
    },
    "long_line": lambda x: json.dumps(DOCUMENTS["cloudwatch"](["GET /\ud800 " * 150_000, *x])),
    "pages": lambda x: "\n".join(json.dumps(create_loki_export([line]), indent=1) for line in x),
    "csv": lambda x: format_csv([["@timestamp", "@message"], *[["1", line] for line in x]]),
    "csv_with_newlines": lambda x: format_csv(
        [["Query: all"], [], ["Line", "Host"], ['a\n"b', "web"], *[[f"{y}\n", "web"] for y in x]],
        delimiter=";",
    ),
}


def remove_locations(data):
    if type(data) is dict:
        return {k: remove_locations(v) for k, v in data.items() if k not in ("file", "line")}
    return [*map(remove_locations, data)] if type(data) is list else data


@pytest.fixture(scope="module")
def logs():
    return {name: generate_half_diverged_log(name, encryption=NOOP) for name in ("json", "console")}


@pytest.mark.parametrize(
    ("renderer", "export"),
    [
        *[
            pytest.param(r, f, id=f"{r}-{k}")
            for k, f in EXPORTS.items()
            for r in ("json", "console")
        ],
        ("json", format_with_name_in_parent),
        ("json", format_flattened_csv),
        ("json", lambda lines: format_flattened_csv(lines).replace("\r\n", "\r\n   \r\n", 1)),
        (
            "json",
            lambda lines: format_flattened_csv(lines).replace("jsonPayload.", "JSON Payload "),
        ),
        ("json", lambda lines: format_csv([["web", line] for line in lines])),
        ("json", lambda lines: "\n".join(json.dumps(json.loads(x), indent=2) for x in lines)),
    ],
)
def test_export_gives_same_output_as_plain_log(logs, renderer, export):
    lines = logs[renderer]
    assert get_rates(plain := get_report(lines)) == EXPECTED_RATES
    assert remove_locations(get_report(export(lines))) == remove_locations(plain)
    decrypted = [run_main(log, "decrypt", "--json") for log in (export(lines), lines)]
    assert decrypted[0].returncode == 0
    actual, expected = (
        sorted(map(str, remove_locations(parse_json_lines(x.stdout)))) for x in decrypted
    )
    assert actual == expected
    assert len(actual) == 3


def test_truncated_export_is_reported():
    text = json.dumps(DOCUMENTS["cloudwatch"](generate_log([(1, 2)] * 3)), indent=2)
    report = get_report(text[: text.rindex("outcome")])
    assert report["flows"][0]["comparisons"] == 2
    assert report["unparsed_lines"]
    assert get_report(text[: text.rindex("\n    {")])["unparsed_lines"] == 1


@pytest.mark.parametrize("bracket_line", ["{", "[", '{"a": [', '{"a": {', "[INFO] list: ["])
def test_unmatched_bracket_loses_no_line(logs, bracket_line):
    for lines in logs.values():
        report = get_report(
            [x for n, line in enumerate(lines) for x in [bracket_line] * (n % 3 == 0) + [line]]
        )
        assert (get_rates(report), report["unparsed_lines"]) == (EXPECTED_RATES, 0)


@pytest.mark.parametrize(
    "first_line",
    [
        "app.log",
        "Starting, and writing to app.log",
        "2031-03-09 06:00:00 | INFO | new message",
        "[INFO] Booting worker; no instance",
    ],
)
def test_line_resembling_header_is_not_detected_as_csv(logs, first_line):
    for lines in logs.values():
        assert remove_locations(
            get_report([first_line] * 3 * ("|" in first_line) + [first_line, *lines])
        ) == (remove_locations(get_report(lines)))


@pytest.mark.parametrize("export", ["pretty_cloudwatch", "loki", "csv"])
def test_export_is_read_in_constant_memory(tmp_path, export):
    [line] = generate_log([(1, 2)])
    padded = line[:-1] + f', "padding": "{"x" * 20_000}"}}'
    (tmp_path / "export").write_text(EXPORTS[export]([padded] * 1500))
    options = Namespace(logs=[str(tmp_path / "export")], flow=None, milestone=None)
    tracemalloc.start()
    count = sum(len(batch) for _, batch in read_events(options))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1500
    assert peak_bytes < 20e6  # of a file of 30 MB


@pytest.mark.parametrize(
    "fragment",
    ["a=[ ", "a='", "a=[\"' ", '{"a":', '{"a":1} ', "{} ", '\\"', "[", "a=(", "2031-", "x"],
)
def test_malformed_long_line_is_parsed_in_linear_time(fragment):
    """A search that is quadratic in the line length would take minutes."""
    [line] = generate_log([(1, 2)])
    long_text = fragment * (600_000 // len(fragment))
    lines = [
        f"shadowflow.comparison component=shadow-flow {long_text}",
        f"shadowflow.comparison paths={long_text[:15_000]} x=1",
        json.dumps(json.loads(line) | {"paths": [long_text], "reason": long_text}),
    ]
    assert get_report([*lines, line])["flows"][0]["comparisons"] == 2


def test_flow_limit_is_reported_and_avoided_by_filter():
    event = json.loads(generate_log([(1, 2)])[0])
    lines = [json.dumps(event | {"instance": f"user-{n}"}) for n in range(50_000)]
    process = run_main(lines, "report")
    assert (process.returncode, process.stdout) == (2, "")
    assert "more than 1,000 flows" in process.stderr
    assert get_rates(get_report(lines, "--flow", "user-7")) == [("user-7", None, "current", 1, 1)]
