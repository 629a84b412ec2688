"""Logs, case files and corpora from earlier releases load completely."""

import json
import os
import random
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import flask
import pytest
import requests
from support import ROOT, parse_json_lines, run_cli

from shadowflow import ShadowFlow, effects
from shadowflow.testing import Case, load_cases, replay_cases, run_suite

FORMAT_1 = ROOT / "tests" / "fixtures" / "format1"
FORMAT_2 = FORMAT_1.with_name("format2")
FORMAT_3 = FORMAT_1.with_name("format3")


def test_format_1_log_decrypts():
    process = run_cli("decrypt", "--json", "--key", "sample.pem", "sample.log", cwd=FORMAT_1)
    assert parse_json_lines(process.stdout) == parse_json_lines(
        (FORMAT_1 / "cases.jsonl").read_text()
    )
    report = json.loads(run_cli("report", "--json", "sample.log", cwd=FORMAT_1).stdout)
    [flow] = report["flows"]
    assert set(flow["outcomes"].values()) == {1}
    assert (flow["dropped"], flow["diff_rate"], report["unparsed_lines"]) == (1, 4 / 7, 0)


def test_format_1_case_file_loads():
    first_case, *other_cases = load_cases(FORMAT_1 / "cases.jsonl", flow="sample")
    timestamp = datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1)
    data = {"z": (Decimal("1.50"), UUID(int=7)), 404: {b"\xff"}, "$day": date(2030, 1, 6)}
    assert repr(first_case) == repr(Case("mismatch", data, at=timestamp, big=2**64, low=-0.0))
    assert other_cases == [Case("error"), Case("uncomparable"), Case("timeout")]


def test_format_2_log_decrypts():
    process = run_cli("decrypt", "--json", "--key", "sample.pem", "sample.log", cwd=FORMAT_2)
    assert parse_json_lines(process.stdout) == parse_json_lines(
        (FORMAT_2 / "cases.jsonl").read_text()
    )
    process = run_cli("report", "--json", "--key", "sample.pem", "sample.log", cwd=FORMAT_2)
    default_flow, serving_flow = json.loads(process.stdout)["flows"]
    assert process.stderr == ""
    assert all(default_flow["outcomes"].values())
    assert (default_flow["dropped"], default_flow["diff_rate"], serving_flow["diff_rate"]) == (
        1,
        7 / 10,
        1,
    )
    assert sorted(entry["path"] for entry in default_flow["paths"]) == [
        "$.*",
        "$.page",
        "$.rows[*].price",
        "$.total",
        "@.calls.publish[*].event.amount",
    ]


def test_format_2_case_file_loads():
    cases = load_cases(FORMAT_2 / "cases.jsonl")
    assert len(cases) == 9
    assert cases[0] == Case("mismatch", Decimal("1.50"))
    assert Case("large", list(range(1, 81))) in cases


@dataclass
class Cart:
    sku: str
    quantity: int


def sell(cart, url, discount=0):
    """Do not change this: it must make exactly the requests in `recorded.jsonl`."""
    with closing(effects.database(sqlite3.connect)("stock.db")) as db, db:
        [price] = db.execute("select price from item where sku = ?", [cart.sku]).fetchone()
        payment = requests.post(url, json={"cents": price * cart.quantity - discount}).json()
        return db.execute("insert into sale (receipt) values (?)", [payment["receipt"]]).lastrowid


def test_format_2_case_replays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = load_cases(FORMAT_2 / "recorded.jsonl", types=[Cart])
    flow = ShadowFlow("sample", 0)
    comparisons = [run_suite(flow, sell, partial(sell, discount=n), cases)[0] for n in (0, 1)]
    assert [(comparison.outcome, comparison.paths) for comparison in comparisons] == [
        ("match", ()),
        ("mismatch", ("@.http[0].body.cents",)),
    ]


def issue_receipt(cart, url, discount=0):
    """Do not change this, or `create_app`: the format 3 corpus holds their calls."""
    return {
        "sale": sell(cart, url, discount),
        "issued_at": datetime.now(UTC).date(),
        "id": uuid4(),
        "token": os.urandom(8),
        "prize": random.random(),
        "vat": Decimal("0.20"),
        "pid": os.getpid(),
    }


def create_app(step=1):
    app = flask.Flask(__name__)
    app.secret_key = "sample"

    @app.post("/cart/<sku>")
    def add_item(sku):
        flask.session["count"] = flask.session.get("count", 0) + step
        return {"sku": sku, "count": flask.session["count"], **flask.request.get_json()}

    return app


def load_format_3_cases(flow):
    return load_cases(FORMAT_3 / "corpus", keys=[FORMAT_3 / "sample.pem"], types=[Cart], flow=flow)


@pytest.mark.parametrize(
    ("discount", "expected_paths"), [(0, None), (1, ("@.http[0].body.cents",))]
)
def test_format_3_function_case_replays(tmp_path, monkeypatch, discount, expected_paths):
    monkeypatch.chdir(tmp_path)
    flow, function = (
        ShadowFlow("receipt", 0, ignore=["$.pid"]),
        partial(issue_receipt, discount=discount),
    )
    [comparison] = replay_cases(flow, function, load_format_3_cases("receipt"))
    assert (comparison.paths if comparison.diverged else None) == expected_paths


@pytest.mark.parametrize(("step", "outcome"), [(1, "match"), (2, "mismatch")])
def test_format_3_request_cases_replay(step, outcome):
    comparisons = replay_cases(ShadowFlow("web", 0), create_app(step), load_format_3_cases("web"))
    assert [(item.outcome, item.route) for item in comparisons] == [
        (outcome, "POST /cart/<sku>")
    ] * 2


def test_format_3_corpus_replays_with_its_stored_rules():
    env = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests", ROOT / "tests" / "e2e"]))}
    targets = "--function", "test_formats:issue_receipt", "--type", "test_formats:Cart"
    args = "corpus", "--key", "sample.pem", "--flow", "receipt", "--json", *targets
    process = run_cli("replay", *args, cwd=FORMAT_3, env=env)
    assert (process.returncode, process.stderr) == (0, "")
    [flow] = json.loads(process.stdout)["flows"]
    assert (flow["milestone"], flow["comparisons"]) == ("m1", 1)
