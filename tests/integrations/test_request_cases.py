"""A request is serialized for a case without its credentials, and deserialized."""

import io
import json
from contextvars import copy_context

import flask
import pytest
from apps.django_helpers import post_to_view
from apps.django_site import Sale, User
from django.contrib import messages
from django.db import connection
from django.test.utils import CaptureQueriesContext
from flask_login import current_user
from rest_framework.decorators import api_view
from rest_framework.response import Response

from shadowflow import NoopEncryptionService
from shadowflow._context import use_interceptor
from shadowflow._recording.recorder import Recorder
from shadowflow._recording.surrogates import replace_secret
from shadowflow._values.copy.copier import Copier
from shadowflow._values.serialize.codec import deserialize_value, serialize_value
from shadowflow.integrations.django.isolation import DjangoIsolation
from shadowflow.integrations.flask.isolation import FlaskIsolation
from shadowflow.integrations.flask.replay import push_request_context
from shadowflow.integrations.loader import loader

HEADERS = {
    "X-Shop": "north",
    "Authorization": "Bearer hunter2",
    "X-Api-Key": "hunter2",
    "X-Otp": "hunter2",
    "X-CSRFToken": "hunter2",
    "Referer": "http://shop.test/?token=hunter2",
}
FIELDS = {"note": "thé", "password": "hunter2"}
SURROGATE = replace_secret("hunter2")
REDACTED = {"note": "thé", "password": SURROGATE}


def round_trip(value, *secrets):
    text = json.dumps(serialize_value(value, 200_000))
    for secret in ("hunter2", *secrets):
        assert secret not in text
        assert secret.encode().hex() not in text
    return deserialize_value(json.loads(text))


def capture_call(isolation_class, value, function):
    """Call `function(value)` as a serving function. Return `value`'s copy, and the isolation."""

    def serve_call():
        copier, recorder = Copier(), Recorder()
        recorder.is_for_case = True
        copy, isolation = copier.copy(value), isolation_class.capture(copier)
        with use_interceptor(recorder):
            function(value)
        for callback in copier.after_current_callbacks:
            callback()
        return copy, isolation

    loader.install_all()
    return copy_context().run(serve_call)


@pytest.mark.parametrize(
    ("options", "read_body", "expected"),
    [
        (
            {"data": FIELDS, "content_type": "application/json"},
            lambda request: json.loads(request.body),
            REDACTED,
        ),
        (
            {
                "data": "note=th%C3%A9&password=hunter2",
                "content_type": "application/x-www-form-urlencoded",
            },
            lambda request: request.POST.dict(),
            REDACTED,
        ),
        (
            {"data": {**FIELDS, "f": io.BytesIO(b"\xff\r\n")}},
            lambda request: [request.POST.dict(), request.FILES["f"].read()],
            [REDACTED, b"\xff\r\n"],
        ),
    ],
)
def test_django_request_round_trips(client, options, read_body, expected):
    def view(request):
        request.session.update({"cart": [7], "api_token": "hunter2"})
        request.sales, request.api_token = Sale.objects.all(), "hunter2"
        len(request.sales)
        copies.append(
            capture_call(DjangoIsolation, request, lambda r: [read_body(r), r.user.id])[0]
        )

    copies, user = [], User.objects.get()
    user.set_password("hunter2")
    user.save()
    client.force_login(user)
    post_to_view(client, view, headers=HEADERS, **options)
    with CaptureQueriesContext(connection) as queries:
        request = round_trip(copies[0], user.password, client.cookies["sessionid"].value)
        assert (request.user.username, [sale.total for sale in request.sales]) == ("ann", [10])
    assert not queries
    assert (request.method, request.build_absolute_uri()) == ("POST", "http://testserver/view?q=1")
    assert (request.headers["X-Shop"], request.currency, read_body(request)) == (
        "north",
        "GBP",
        expected,
    )
    assert request.COOKIES["sessionid"] == request.session.session_key
    assert (request.session["cart"], request.session["api_token"]) == ([7], SURROGATE)
    assert request.resolver_match.kwargs == {"name": "view"}
    messages.info(request, "the request has a message storage")


def test_drf_request_round_trips(client):
    @api_view(["POST"])
    def view(request):
        copies.append(capture_call(DjangoIsolation, request, lambda r: r.data)[0])
        return Response()

    copies = []
    post_to_view(client, view, FIELDS, content_type="application/json")
    request = round_trip(copies[0])
    assert (request.data, request.query_params["q"], request.user.username) == (
        REDACTED,
        "1",
        "ann",
    )


@pytest.mark.parametrize(
    ("options", "read_body", "expected"),
    [
        ({"json": FIELDS}, lambda r: r.json, REDACTED),
        ({"data": FIELDS}, lambda r: r.form.to_dict(), REDACTED),
        ({"data": {"f": (io.BytesIO(b"\xff"), 'a"b')}}, lambda r: r.files["f"].read(), b"\xff"),
        ({"data": b"\xff"}, lambda r: r.get_data(), b"\xff"),
    ],
)
def test_flask_request_round_trips(web, options, read_body, expected):
    def view():
        flask.g.tenant, flask.g.lines, flask.g.name = "acme", iter([]), current_user.name
        isolations.append(capture_call(FlaskIsolation, flask.request, read_body)[1])

    isolations = []
    cookie = web.client.get("/login").headers["Set-Cookie"].split(";")[0].partition("=")[2]
    web.post_to_view(view, "/7?q=1&api_key=hunter2", headers=HEADERS, **options)
    with push_request_context(web.app, round_trip(isolations[0].serialize_request(), cookie)):
        request = flask.request
        assert (request.url, request.view_args) == (
            f"http://localhost/7?q=1&api_key={SURROGATE}",
            {"n": 7},
        )
        assert (request.headers["X-Shop"], read_body(request)) == ("north", expected)
        assert (flask.g.tenant, current_user.name, "lines" in flask.g) == ("acme", "ann", False)
        assert request.cookies["session"] == replace_secret(cookie)
        assert flask.session["_user_id"] == current_user.get_id()


def test_key_parameter_and_otp_header_are_not_stored(create_flow, web):
    flow = create_flow(capture_inputs=True, encryption=NoopEncryptionService())
    headers = {"X-Otp": "hunter2", "X-Shop": "north"}
    web.post_to_view(lambda: flow.compare(str, int), "/7?key=hunter2&q=1", headers=headers)
    request = flow.payload["inputs"]["request"]
    assert "hunter2" not in json.dumps(flow.payload)
    assert request["query"] == f"key={SURROGATE}&q=1"
    assert (request["headers"]["X-Otp"], request["headers"]["X-Shop"]) == (SURROGATE, "north")


def test_reading_a_body_missing_from_the_case_raises(web):
    isolations = []
    web.post_to_view(
        lambda: isolations.append(capture_call(FlaskIsolation, None, bool)[1]), data=b"payload"
    )
    with (
        push_request_context(web.app, isolations[0].serialize_request()),
        pytest.raises(RuntimeError, match="not in the case"),
    ):
        flask.request.get_data()


@pytest.mark.parametrize("data", [None, {}, {"g": {}, "method": "GET"}, {"g": {}, "headers": 1}])
def test_malformed_request_raises(web, data):
    with pytest.raises(ValueError, match="malformed"), push_request_context(web.app, data):
        pass


def test_credential_columns_of_a_row_are_redacted():
    user = User(username="ann", password="hunter2")
    user.api_token, user.otp_secret, user.has_token = "hunter2", b"hunter2", True
    user.key = "plan"
    copy = round_trip(user)
    assert copy.key == "plan"
    assert (copy.password, copy.api_token, copy.otp_secret) == (
        SURROGATE,
        SURROGATE,
        SURROGATE.encode(),
    )
    assert (copy.username, copy.has_token, user.api_token) == ("ann", True, "hunter2")
