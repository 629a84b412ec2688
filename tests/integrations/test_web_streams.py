"""Responses that are streamed, sent as files or rendered from iterators."""

import gzip
import inspect
import io
import itertools
import tempfile
from wsgiref.util import FileWrapper, setup_testing_defaults

import flask
import pytest
from apps.django_helpers import get_totals, post_to_view
from apps.django_site import Sale, close_database, use_database, views
from django.core.handlers.wsgi import WSGIHandler
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.template.response import TemplateResponse
from django.test import Client as DjangoClient
from django.views.decorators.cache import never_cache
from werkzeug.test import Client

from shadowflow import effects, in_shadow
from shadowflow.integrations.web.files import MAX_RESPONSE_BYTES
from shadowflow.testing import run_suite
from shadowflow.wsgi import ShadowMiddleware

events = []


@effects.writes
def add_event(name):
    events.append(name)


@pytest.fixture(autouse=True)
def _clear_events():
    events.clear()


def create_app(view):
    app = flask.Flask(__name__)
    app.secret_key = "test"
    app.route("/", methods=["GET", "POST"])(view)
    return app


def create_shadowed_app(flow, view, is_application):
    if is_application:
        return ShadowMiddleware(flow, app := create_app(view), app)
    return create_app(flow.shadow(view)(view))


def write_file(text, open_file=tempfile.TemporaryFile):
    file = open_file()
    file.write(b"skipped" + text.encode())
    file.seek(len("skipped"))
    return file


FLASK_VIEWS = {
    "generator": lambda text: (character for character in text),
    "response": lambda text: flask.Response(iter(text)),
    "context": lambda text: (
        flask.stream_with_context(item + flask.request.args.get("q", "") for item in text),
        200,
    ),
    "template": lambda text: flask.stream_template_string("{{ text }}", text=text),
    "memory": lambda text: flask.send_file(io.BytesIO(text.encode()), "text/plain"),
    "file": lambda text: flask.send_file(write_file(text), "text/plain"),
    "gzip": lambda text: flask.send_file(
        gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(text.encode()))), "text/plain"
    ),
}
DJANGO_VIEWS = {
    "generator": lambda text: StreamingHttpResponse(character for character in text),
    "memory": lambda text: FileResponse(io.BytesIO(text.encode())),
    "file": lambda text: FileResponse(write_file(text)),
    "spooled": lambda text: FileResponse(write_file(text, tempfile.SpooledTemporaryFile)),
}
CONTENTS = pytest.mark.parametrize(("text", "outcome"), [("tea", "match"), ("tee", "mismatch")])
PLACEMENTS = pytest.mark.parametrize("is_application", [False, True])
FILE_WRAPPERS = pytest.mark.parametrize("environ", [{}, {"wsgi.file_wrapper": FileWrapper}])


@CONTENTS
@PLACEMENTS
@FILE_WRAPPERS
@pytest.mark.parametrize("kind", FLASK_VIEWS)
def test_flask_stream_is_compared(create_flow, kind, environ, is_application, text, outcome):
    flow = create_flow()
    app = create_shadowed_app(
        flow, lambda: FLASK_VIEWS[kind](text if in_shadow() else "tea"), is_application
    )
    assert Client(app).get("/", buffered=True, environ_overrides=environ).text == "tea"
    assert flow.outcomes == [outcome]


@CONTENTS
@PLACEMENTS
@FILE_WRAPPERS
@pytest.mark.parametrize("kind", DJANGO_VIEWS)
def test_django_stream_is_compared(
    create_flow, client, kind, environ, is_application, text, outcome
):
    def view(request):
        return DJANGO_VIEWS[kind](text if in_shadow() else "tea")

    flow, app = create_flow(), WSGIHandler()
    views["file"] = view if is_application else flow.shadow(view)(view)
    app = ShadowMiddleware(flow, app, app) if is_application else app
    assert Client(app).get("/file", buffered=True, environ_overrides=environ).text == "tea"
    assert flow.outcomes == [outcome]


def test_stream_can_replace_a_whole_body(create_flow):
    flow = create_flow()
    page = flow.shadow(lambda: flask.stream_template_string("{{ 1 }}{{ 2 }}"))(lambda: "12")
    assert create_app(page).test_client().get("/").text == "12"
    file_response = FileResponse(io.BytesIO(b"12"), content_type="text/plain")
    flow.compare(lambda: file_response, lambda: HttpResponse("12", content_type="text/plain"))
    assert flow.outcomes == ["match"] * 2


@PLACEMENTS
def test_server_can_use_sendfile(create_flow, tmp_path, is_application):
    (file_path := tmp_path / "menu.txt").write_text("tea")
    flow, environ = create_flow(), {"wsgi.file_wrapper": FileWrapper}
    setup_testing_defaults(environ)
    app = create_shadowed_app(flow, lambda: flask.send_file(file_path), is_application)
    body = app(environ, lambda *_: None)
    assert (type(body), body.filelike.tell()) == (FileWrapper, 0)
    body.close()
    assert (flow.outcomes, body.filelike.closed) == (["match"], True)


@PLACEMENTS
def test_range_and_conditional_requests_match(create_flow, tmp_path, is_application):
    (file_path := tmp_path / "menu.txt").write_text("green tea")
    flow = create_flow()
    client = Client(create_shadowed_app(flow, lambda: flask.send_file(file_path), is_application))
    response = client.get("/", headers={"Range": "bytes=6-7"}, buffered=True)
    assert response.text == "te"
    headers = {"If-None-Match": response.headers["ETag"]}
    assert client.get("/", headers=headers, buffered=True).status_code == 304
    assert flow.outcomes == ["match"] * 2


@PLACEMENTS
def test_flask_stream_uses_its_request(create_flow, is_application):
    def generate_lines():
        flask.session["is_late"] = True
        add_event(flask.request.form["name"])
        yield "done"

    def view():
        return flask.stream_with_context(generate_lines())

    flow = create_flow()
    app = create_app(view if is_application else flow.shadow(view)(view))
    app.teardown_request(lambda error: add_event("teardown"))
    client = Client(ShadowMiddleware(flow, app, app) if is_application else app)
    assert client.post("/", data={"name": "ada"}, buffered=True).text == "done"
    assert (flow.outcomes, events.count("ada")) == (["match"], 1)


def test_django_stream_runs_after_the_commit(create_flow, database_url):
    def generate_totals():
        Sale.objects.create(total=30)
        yield from map(str, get_totals())

    def view(request):
        Sale.objects.create(total=20)
        return StreamingHttpResponse(generate_totals())

    use_database(database_url, atomic=True)
    flow = create_flow()
    try:
        assert post_to_view(DjangoClient(), flow.shadow(view)(view)).getvalue() == b"102030"
        assert (flow.outcomes, get_totals()) == (["match"], [10, 20, 30])
    finally:
        close_database()


@PLACEMENTS
def test_endless_stream_releases_its_permit(create_flow, is_application):
    flow, chunk = create_flow(max_concurrent=1), bytes(2**20)
    app = create_shadowed_app(flow, lambda: flask.Response(itertools.repeat(chunk)), is_application)
    with Client(app).get("/") as response:
        chunk_count = MAX_RESPONSE_BYTES // len(chunk) + 5
        assert list(itertools.islice(response.response, chunk_count)) == [chunk] * chunk_count
        flow.compare(int, int)
        assert flow.outcomes == ["match"]
    assert flow.drops == {"memory": 1}


def test_slow_stream_is_dropped(create_flow):
    flow = create_flow(timeout=1e-9)
    response = flow.compare(*[lambda: StreamingHttpResponse(iter("tea"))] * 2)
    assert (response.getvalue(), flow.drops, flow.outcomes) == (b"tea", {"unread": 1}, [])


@PLACEMENTS
def test_abandoned_stream_is_dropped(create_flow, is_application):
    flow = create_flow()
    Client(create_shadowed_app(flow, lambda: flask.Response(iter("tea")), is_application)).get(
        "/"
    ).close()
    assert (flow.drops, flow.outcomes) == ({"unread": 1}, [])


def test_huge_file_is_dropped(create_flow, tmp_path):
    with (file_path := tmp_path / "video").open("wb") as file:
        file.truncate(MAX_RESPONSE_BYTES + 1)
    flow = create_flow()
    flow.compare(*[lambda: FileResponse(file_path.open("rb"))] * 2).file_to_stream.close()
    assert (flow.drops, flow.outcomes) == ({"memory": 1}, [])


def test_generator_in_a_flask_request_is_still_a_generator(create_flow):
    flow = create_flow()
    with create_app(str).test_request_context():
        rows = flow.compare(*[lambda: (number for number in range(2))] * 2)
    assert (inspect.isgenerator(rows), list(rows), flow.outcomes) == (True, [0, 1], ["match"])


def test_generator_in_a_flask_request_differs_from_a_list(create_flow):
    flow = create_flow()
    view = flow.shadow(lambda: (text for text in ["tea"]))(lambda: ["tea"])
    assert (create_app(view).test_client().get("/").json, flow.outcomes) == (["tea"], ["mismatch"])


def test_suite_reads_a_stream(create_flow):
    candidate = lambda text: StreamingHttpResponse("tea")  # noqa: E731
    comparisons = run_suite(create_flow(), StreamingHttpResponse, candidate, ["tea", "jam"])
    assert [comparison.outcome for comparison in comparisons] == ["match", "mismatch"]


def generate_sales(totals):
    for total in totals:
        add_event(total)
        yield {"total": total}


@pytest.mark.parametrize(
    ("create_sales", "paths"),
    [
        (lambda: generate_sales([1, 2]), ()),
        (lambda: itertools.chain(generate_sales([1]), generate_sales([2])), ()),
        (lambda: generate_sales([1]), ("$.body", "@.rendering[1]")),
        (lambda: [{"total": 1}, {"total": 2}], ("@.rendering[0]", "@.rendering[1]")),
    ],
)
def test_generator_in_a_template_context_is_compared(create_flow, client, create_sales, paths):
    def create_view(create_sales):
        return lambda request: TemplateResponse(request, "sales.html", {"sales": create_sales()})

    flow = create_flow()
    view = flow.shadow(create_view(create_sales))(create_view(lambda: generate_sales([1, 2])))
    assert post_to_view(client, never_cache(view)).content.endswith(b"1 2 ")
    assert (flow.outcomes, events) == (["mismatch" if paths else "match"], [1, 2])
    assert flow.comparisons[0].paths == paths


def test_body_normalizer_gets_the_text_of_a_page_that_writes(create_flow, client):
    def view(request):
        context = {"text": "NEW" if in_shadow() else "new", "offer": lambda: add_event("seen")}
        return TemplateResponse(request, "script.html", context)

    flow = create_flow(normalize={"$.body": str.lower})
    post_to_view(client, flow.shadow(view)(view))
    assert (flow.outcomes, events) == (["match"], ["seen"])
