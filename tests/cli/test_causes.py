"""How `report` and `decrypt` group and print many divergences."""

import ast
import base64
import json
import random
from contextlib import suppress

import pytest
from sample_logs import create_logger, generate_log, get_report, run_main
from support import create_failing_function, parse_json_lines

from shadowflow import NoopEncryptionService, ShadowFlow
from shadowflow._runtime.job import Job
from shadowflow.cli import _decrypt
from shadowflow.cli._suggest import is_narrow_path
from shadowflow.testing import run_suite

NOOP = NoopEncryptionService()


def create_order(rows=3, price=1, total=1, tax=1):
    return {"rows": [{"id": n, "price": price} for n in range(rows)], "total": total, "tax": tax}


@pytest.mark.parametrize("options", [{}, {"encryption": NOOP}])
def test_divergences_are_grouped_by_paths(options):
    """`$.total` is reported regardless of how many differing rows precede it."""
    pairs = [(create_order(n), create_order(n, price=2, total=2)) for n in (1, 5, 30, 200, 3000)]
    lines = generate_log([(1, 1), *pairs, *[(create_order(), create_order(tax=2))] * 2], **options)
    causes = get_report(lines)["flows"][0]["causes"]
    assert [(cause["count"], cause["paths"]) for cause in causes] == [
        (5, ["$.rows[*].price", "$.total"]),
        (2, ["$.tax"]),
    ]
    assert [(cause["file"], cause["line"]) for cause in causes] == [
        ("<stdin>", 2),
        ("<stdin>", len(lines) - 1),
    ]
    assert "<stdin>:2" in run_main(lines, "report").stdout


def test_rare_causes_with_common_path_are_merged():
    event, rng = json.loads(generate_log([(1, 2)])[0]), random.Random(1)
    path_lists = [
        ["$.total", *[f"$.{key}" for key in "abcdefgh" if rng.random() < 0.5]] for _ in range(900)
    ]
    lines = [json.dumps(event | {"paths": paths}) for paths in [*path_lists, *[["$.tax"]] * 100]]
    causes = get_report(lines)["flows"][0]["causes"]
    assert [(cause["count"], cause["paths"], cause["other_paths"]) for cause in causes] == [
        (900, ["$.total"], True),
        (100, ["$.tax"], False),
    ]


def test_served_calls_have_separate_section_with_drop_count(tmp_path):
    lines = []
    flow = ShadowFlow("shop", 100, logger=create_logger(lines))
    for flow.serve, candidate in (0, int), (0, int), (100, create_failing_function(KeyError())):
        with suppress(KeyError):
            flow.compare(int, candidate)
        flow.wait()
    flow._get_scheduler().drop(Job(), "memory")
    flow.wait()
    current, served = get_report(lines)["flows"]
    assert (current["served"], current["diff_rate"], current["dropped"]) == ("current", 0, 1)
    assert (served["served"], served["diff_rate"], served["dropped"]) == ("candidate", 1, 0)
    assert served["current_ms"]["p50"] is None
    output = run_main(lines, "report", "--html", tmp_path / "r.html").stdout
    for text in output, (tmp_path / "r.html").read_text():
        assert "shop, served by the candidate" in text
        assert text.count("; 1 more dropped)") == 2


def test_overview_table_lists_each_milestone():
    lines = generate_log([(1, 1), (1, 2)], milestone="polars") + generate_log(
        [(1, 1)], milestone="duckdb"
    )
    rows = [row.split()[:4] for row in run_main(lines, "report").stdout.splitlines()[3:5]]
    assert rows == [["shop", "(duckdb)", "1", "0.00%"], ["shop", "(polars)", "2", "50.00%"]]


def test_format_1_payload_keys_are_masked(tmp_path):
    paths = ["$.balances.okonkwo[3].total", '$["a.okonkwo[1]"]', '$[<"okonkwo">]', '$["okonk…']
    payload = {"v": 1, "differences": [{"path": path, "kind": "changed"} for path in paths]}
    token = base64.b64encode(json.dumps(payload, separators=(",", ":")).encode()).decode()
    event = json.loads(generate_log([(1, 2)], encryption=NOOP)[0]) | {"encrypted_values": token}
    process = run_main([json.dumps(event)], "report", "--json", "--html", tmp_path / "r.html")
    assert json.loads(process.stdout)["flows"][0]["causes"][0]["paths"] == ["$.*", "$.*.*[*].*"]
    assert "okonk" not in process.stdout + process.stderr + (tmp_path / "r.html").read_text()


def create_unstable_result(_):
    rows = [{"sku": n, "etag": random.Random().random()} for n in range(400)]
    return {"rows": rows, "total": 5, "meta": {"trace-id": random.Random().random()}}


@pytest.mark.parametrize(
    "options", [{}, {"encryption": NOOP}, {"encryption": NOOP, "recheck": True}]
)
def test_suggested_patterns_parse_and_ignore_every_difference(options):
    lines = []
    run_suite(
        ShadowFlow("f", 0, logger=create_logger(lines), **options),
        create_unstable_result,
        create_unstable_result,
        range(3),
    )
    expression = ast.parse(f"f({run_main(lines, 'report', '--suggest').stdout})", mode="eval")
    ignore = ast.literal_eval(expression.body.keywords[0].value)
    assert ignore == ['$.meta["trace-id"]', "$.rows[*].etag"]
    assert get_report(lines, "--suggest")["flows"][0]["ignore"] == ignore
    [comparison] = run_suite(
        ShadowFlow("f", 0, ignore=ignore), create_unstable_result, create_unstable_result, [0]
    )
    assert comparison.outcome == "ignored"


@pytest.mark.parametrize(
    "path",
    [
        "$",
        "$.*",
        "$[*]",
        "$.*.*",
        "$[*].*",
        "$.body",
        "$.body.*",
        "$.body[*]",
        "$.body.data",
        "$.orders[*]",
        "$.orders[*].*",
        "$..*",
        "@",
        "@.*",
        "@.sql",
        "@.sql.orders",
        "@.sql.*[*]",
        "@.sql.orders[*]",
        "@.sql.orders[*].values",
        "@.http[*].body",
        "@.sql.orders[*].values.*",
        "@.calls.publish[*].args[*]",
        "@.session",
        "@.session.*",
        "@.redis[*][*]",
    ],
)
def test_path_matching_entire_result_or_write_is_not_narrow(path):
    assert not is_narrow_path(path)


def test_suggest_reports_wide_paths_and_missing_key(encryption):
    assert all(map(is_narrow_path, ["@.sql.orders[*].values.token", "$.body.nonce", "$.*.at"]))
    process = run_main(generate_log([([1], [2]), ("a", "b")]), "report", "--suggest")
    assert process.stdout == "# shop\nignore=[]\n"
    assert "$[*] differs in 1 of 2" in process.stderr
    process = run_main(generate_log([(1, 2)], encryption=encryption), "report", "--suggest")
    assert (process.returncode, process.stdout) == (2, "")
    assert "give --key" in process.stderr


def render_page(n, word):
    return "".join(f"<li>item {n}-{i} {word if i % 7 == 0 else ''}</li>\n" for i in range(400))


def test_decrypt_truncates_repeated_causes():
    pairs = [(render_page(n, "old"), render_page(n, "new")) for n in range(69)]
    lines = generate_log([*pairs, (create_order(), create_order(tax=2))], encryption=NOOP)
    default, unique, full = (
        run_main(lines, "decrypt", *args).stdout for args in ([], ["--unique"], ["--full"])
    )
    assert "    -<li>item 0-7 old</li>\n    +<li>item 0-7 new</li>\n" in unique
    assert "$.tax" in unique
    assert "item 68-0 new" in default
    assert "item 68-399 new" in full
    assert len(unique) < 8000
    assert len(default) < 45_000
    assert len(parse_json_lines(run_main(lines, "decrypt", "--json", "--unique").stdout)) == 2


def test_decrypt_unique_keeps_different_inputs():
    lines = []
    flow = ShadowFlow("shop", 0, logger=create_logger(lines), encryption=NOOP, capture_inputs=True)
    run_suite(flow, abs, lambda number: 0, [1, 2, 1, 2, 3])
    cases = parse_json_lines(run_main(lines, "decrypt", "--json", "--unique").stdout)
    assert [case["inputs"]["args"] for case in cases] == [[1], [2], [3]]


def test_decrypt_filters_by_flow_and_milestone():
    names = [(flow, milestone) for flow in "ab" for milestone in "12"]
    lines = [
        *generate_log([(1, 2)], flow, milestone=milestone, encryption=NOOP)
        for flow, milestone in names
    ]

    def get_selected_names(*args):
        records = parse_json_lines(run_main(lines, "decrypt", "--json", *args).stdout)
        return [(record["flow"], record["milestone"]) for record in records]

    assert get_selected_names("--flow", "a") == names[:2]
    assert get_selected_names("--flow", "b", "--milestone", "1") == [("b", "1")]
    assert "for that flow" in run_main(lines, "decrypt", "--flow", "c").stderr


def generate_chunked_log(renderer="json"):
    pairs = [(create_order(200), create_order(200, price=price)) for price in (7, 8, 9)]
    return generate_log(pairs, renderer=renderer, encryption=NOOP, capture_inputs=True)


@pytest.mark.parametrize("renderer", ["json", "colors", "key_value", "logfmt"])
def test_shuffled_and_duplicated_payload_lines_are_reassembled(renderer):
    lines = generate_chunked_log(renderer) * 2
    random.Random(1).shuffle(lines)
    process = run_main(lines, "decrypt", "--json")
    records = parse_json_lines(process.stdout)
    assert (process.returncode, process.stderr) == (0, "")
    assert sorted(record["inputs"]["args"] for record in records) == [[0], [1], [2]]
    assert {(len(r["differences"]), r["truncated"], r["outcome"]) for r in records} == {
        (200, False, "mismatch")
    }


def test_missing_payload_line_is_reported_and_inline_token_is_used():
    lines = generate_chunked_log()
    removed = json.loads(lines.pop(2))
    process = run_main(lines, "decrypt", "--json")
    *complete, inline = parse_json_lines(process.stdout)
    missing = (
        f"line 1: payload {removed['payload_id']} is missing line 2 of {removed['payload_lines']}"
    )
    assert (process.returncode, process.stderr) == (2, f"shadowflow: <stdin>, {missing}\n")
    assert [record["truncated"] for record in (*complete, inline)] == [False, False, True]
    assert inline["differences"][0]["path"] == "$.rows[0].price"
    assert (
        "is missing its comparison's line" in run_main(generate_chunked_log()[1:], "decrypt").stderr
    )


def test_incomplete_payloads_are_evicted(monkeypatch):
    monkeypatch.setattr(_decrypt, "_MAX_BUFFERED_SIZE", 100_000)
    event, assembler = json.loads(generate_chunked_log()[1]), _decrypt.MessageAssembler()
    evicted = [*assembler.add_event("log", n, event | {"payload_id": n}) for n in range(1, 200)]
    assert len(evicted) > 180
    assert len(evicted) + len(assembler.pending) == 199
