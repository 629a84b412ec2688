"""A shadow in a Flask view, with Flask-SQLAlchemy and Flask-Login."""

import gzip
import io
import sqlite3
import time
from types import SimpleNamespace

import pytest
from apps.flask_helpers import write_order
from apps.flask_site import Order, User, db
from flask import Response, current_app, flash, g, jsonify, redirect, request, session, url_for
from flask_login import current_user
from itsdangerous import TimestampSigner
from sqlalchemy import select
from support import compare_values, get_paths, wait_until
from werkzeug.security import generate_password_hash

import shadowflow
from shadowflow.integrations.web.call_state import CallState, get_call_states


@pytest.mark.parametrize("body", [{"json": {"a": [1]}}, {"data": {"field": "x"}}, {}])
def test_candidate_reads_the_request_after_it_has_ended(create_flow, web, body):
    def read_request():
        return {
            "url": [request.url, request.args, request.view_args, request.endpoint],
            "input": [request.headers["X-A"], request.cookies, request.get_json(silent=True)],
            "form": request.form,
            "state": [dict(session), g.cart, g.order.total, g.order.user.name, request.tenant],
            "user": [current_user.name, g.order.user == current_user, len(current_user.orders)],
            "app": [current_app.name, url_for("view", n=1, _external=True)],
        }

    def view():
        g.cart, g.order, request.tenant = ["tea"], db.session.get(Order, 1), "acme"
        flow.compare(read_request, lambda: flow.hang() or read_request())

    flow = create_flow()
    web.client.get("/login")
    web.post_to_view(view, "/7?q=1&q=2", headers={"X-A": "b"}, **body)
    flow.release.set()
    assert flow.outcomes == ["match"]


def test_candidate_cannot_modify_the_live_request(create_flow, web):
    def mutate_request():
        g.cart.clear()
        g.order.total = 0
        g.added = session["role"] = request.environ["added"] = request.view_args["n"] = "x"
        request.json["a"].clear()

    def view():
        g.cart, g.order = ["tea"], db.session.get(Order, 1)
        flow.compare(lambda: request.json and None, mutate_request)
        assert flow.outcomes == ["mismatch"]
        assert (g.cart, request.json, request.view_args) == (["tea"], {"a": [1]}, {"n": 7})
        assert "added" not in {*g, *request.environ}
        db.session.commit()

    flow = create_flow()
    web.app.after_request_funcs.clear()  # Flask-Login's, which reads the session
    response = web.post_to_view(view, json={"a": [1]})
    assert not {"Set-Cookie", "Vary"} & set(response.headers.keys())
    assert web.get_totals() == [10]


def test_both_sides_start_from_the_same_state(create_flow, web):
    def count_visit():
        session["visits"] = session.get("visits", 0) + 1
        return [session["visits"], request.json.pop()]

    flow = create_flow()
    web.post_to_view(lambda: flow.compare(count_visit, count_visit), json=[1, 2])
    assert flow.outcomes == ["match"]


def test_shadow_does_not_close_or_consume_live_resources(create_flow, web):
    teardowns = []
    web.app.teardown_request(lambda _: teardowns.append("request"))
    web.app.teardown_appcontext(lambda _: teardowns.append((g.get("lock_id"), g.pop("db").close())))

    def read_request():
        if "db" not in g:
            g.db = sqlite3.connect(":memory:")
        return [request.files["file"].filename, request.form["field"]]

    def view():
        g.lock_id = "lock-1"
        flow.compare(
            read_request, lambda: request.files["file"].read() == b"content" and read_request()
        )
        assert flow.outcomes == ["match"]
        assert teardowns == [(None, None)]
        assert g.db.execute("select 1").fetchall()
        return request.files["file"].read()

    flow = create_flow()
    assert (
        web.post_to_view(view, data={"file": (io.BytesIO(b"content"), "a.txt"), "field": "x"}).text
        == "content"
    )
    assert teardowns[1:] == ["request", ("lock-1", None)]


def test_argument_with_a_stream_is_uncomparable(create_flow, web):
    def view():
        response = Response(iter([b"content"]))
        flow.compare(bool, lambda copy: list(copy.response), response)
        assert flow.outcomes == ["uncomparable"]
        return response

    flow = create_flow()
    assert web.post_to_view(view).text == "content"


def query_with_membership_test():
    if "db" not in g:
        g.db = sqlite3.connect(":memory:")
    return g.db.execute("select 1").fetchall()


def query_with_getattr():
    if getattr(g, "db", None) is None:
        g.db = sqlite3.connect(":memory:")
    return g.db.execute("select 1").fetchall()


@pytest.mark.parametrize(
    ("candidate", "outcome"),
    [
        (query_with_membership_test, "match"),
        (query_with_getattr, "match"),
        (lambda: [(g.report.rows,)], "match"),
        (lambda: g.db.close(), "uncomparable"),
        (lambda: g.report.db.close(), "uncomparable"),
    ],
)
def test_resource_in_g_is_not_shared_with_the_shadow(create_flow, web, candidate, outcome):
    def view():
        query_with_membership_test()
        g.report = SimpleNamespace(db=g.db, rows=1)
        flow.compare(query_with_membership_test, candidate)
        assert flow.outcomes == [outcome]
        assert query_with_membership_test() == [(1,)]
        g.db.close()

    flow = create_flow()
    web.post_to_view(view)
    assert outcome == "match" or "share=" in flow.line["reason"]


def add_to_cart(*, modified):
    session["cart"].append("jam")
    session.modified = modified


@pytest.mark.parametrize(
    ("current", "candidate", "expected"),
    [
        (lambda: flash("Saved"), lambda: flash("Saved"), []),
        (lambda: flash("Saved"), lambda: flash("Deleted"), ["@.session._flashes[0][1]"]),
        (lambda: flash("Saved"), lambda: None, ["@.session._flashes"]),
        (lambda: session.update(cart=["tea"]), lambda: None, []),
        (lambda: session.pop("cart") and None, lambda: None, ["@.session.cart"]),
        (
            lambda: add_to_cart(modified=True),
            lambda: add_to_cart(modified=False),
            ["@.session._modified"],
        ),
    ],
)
def test_session_changes_and_flashes_are_compared(create_flow, web, current, candidate, expected):
    flow = create_flow()
    web.post_to_view(lambda: session.update(cart=["tea"]))
    web.post_to_view(lambda: flow.compare(current, candidate))
    assert flow.outcomes == ["mismatch" if expected else "match"]
    assert list(flow.comparisons[0].paths) == expected


def test_salts_and_signature_timestamps_are_replayed(create_flow, web):
    def generate_secrets():
        signer = TimestampSigner("key")
        return [generate_password_hash("secret", "pbkdf2:sha256:1"), signer.sign("token")]

    def generate_secrets_later():
        second = int(time.time())
        wait_until(lambda: int(time.time()) > second)
        return generate_secrets()

    flow = create_flow()
    web.post_to_view(lambda: flow.compare(generate_secrets, generate_secrets_later) and "")
    assert flow.outcomes == ["match"]


def test_call_state_is_removed_when_compare_returns_or_raises(create_flow, web):
    def view():
        assert flow.compare(lambda: len(get_call_states()), int)
        assert not get_call_states()
        with pytest.raises(ZeroDivisionError):
            flow.compare(lambda: 1 / 0, int)
        assert not get_call_states()

    flow = create_flow()
    web.post_to_view(view)


def test_pagination_and_session_info_are_supported(create_flow, web):
    def get_page():
        return [db.paginate(select(Order)), db.session.info["tenant"]]

    def view():
        db.session.info["tenant"] = "acme"
        flow.compare(get_page, get_page)

    flow = create_flow()
    web.post_to_view(view)
    assert flow.outcomes == ["match"]


def test_candidate_cannot_consume_the_live_body(create_flow, web):
    def view():
        flow.compare(int, lambda: request.get_data())
        assert "request body" in flow.line["reason"]
        return request.stream.read()

    flow = create_flow()
    assert web.post_to_view(view, data=b"payload").text == "payload"


def test_view_function_is_shadowed(create_flow, web):
    def create_response(total):
        response = jsonify(total=total, name=request.json["name"])
        response.set_cookie("seen", "1", max_age=60)
        return response, 201

    flow = create_flow()
    web.app.post("/whole/<int:n>")(
        flow.shadow(lambda n: create_response(n + n))(lambda n: create_response(n * n))
    )
    for n in (2, 3):
        assert web.client.post(f"/whole/{n}", json={"name": "a"}).json["total"] == n * n
        assert flow.wait()
    assert [comparison.paths for comparison in flow.comparisons] == [(), ("$[0].body.total",)]


def test_responses_compare_by_content():
    def create_json_response(body, **headers):
        return Response(body, mimetype="application/json", headers=headers)

    assert (
        compare_values(
            create_json_response('{"a":1,"b":2}', Date="x"),
            create_json_response('{"b": 2, "a": 1}'),
        ).outcome
        == "match"
    )
    assert get_paths(
        compare_values(create_json_response("[1]"), create_json_response("[1.0]"))
    ) == ["$.body[0]"]
    assert (
        compare_values(create_json_response("[1.50]"), create_json_response("[15e-1]")).outcome
        == "match"
    )
    assert (
        compare_values(*(create_json_response(f"12345678901234567.{n}") for n in (1, 2))).outcome
        == "mismatch"
    )
    assert get_paths(compare_values(create_json_response("{"), create_json_response("}"))) == [
        "$.body"
    ]
    assert get_paths(compare_values(Response("a", 200), Response("a", 404))) == ["$.status"]
    assert "$.headers.Location" in get_paths(compare_values(redirect("/a"), redirect("/b")))
    cookies = [Response(headers={"Set-Cookie": f"id=1; {flag}"}) for flag in ("Secure", "Path=/")]
    assert get_paths(compare_values(*cookies)) == ["$.cookies.id.secure", "$.cookies.id.path"]
    stream = Response(iter([b"a"]))
    assert compare_values([stream], [stream]).outcome == "uncomparable"
    assert stream.get_data() == b"a"


def test_change_to_a_related_row_is_a_difference(create_flow, web):
    def rename_user(order, name):
        order.user.name = name
        return order

    flow = create_flow()
    web.post_to_view(
        lambda: (
            flow.compare(
                lambda o: rename_user(o, "a"), lambda o: rename_user(o, "b"), Order.query.one()
            )
            and ""
        )
    )
    assert flow.line["paths"] == ["$.user.name", "@.unflushed[0].values.name"]
    a, b = (User(name="a", orders=[Order(total=n)]) for n in (1, 2))
    assert get_paths(compare_values(a, b)) == ["$.orders[0].total"]


def test_row_in_a_closure_is_copied_and_can_lazy_load(create_flow, web):
    def view():
        order = db.session.get(Order, 1)
        flow.compare(lambda: "ann", lambda: order.user.name)
        assert flow.outcomes == ["match"]
        assert "user" not in vars(order)

    flow = create_flow()
    web.post_to_view(view)


def test_normalize_gets_row_copies_that_can_lazy_load(create_flow, web):
    def clear_order(order):
        name, order.total, order.user.name = order.user.name, 0, "bob"
        return name

    def view():
        order = flow.compare(lambda: db.session.get(Order, 1), lambda: Order.query.one())
        assert flow.outcomes == ["match"]
        assert (order.total, order.user.name, len(db.session.dirty)) == (10, "ann", 0)

    flow = create_flow(normalize=clear_order)
    web.post_to_view(view)


@pytest.mark.parametrize("normalize", [None, lambda order: order, lambda order: order.total])
def test_row_expired_by_a_commit_is_compared(create_flow, web, normalize):
    def create_order():
        db.session.add(order := Order(total=20))
        db.session.commit()
        return order

    flow = create_flow(normalize=normalize)
    web.post_to_view(lambda: flow.compare(create_order, create_order) and "")
    assert (flow.outcomes, web.get_totals()) == (["match"], [10, 20])


def test_column_with_a_leading_underscore_is_compared():
    assert get_paths(compare_values(User(_balance=100), User(_balance=999))) == ["$._balance"]


def test_compressed_body_is_compared_by_content():
    def create_gzip_response(mtime):
        body = gzip.compress(b'{"a": 1}', mtime=mtime)
        return Response(body, mimetype="application/json", headers={"Content-Encoding": "gzip"})

    assert compare_values(create_gzip_response(1), create_gzip_response(2)).outcome == "match"


@pytest.mark.parametrize("argument", [1, iter("uncomparable")])
def test_hook_writes_through_a_separate_session(create_flow, web, argument):
    def view():
        db.session.add(Order(total=20))
        flow.compare(bool, bool, argument)
        assert flow.wait()

    flow = create_flow(hooks=[lambda _: write_order()])
    web.post_to_view(view)
    assert web.get_totals() == [10, 666]
    assert web.engine.pool.checkedout() == 0


def test_integrations_can_be_disabled(create_flow, web):
    shadowflow.configure(integrations=[])
    flow = create_flow()
    web.post_to_view(
        lambda: (
            flow.compare(lambda: id(g._get_current_object()), lambda: id(g._get_current_object()))
            and ""
        )
    )
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize("has_upload", [False, True])
def test_failure_in_call_state_does_not_fail_the_request(create_flow, web, monkeypatch, has_upload):
    def read_body():
        return request.files["file"].read() if has_upload else request.get_data()

    monkeypatch.setattr(CallState, "get_state", property())  # raises AttributeError
    flow, bodies = create_flow(), []
    data = {"file": (io.BytesIO(b"body"), "a.txt")} if has_upload else b"body"
    web.post_to_view(lambda: bodies.append(flow.compare(read_body, read_body)), data=data)
    assert (bodies, flow.outcomes) == ([b"body"], ["uncomparable"])
