"""`ShadowMiddleware`: the client gets the same response as without it."""

import io
import socket
import threading
from contextlib import closing
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import flask
import pytest
from apps.django_site import views
from django.core.handlers.wsgi import WSGIHandler
from django.http import JsonResponse
from support import wait_until
from werkzeug.serving import make_server

from shadowflow import effects, in_shadow
from shadowflow.wsgi import ShadowMiddleware

pytestmark = pytest.mark.filterwarnings("error::wsgiref.validate.WSGIWarning")
events = []


@effects.writes
def charge_card(cents):
    events.append(cents)


def send_request(app, path="/", body=b"", **extra_environ):
    """Call `app` through wsgiref's validator, and return the status, headers and chunks."""
    environ = {"SCRIPT_NAME": "", "PATH_INFO": path, "QUERY_STRING": "", "REQUEST_METHOD": "POST"}
    environ |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body)), **extra_environ}
    setup_testing_defaults(environ)
    status_and_headers, chunks = [], []

    def start_response(status, headers, _error=None):
        status_and_headers[:] = status, headers
        return chunks.append

    with closing(validator(app)(environ, start_response)) as result:
        chunks.extend(result)
    return *status_and_headers, chunks


class ClosableBody:
    def __init__(self, chunks):
        self.chunks = chunks

    def __iter__(self):
        return iter(self.chunks)

    def close(self):
        events.append("shadow closed" if in_shadow() else "closed")


def echo_app(environ, start_response):
    data = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
    start_response("200 OK", [("Content-Type", "text/plain")])(b"written ")
    return ClosableBody([b"", data, b"!"])


def generator_app(environ, start_response):
    start_response("201 Created", [("Content-Type", "text/plain")])
    yield from environ["wsgi.input"]


def list_app(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [b"one"]


@pytest.fixture(autouse=True)
def _clear_events():
    events.clear()


@pytest.mark.parametrize("percentage", [0, 100])
@pytest.mark.parametrize("app", [echo_app, generator_app, list_app])
def test_middleware_conforms_to_wsgi_and_preserves_chunks(create_flow, app, percentage):
    flow = create_flow(percentage, recheck=True, share=[events])
    expected = send_request(app, body=b"a\nb")
    events.clear()
    shadowed = ShadowMiddleware(flow, validator(app), validator(app))
    assert send_request(shadowed, body=b"a\nb") == expected
    assert flow.outcomes == ["match"] * bool(percentage)
    if app is echo_app:
        assert events == ["closed", "shadow closed"][: 1 + bool(percentage)]


def test_list_body_is_returned_as_a_list(create_flow):
    flow, environ = create_flow(), {}
    setup_testing_defaults(environ)
    assert ShadowMiddleware(flow, list_app, list_app)(environ, lambda *_: None) == [b"one"]
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize("serve", [0, 100])
def test_flask_app_is_shadowed_by_django_app(create_flow, serve):
    flask_app = flask.Flask(__name__)

    @flask_app.post("/pay")
    def pay_order():
        charge_card(cents := int(flask.request.form["price"]) * 2)
        return {"cents": cents}

    def new_pay(request):
        charge_card(cents := int(request.POST["price"]) ** 2)
        return JsonResponse({"cents": cents})

    views["pay"], flow = new_pay, create_flow(serve=serve)
    app = ShadowMiddleware(flow, flask_app, WSGIHandler())
    for price in b"2", b"3":
        send_request(
            app, "/pay", b"price=" + price, CONTENT_TYPE="application/x-www-form-urlencoded"
        )
        assert flow.wait()
    assert [comparison.paths for comparison in flow.comparisons] == [
        (),
        ("$.body.cents", "@.calls.charge_card[0].cents"),
    ]
    assert events == [4, 9 if serve else 6]


def test_body_over_the_limit_is_delivered_and_uncomparable(create_flow):
    flow, body = create_flow(), bytes(17 * 2**20)
    assert send_request(ShadowMiddleware(flow, echo_app, echo_app), body=body)[2][2] == body
    assert "16 MiB" in flow.line["reason"]


def test_shadow_cannot_read_an_unrecorded_body(create_flow):
    flow = create_flow()
    send_request(ShadowMiddleware(flow, list_app, echo_app), body=b"unread")
    assert "request body" in flow.line["reason"]


def test_seeking_the_body_is_uncomparable(create_flow):
    def seeking_app(environ, start_response):
        environ["wsgi.input"].seek(2)
        return echo_app(environ, start_response)

    flow, environ = create_flow(), {"wsgi.input": io.BytesIO(b"body"), "CONTENT_LENGTH": "4"}
    setup_testing_defaults(environ)
    body = ShadowMiddleware(flow, seeking_app, echo_app)(environ, lambda *_: len)
    assert list(body) == [b"", b"dy", b"!"]
    body.close()
    assert flow.outcomes == ["uncomparable"]
    assert "seeks" in flow.line["reason"]


@pytest.mark.parametrize(
    "read_body",
    [
        lambda stream: stream.read(0) + stream.read(),
        lambda stream: stream.read1(2) + stream.readline() + stream.read(9),
        lambda stream: b"".join(stream.readlines()),
        lambda stream: next(stream) + b"".join(stream),
        lambda stream: stream.readinto(buffer := bytearray(9)) and bytes(buffer).rstrip(b"\0"),
    ],
)
def test_every_read_method_is_recorded(create_flow, read_body):
    def create_app(read):
        return lambda environ, start: list_app(environ, start) and [read(environ["wsgi.input"])]

    flow = create_flow()
    environ = {"wsgi.input": io.BytesIO(b"one\ntwo"), "CONTENT_LENGTH": "7"}
    setup_testing_defaults(environ)
    app = ShadowMiddleware(flow, create_app(read_body), create_app(lambda stream: stream.read()))
    assert app(environ, lambda *_: None) == [b"one\ntwo"]
    assert flow.outcomes == ["match"]


def test_exception_propagates_to_the_server(create_flow):
    def failing_app(environ, start_response):
        yield from list_app(environ, start_response)
        raise error

    flow, error = create_flow(), OSError()
    with pytest.raises(OSError) as raised:
        send_request(ShadowMiddleware(flow, failing_app, list_app))
    assert raised.value is error
    assert flow.wait()
    assert (flow.stats.sampled, flow.stats.running) == (0, 0)


def test_chunks_are_streamed_and_a_disconnect_drops_the_shadow(create_flow):
    def endless_app(environ, start_response):
        list_app(environ, start_response)
        return ClosableBody(generate_chunks())

    def generate_chunks():
        yield b"first"
        assert first_chunk_received.wait(60)
        while True:
            yield bytes(65536)

    flow, first_chunk_received = create_flow(), threading.Event()
    server = make_server("127.0.0.1", 0, ShadowMiddleware(flow, endless_app, list_app))
    threading.Thread(target=server.handle_request).start()
    with socket.create_connection(server.server_address, 60) as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        received = b""
        while b"first" not in received:
            received += client.recv(1000)
    first_chunk_received.set()
    wait_until(lambda: events)
    server.server_close()
    assert (events, flow.drops) == (["closed"], {"unread": 1})
