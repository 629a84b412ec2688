"""`compare_iterators`: the caller reads lazily, and the shadow starts at the end."""

import csv
import gc
import io
import itertools

import flask
import pytest
from apps import django_site  # noqa: F401 (it configures Django)
from django.http import HttpResponse, StreamingHttpResponse

from shadowflow import effects

log = []


@effects.writes
def mark_row(n):
    log.append(n)


def generate_rows(count, wrong_index=None):
    row = {}
    for n in range(count):
        mark_row(n)
        row["n"] = -1 if n == wrong_index else n
        yield row


@pytest.fixture
def flow(create_flow):
    log.clear()
    return create_flow(compare_iterators=True)


@pytest.mark.parametrize(("wrong_index", "paths"), [(None, ()), (1, ("$[1].n",))])
def test_items_are_produced_lazily_and_compared_as_yielded(flow, wrong_index, paths):
    result = flow.compare(generate_rows, lambda count: generate_rows(count, wrong_index), 3)
    assert log == []
    assert next(result) == {"n": 0}
    assert (log, flow.outcomes) == ([0], [])
    assert [row.pop("n") for row in result] == [1, 2]
    assert flow.wait()
    assert ([comparison.paths for comparison in flow.comparisons], log) == ([paths], [0, 1, 2])


def test_caller_io_between_items_is_not_recorded(flow):
    for _ in flow.compare(generate_rows, generate_rows, 2):
        mark_row("the caller's own")
    assert flow.outcomes == ["match"]


def test_list_and_iterator_are_interchangeable(flow):
    assert list(flow.compare(lambda: iter([1, 2]), lambda: [1, 2])) == [1, 2]
    assert flow.compare(lambda: [1, 2], lambda: map(int, "12")) == [1, 2]
    assert flow.outcomes == ["match"] * 2


def test_unfinished_iterator_is_dropped_and_closed(flow):
    def generate_numbers():
        try:
            yield from range(9)
        finally:
            log.append("closed")

    closed, discarded = (flow.compare(generate_numbers, generate_numbers) for _ in range(2))
    assert next(closed) == next(discarded) == 0
    closed.close()
    del discarded
    gc.collect()
    assert (flow.drops, flow.stats.running, log) == ({"unread": 2}, 0, ["closed"] * 2)


def test_send_and_return_value_pass_through(flow):
    def double_sent_value():
        return (yield 1) * 2

    result = flow.compare(double_sent_value, double_sent_value)
    assert next(result) == 1
    with pytest.raises(StopIteration) as end:
        result.send(4)
    assert (end.value.value, flow.drops) == (8, {"unread": 1})


def test_error_in_mid_stream_reaches_the_caller_or_is_the_outcome(flow):
    def fail_after_one_item():
        yield 1
        raise KeyError

    with pytest.raises(KeyError):
        list(flow.compare(fail_after_one_item, fail_after_one_item))
    assert list(flow.compare(lambda: iter([1]), fail_after_one_item)) == [1]
    assert (flow.outcomes, flow.stats.sampled) == (["error"], 1)


def test_endless_candidate_stream_is_uncomparable(flow):
    assert list(flow.compare(lambda: iter([]), lambda: itertools.repeat([0] * 1000))) == []
    assert flow.line["outcome"] == "uncomparable"


def export_csv(price):
    for row in ("sku", "price"), ("tea", price):
        csv.writer(line := io.StringIO()).writerow(row)
        yield line.getvalue()


@pytest.mark.parametrize(("price", "outcome"), [(4, "match"), (5, "mismatch")])
def test_streamed_csv_export(flow, price, outcome):
    app = flask.Flask(__name__)

    def create_response(price):
        return flask.Response(
            flask.stream_with_context(export_csv(price)), mimetype="text/csv"
        ), 200

    app.get("/")(flow.shadow(lambda: create_response(price))(lambda: create_response(4)))
    assert app.test_client().get("/").text == "sku,price\r\ntea,4\r\n"
    response = flow.compare(
        lambda: StreamingHttpResponse(export_csv(4)),
        lambda: HttpResponse("".join(export_csv(price))),
    )
    response["X-Added-By-Middleware"] = "1"
    assert response.getvalue() == b"sku,price\r\ntea,4\r\n"
    assert flow.outcomes == [outcome] * 2


def test_unread_iterator_that_its_owner_holds_releases_its_permit(flow):
    class Report:
        def generate_rows(self):
            yield 1

    report = Report()
    report.rows = flow.compare(report.generate_rows, report.generate_rows)
    del report
    gc.collect()
    assert flow.drops == {"unread": 1}
