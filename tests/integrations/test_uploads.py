"""Both sides read an upload, in memory or on disk, under Flask and under Django."""

import hashlib
import io
import random
from pathlib import Path

import flask
import pytest
from apps.django_helpers import post_to_view
from rest_framework.decorators import api_view, parser_classes
from rest_framework.parsers import FileUploadParser
from rest_framework.response import Response
from support import compare_values, get_paths


@pytest.fixture(params=[100, 600_000, 3_000_000])
def content(request):
    return random.Random(1).randbytes(request.param)


@pytest.fixture(params=["flask", "django"])
def post_upload(request, content):
    """Return a function that posts `content` and calls `view(get_upload)`."""
    if request.param == "django":
        client = request.getfixturevalue("client")
        return lambda view: post_to_view(
            client,
            lambda live_request: view(lambda: live_request.FILES["f"]),
            {"f": io.BytesIO(content)},
        )
    web = request.getfixturevalue("web")
    return lambda view: web.post_to_view(
        lambda: view(lambda: flask.request.files["f"]), data={"f": (io.BytesIO(content), "f")}
    )


def hash_upload(upload):
    return hashlib.sha256(upload.read()).hexdigest()


def test_shadow_reads_an_upload_that_was_closed(create_flow, post_upload, content):
    def read_upload(get_upload):
        try:
            return hash_upload(get_upload())
        finally:
            get_upload().close()

    def view(get_upload):
        served = flow.compare(
            read_upload, lambda get_upload: flow.hang() or read_upload(get_upload), get_upload
        )
        assert served == hashlib.sha256(content).hexdigest()

    flow = create_flow()
    post_upload(view)
    flow.release.set()
    assert flow.outcomes == ["match"]


def test_shadow_starts_at_the_live_position_and_does_not_move_it(create_flow, post_upload, content):
    def view(get_upload):
        get_upload().read(10)
        flow.compare(lambda _: hashlib.sha256(content[10:]).hexdigest(), hash_upload, get_upload())
        assert flow.outcomes == ["match"]
        assert get_upload().read() == content[10:]

    flow = create_flow()
    post_upload(view)


def test_upload_result_is_compared_by_digest(post_upload):
    def view(get_upload):
        assert compare_values(get_upload(), get_upload()).outcome == "match"
        other = type(get_upload()).__new__(type(get_upload()))
        vars(other).update(vars(get_upload()), file=io.BytesIO(b"x"), stream=io.BytesIO(b"x"))
        assert get_paths(compare_values(get_upload(), other)) == ["$.sha256"]
        assert get_upload().tell() == 0

    post_upload(view)


def test_shadow_gets_a_separate_temporary_file(create_flow, client):
    def read_upload(request):
        return Response(len(Path(request.data["f"].temporary_file_path()).read_bytes()))

    flow = create_flow()
    view = api_view(["POST"])(
        flow.shadow(lambda request: flow.hang() or read_upload(request))(read_upload)
    )
    client.logout()
    assert post_to_view(client, view, {"f": io.BytesIO(bytes(3_000_000))}).json() == 3_000_000
    flow.release.set()
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize("framework", ["flask", "django"])
@pytest.mark.parametrize(
    ("current", "candidate", "outcome"),
    [
        (lambda stream: stream.read(), lambda stream: stream.read(), "match"),
        (lambda stream: b"".join(stream), lambda stream: stream.read(), "match"),
        (lambda stream: stream.read(9), lambda stream: stream.read(9), "match"),
        (lambda stream: stream.read(9), lambda stream: stream.read(), "error"),
    ],
)
def test_streamed_body_is_replayed(request, create_flow, framework, current, candidate, outcome):
    def view(get_stream):
        served = flow.compare(lambda: current(get_stream()), lambda: candidate(get_stream()))
        assert served + get_stream().read() == body

    flow, body = create_flow(), random.Random(1).randbytes(600_000)
    if framework == "django":
        client = request.getfixturevalue("client")
        post_to_view(
            client, lambda live_request: view(lambda: live_request), body, content_type="image/png"
        )
    else:
        web = request.getfixturevalue("web")
        web.post_to_view(lambda: view(lambda: flask.request.stream), data=body)
    assert flow.outcomes == [outcome]


def test_drf_raw_upload_is_replayed(create_flow, client):
    def read_upload(request):
        return Response(hash_upload(request.data["file"]))

    flow = create_flow()
    view = api_view(["POST"])(
        parser_classes([FileUploadParser])(flow.shadow(read_upload)(read_upload))
    )
    client.logout()
    headers = {"Content-Disposition": "attachment; filename=a.png"}
    post_to_view(client, view, bytes(3_000_000), content_type="image/png", headers=headers)
    assert flow.outcomes == ["match"]
