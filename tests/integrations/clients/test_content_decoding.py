"""Content-Encoding and JSON numbers, alone and in an outgoing request."""

import gzip
import random
import urllib.request
import zlib
from compression import zstd
from decimal import Decimal

import brotli
import httpx
import pytest
import requests

from shadowflow._values import decoding
from shadowflow._values.decoding import decode_text, decompress, parse_json
from shadowflow._values.paths import LimitError

COMPRESSORS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": brotli.compress,
    "zstd": zstd.compress,
}


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_compressed_request_body_is_compared_decoded(create_flow, server, encoding):
    def post_compressed(body):
        headers = {"Content-Encoding": encoding}
        return requests.post(server.url, COMPRESSORS[encoding](body), headers=headers).ok

    flow = create_flow(plaintext_paths=True)
    for body in b"[1,  2]", b"[1, 3]":
        flow.compare(lambda: post_compressed(b"[1,2]"), lambda body=body: post_compressed(body))
        assert flow.wait()
    assert flow.outcomes == ["match", "mismatch"]
    assert flow.comparisons[1].paths == ("@.http[0].body[1]",)


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_truncated_stream_is_decoded_only_on_request(encoding):
    data = random.Random(0).randbytes(300_000)
    truncated = COMPRESSORS[encoding](data)[:-100]
    assert decompress(truncated, encoding) is None
    prefix = decompress(truncated, encoding, allow_truncated=True)
    assert prefix
    assert data.startswith(prefix)


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_output_is_limited(monkeypatch, encoding):
    monkeypatch.setattr(decoding, "MAX_DECOMPRESSED_BYTES", 2**20)
    assert decompress(COMPRESSORS[encoding](bytes(2**20)), encoding) == bytes(2**20)
    with pytest.raises(LimitError):
        decompress(COMPRESSORS[encoding](bytes(2**21)), encoding)


def test_unknown_encoding_and_invalid_data_are_not_decoded():
    assert [decompress(b"[1]", name) for name in ("", "aws-chunked", "gzip")] == [
        b"[1]",
        None,
        None,
    ]
    assert (decode_text("é".encode()), decode_text(b"\xff")) == ("é", b"\xff")


def test_json_number_keeps_its_digits():
    numbers = parse_json(b"[0.10, 1e2, 12345678901234567.10, 1e999]")
    assert repr(numbers) == repr([0.1, 100.0, Decimal("12345678901234567.1"), Decimal("1E+999")])
    with pytest.raises(ValueError, match="exponent"):
        parse_json(b"1e99999999999999999999")


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_response_is_decoded_for_client_that_accepts_no_encoding(create_flow, server, encoding):
    def fetch_compressed():
        stream = httpx.ByteStream(COMPRESSORS[encoding](b"text"))
        response = httpx.Response(200, headers={"Content-Encoding": encoding}, stream=stream)
        with httpx.Client(transport=httpx.MockTransport(lambda _: response)) as client:
            return client.get(
                server.url, headers={"Accept-Encoding": encoding}
            ).status_code, b"text"

    def fetch_plain():
        with urllib.request.urlopen(server.url) as response:
            return response.status, response.read()

    flow = create_flow()
    flow.compare(fetch_compressed, fetch_plain)
    assert (flow.outcomes, server.received) == (["match"], [])


def test_request_body_past_the_limit_gives_a_remedy_for_requests(create_flow, server, monkeypatch):
    def post_compressed():
        body = gzip.compress(bytes(2**11))
        return requests.post(server.url, body, headers={"Content-Encoding": "gzip"}).ok

    monkeypatch.setattr(decoding, "MAX_DECOMPRESSED_BYTES", 2**10)
    flow = create_flow()
    assert flow.compare(post_compressed, post_compressed)
    assert flow.outcomes == ["uncomparable"]
    assert "wrap the request in effects.reads or effects.writes" in flow.comparisons[0].reason
