"""What distinguishes two HTTP writes, besides the method, URL and fields."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from uuid import uuid4

import botocore.session
import httpx2
import pytest
import requests
from support import run_python

from shadowflow import NoopEncryptionService, effects


@pytest.mark.parametrize("name", ["X-Amz-Target", "SOAPAction", "X-HTTP-Method-Override"])
def test_operation_header_is_compared(create_flow, server, name):
    def post_request(action):
        return lambda: requests.post(server.url, json={"id": 7}, headers={name: action}).ok

    flow = create_flow()
    for action in "Archive", "Delete":
        flow.compare(post_request("Archive"), post_request(action))
        assert flow.wait()
    assert (flow.outcomes, len(server.received)) == (["match", "mismatch"], 2)


@pytest.mark.parametrize(("cents", "outcome"), [("10", "match"), ("1", "match"), ("9", "mismatch")])
def test_digits_beyond_float_precision_are_compared(create_flow, server, cents, outcome):
    def post_request(cents):
        return lambda: requests.post(server.url, data=f"[12345678901234567.{cents}]").ok

    flow = create_flow()
    flow.compare(post_request("10"), post_request(cents))
    assert flow.outcomes == [outcome]


def test_only_current_time_in_query_is_ignored(create_flow, server):
    def post_request(timestamp=None):
        return requests.post(
            server.url, params={"at": timestamp or datetime.now(UTC).isoformat()}
        ).ok

    flow = create_flow()
    for candidate in post_request, lambda: post_request("2020-01-01T00:00:00+00:00"):
        flow.compare(post_request, candidate)
        assert flow.wait()
    assert flow.outcomes == ["ignored", "mismatch"]


def build_token(**claims):
    payload = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    return {"Authorization": f"Bearer eyJhbGciOiJIUzI1NiJ9.{payload}.{uuid4().hex}"}


@pytest.mark.parametrize(
    ("current", "candidate", "field"),
    [
        ({"If-Match": '"7"'}, {}, 'headers["if-match"]'),
        ({"Authorization": "Bearer one"}, {"Authorization": "Bearer two"}, "headers.authorization"),
        (build_token(sub="ann", iat=1), build_token(iat=2, sub="ann"), None),
        (build_token(sub="ann"), build_token(sub="bob"), "headers.authorization"),
        ({"Cookie": "a=1; b=2"}, {"Cookie": "b=2; a=1"}, None),
        ({"Idempotency-Key": str(uuid4())}, {"Idempotency-Key": str(uuid4())}, None),
        ({"Idempotency-Key": str(uuid4())}, {}, 'headers["idempotency-key"]'),
        ({"Idempotency-Key": "7"}, {"Idempotency-Key": "8"}, 'headers["idempotency-key"]'),
        ({"X-Signature": "1"}, {"X-Signature": "2"}, None),
        ({"X-Signature": "1"}, {}, 'headers["x-signature"]'),
        ({"traceparent": "1", "X-Request-Id": "1", "Content-MD5": "1"}, {"User-Agent": "b"}, None),
        ({"Content-Type": "text/html"}, {"Content-Type": "text/plain"}, "content_type"),
        (
            {"Content-Type": "Text/CSV;Charset=UTF-8"},
            {"Content-Type": "text/csv; charset=utf-8"},
            None,
        ),
        ({}, {"Content-Encoding": "gzip"}, "encoding"),
    ],
)
def test_headers_are_compared_unless_volatile(create_flow, server, current, candidate, field):
    flow = create_flow(plaintext_paths=True)
    flow.compare(
        lambda: requests.put(server.url, b"text", headers=current).ok,
        lambda: requests.put(server.url, b"text", headers=candidate).ok,
    )
    assert flow.outcomes == ["mismatch" if field else "match"]
    assert flow.comparisons[0].paths == ((f"@.http[0].{field}",) if field else ())


def test_credential_header_is_compared_as_a_hash(create_flow, server):
    def post_request(key):
        return lambda: requests.post(server.url, headers={"X-Api-Key": f"private-{key}"}).ok

    flow = create_flow(encryption=NoopEncryptionService())
    flow.compare(post_request(1), post_request(2))
    assert "masked-" in (payload := json.dumps(flow.payload)) and "private-" not in payload


def test_content_type_of_multipart_file_is_compared(create_flow, server):
    def upload_file(media_type):
        return lambda: requests.post(server.url, files={"file": ("a", b"1", media_type)}).ok

    flow = create_flow(plaintext_paths=True)
    flow.compare(upload_file("image/png"), upload_file("image/gif"))
    assert flow.line["paths"] == ['@.http[0].body.file.headers["content-type"]']


@pytest.mark.parametrize(
    "change",
    [{}, {"ACL": "public-read"}, {"Metadata": {"owner": "ann"}}, {"ContentType": "text/html"}],
)
def test_s3_object_options_are_compared(create_flow, server, monkeypatch, change):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    credentials = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    session = botocore.session.Session()
    s3 = session.create_client("s3", "us-east-1", endpoint_url=server.url, **credentials)

    def put_object(**options):
        s3.put_object(Bucket="empty", Key="bill", Body=b"text", **options)

    flow = create_flow()
    flow.compare(put_object, lambda: put_object(**change))
    assert (flow.outcomes, len(server.received)) == (["mismatch" if change else "match"], 1)


@pytest.mark.parametrize("uses_thread", [False, True])
def test_post_is_a_read_only_inside_a_declared_read(create_flow, server, uses_thread):
    @effects.reads
    def search(text):
        if not uses_thread:
            return requests.post(server.url, json=text).ok
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(requests.post, server.url, json=text).result().ok

    flow = create_flow()
    for candidate in lambda: search("b"), lambda: search("a") and requests.post(server.url).ok:
        flow.compare(lambda: search("a"), candidate)
        assert flow.wait()
    assert flow.outcomes == ["match", "mismatch"]
    assert [request.body for request in server.received] == [b'"a"', b'"b"', b'"a"']


def test_httpx2_client_argument_and_response_result(create_flow, server):
    def post_stream(client):
        client.headers["X-Count"] = str(int(client.headers.get("X-Count", 0)) + 1)
        return client.post("/data", content=iter([b"a", b"b"]))

    flow = create_flow()
    with httpx2.Client(base_url=server.url) as client:
        flow.compare(post_stream, post_stream, client)
        assert (flow.outcomes, client.headers["X-Count"]) == (["match"], "1")
    assert [request.body for request in server.received] == [b"ab"]


def test_httpx_as_an_alias_of_httpx2_is_recorded_once(server):
    source = """
        import sys, httpx2, shadowflow
        flow = shadowflow.ShadowFlow("f", 100)
        httpx2.alias_httpx()
        import httpx

        def post_request():
            return httpx.post(sys.argv[1]).json()

        flow.compare(post_request, post_request)
        assert flow.wait() and flow.stats.match == 1
    """
    run_python(source, server.url)
    assert len(server.received) == 1
