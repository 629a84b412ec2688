"""A case is loaded with its recording, and a case file cannot run code."""

import dataclasses
import json
import sys

import flask
import pytest
from apps.flask_helpers import FlaskSite
from apps.flask_site import Order, db
from databases import run_query
from support import get_paths

from shadowflow import NoopEncryptionService, ShadowFlow, effects
from shadowflow._context import get_context
from shadowflow._experiment.case_files import LoggedCase
from shadowflow._recording.recorder import Recorder
from shadowflow.testing import load_cases, run_suite

side_effects = []


@dataclasses.dataclass
class Cart:
    items: list


@effects.reads
def get_price(item):
    side_effects.append("read")
    if item == "gone":
        raise KeyError(item)
    return len(item)


@effects.writes
def charge(cents):
    side_effects.append(cents)


def pay(cart):
    charge(sum(map(get_price, cart.items)))


@pytest.fixture
def write_case_file(create_flow, tmp_path):
    """Return a function that writes one mismatching call to a case file."""

    def write_file(call, **options):
        flow = create_flow(encryption=NoopEncryptionService(), capture_inputs=True, **options)
        call(flow)
        (file := tmp_path / "cases.jsonl").write_text(json.dumps(flow.payload))
        side_effects.clear()
        return file

    return write_file


def test_both_functions_replay_recorded_and_shadow_reads(write_case_file):
    def incorrect_candidate(cart):
        pay(Cart([*cart.items, "bag"]))

    cases = load_cases(
        write_case_file(lambda flow: flow.compare(pay, incorrect_candidate, Cart(["tea"]))),
        types=[Cart],
    )
    flow = ShadowFlow("f", 0, recheck=True)
    assert get_paths(run_suite(flow, pay, incorrect_candidate, cases)[0]) == [
        "@.calls.charge[0].cents"
    ]
    assert run_suite(flow, pay, pay, cases)[0].outcome == "match"
    assert side_effects == []


def test_recorded_error_is_replayed(write_case_file):
    def call(flow):
        with pytest.raises(KeyError):
            flow.compare(pay, str, Cart(["gone"]))

    cases = load_cases(write_case_file(call, compare_errors=True), types=[Cart])
    assert run_suite(ShadowFlow("f", 0, compare_errors=True), pay, pay, cases)[0].outcome == "match"
    [comparison] = run_suite(ShadowFlow("f", 0), pay, pay, cases)
    assert (comparison.outcome, comparison.error_type, side_effects) == (
        "uncomparable",
        "KeyError",
        [],
    )


def test_flask_request_and_row_replay_against_an_empty_database(write_case_file, tmp_path):
    def get_amount_due(order):
        return {"who": order.user.name, "due": order.total * flask.request.json["months"]}

    def incorrect_candidate(order):
        return get_amount_due(order) | {"due": order.total}

    site = FlaskSite(f"sqlite:///{tmp_path}/web.db")
    file = write_case_file(
        lambda flow: site.post_to_view(
            lambda: flow.compare(get_amount_due, incorrect_candidate, db.session.get(Order, 1)),
            json={"months": 3},
            headers={"Cookie": "a=hunter2", "Authorization": "Basic hunter2"},
        )
    )
    assert "hunter2" not in file.read_text()
    for table in "flask_order", "flask_user":
        run_query(site.url, f"delete from {table}")
    cases, flow = load_cases(file, app=site.app), ShadowFlow("f", 0)
    assert get_paths(run_suite(flow, get_amount_due, incorrect_candidate, cases)[0]) == ["$.due"]
    assert run_suite(flow, get_amount_due, get_amount_due, cases)[0].outcome == "match"
    site.engine.dispose()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("", "", "Cart.*types"),
        (__name__, "this", "types"),
        ('"channel": "reads"', '"channel": "this"', "unknown kind"),
        ('"exchanges"', '"other"', "damaged"),
        ('"answer": 3', '"error": 3', "not an exception"),
    ],
)
def test_invalid_case_raises_and_imports_nothing(write_case_file, old, new, cause):
    file = write_case_file(lambda flow: flow.compare(pay, str, Cart(["tea"])))
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        load_cases(file, types=[Cart] if '"' in old else [])
    assert "this" not in sys.modules


def test_replay_leaves_the_callers_context_unchanged():
    case = LoggedCase(1)
    case.recording, case.request, case.rows, case.app = Recorder(), None, [], flask.Flask("shop")
    context = get_context()
    assert run_suite(ShadowFlow("f", 0), abs, abs, [case])[0].outcome == "match"
    assert get_context() is context
