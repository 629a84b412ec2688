"""Elements, messages, drivers' rows, clients' responses and compressed bodies, as results."""

import gzip
import io
import sqlite3
import zlib
from compression import zstd
from contextlib import closing
from xml.etree import ElementTree

import brotli
import httpx
import psycopg2.extras
import pytest
import requests
import urllib3
from google.protobuf import descriptor_pb2, json_format, struct_pb2, timestamp_pb2
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree, objectify
from support import compare_values, get_paths
from werkzeug import Response

from shadowflow._values import decoding

ORDER = '<order xmlns="urn:a" id="{}"><{} n="1">{}</{}>{}<end/></order>'
ELEMENT_CHANGES = {
    "$.attributes.id": ("8", "line", "text", "line", "tail"),
    "$.children[0].tag": ("7", "item", "text", "item", "tail"),
    "$.children[0].text": ("7", "line", "other", "line", "tail"),
    "$.children[0].tail": ("7", "line", "text", "line", ""),
}


@pytest.mark.parametrize("current", [ElementTree, etree])
@pytest.mark.parametrize("candidate", [ElementTree, etree, objectify])
def test_element_change_is_reported_at_its_path(current, candidate):
    text = ORDER.format("7", "line", "text", "line", "tail")
    assert compare_values(current.fromstring(text), candidate.fromstring(text)).outcome == "match"
    assert (
        compare_values(current.parse(io.StringIO(text)), candidate.parse(io.StringIO(text))).outcome
        == "match"
    )
    for path, parts in ELEMENT_CHANGES.items():
        assert get_paths(
            compare_values(current.fromstring(text), candidate.fromstring(ORDER.format(*parts)))
        ) == [path]


def test_comments_instructions_and_xpath_results():
    for create in (lambda module: module.Comment("a"), lambda module: module.PI("a", "b")):
        assert compare_values(create(ElementTree), create(etree)).outcome == "match"
    assert compare_values(etree.PI("a", "b"), etree.PI("c", "b")).outcome == "mismatch"
    assert compare_values(etree.fromstring("<a>b</a>").xpath("text()"), ["b"]).outcome == "match"


FILE = {"name": "a", "dependency": ["b"], "messageType": [{"name": "c"}], "options": {}}
MESSAGE_CHANGES = {
    "$.name": {"name": "z"},
    "$.package": {"package": ""},
    "$.dependency[0]": {"dependency": ["z"]},
    "$.message_type[0].name": {"messageType": [{"name": "z"}]},
    "$.options.deprecated": {"options": {"deprecated": False}},
}


@pytest.mark.parametrize("path", MESSAGE_CHANGES)
def test_protobuf_change_is_reported_at_its_path(path):
    a, same, b = (
        json_format.ParseDict(FILE | change, descriptor_pb2.FileDescriptorProto())
        for change in ({}, {}, MESSAGE_CHANGES[path])
    )
    assert compare_values(a, same).outcome == "match"
    assert get_paths(compare_values(a, b)) == [path]


def test_protobuf_maps_defaults_and_unknown_fields():
    a, b = (json_format.ParseDict({"x": 1, "y": n}, struct_pb2.Struct()) for n in (1, 2))
    assert get_paths(compare_values(a, b)) == ["$.fields.y.number_value"]
    timestamp = timestamp_pb2.Timestamp
    assert (
        compare_values(timestamp(), {"seconds": 0, "nanos": 0}, compare_classes=False).outcome
        == "match"
    )
    with_unknown_fields = timestamp.FromString(b"\x48\x01"), timestamp.FromString(b"\x48\x02")
    assert get_paths(compare_values(*with_unknown_fields)) == ["$.__unknown__[0][1]"]


def create_sqlite_row(*values, names=("id", "total")):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute("SELECT ? AS {}, ? AS {}".format(*names), values).fetchone()


def create_dict_row(*values):
    row = psycopg2.extras.DictRow.__new__(psycopg2.extras.DictRow)
    row.__setstate__((list(values), {"id": 0, "total": 1}))
    return row


def create_real_dict_row(*values):
    return psycopg2.extras.RealDictRow(zip(("id", "total"), values, strict=True))


@pytest.mark.parametrize("create_row", [create_sqlite_row, create_dict_row, create_real_dict_row])
@given(st.integers(0, 9), st.text("ab"))
def test_driver_row_is_compared_by_column(create_row, key, total):
    plain = {"id": key, "total": total}
    assert compare_values(create_row(key, total), plain, compare_classes=False).outcome == "match"
    assert get_paths(compare_values(create_row(key, total), create_row(key + 1, total))) == ["$.id"]
    assert get_paths(compare_values(create_row(key, total), create_row(key, None))) == ["$.total"]


def test_duplicate_column_names_are_both_compared():
    rows = [create_sqlite_row(n, 0, names=("id", "id")) for n in (1, 2)]
    assert get_paths(compare_values(*rows)) == ["$.values[0]"]


JSON_HEADERS = [("Content-Type", "application/json"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]


def create_requests_response(status=200, headers=JSON_HEADERS, body=b'{"total": 1}', *, read=True):
    raw = urllib3.HTTPResponse(
        io.BytesIO(body), urllib3.HTTPHeaderDict(headers), status, preload_content=False
    )
    request = requests.Request("GET", "http://localhost/").prepare()
    response = requests.adapters.HTTPAdapter().build_response(request, raw)
    assert not read or response.content
    return response


def create_httpx_response(status=200, headers=JSON_HEADERS, body=b'{"total": 1}', *, read=True):
    response = httpx.Response(status, headers=headers, stream=httpx.ByteStream(body))
    assert not read or response.read()
    return response


@pytest.mark.parametrize("current", [create_requests_response, create_httpx_response])
@pytest.mark.parametrize("candidate", [create_requests_response, create_httpx_response])
def test_client_responses_are_compared_by_status_body_and_cookies(current, candidate):
    compressed = candidate(
        headers=[*JSON_HEADERS, ("Content-Encoding", "gzip")], body=gzip.compress(b'{"total":1}')
    )
    assert compare_values(current(), compressed).outcome == "match"
    assert get_paths(compare_values(current(), candidate(404))) == ["$.status"]
    assert get_paths(compare_values(current(), candidate(body=b'{"total": 2}'))) == ["$.body.total"]
    assert get_paths(compare_values(current(), candidate(headers=JSON_HEADERS[:2]))) == [
        "$.cookies.b"
    ]


def test_streaming_response_is_not_consumed():
    first, second = create_requests_response(read=False), create_httpx_response(read=False)
    for response in (first, second):
        assert "Response, which streams its body" in compare_values(response, None).reason
    assert first.content == second.read() == b'{"total": 1}'


def create_response(data, encoding):
    return Response(data, content_type="application/json", headers={"Content-Encoding": encoding})


def get_compressor(encoding):
    return {
        "br": brotli.compress,
        "zstd": zstd.compress,
        "gzip": lambda data: gzip.compress(data[:3]) + gzip.compress(data[3:], mtime=len(data)),
        "deflate": zlib.compress,
        "Deflate": lambda data: zlib.compress(data, wbits=-15),
        "deflate, gzip": lambda data: gzip.compress(zlib.compress(data)),
    }[encoding]


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "Deflate", "deflate, gzip", "br", "zstd"])
def test_compressed_body_is_decoded(monkeypatch, encoding):
    compress = get_compressor(encoding)
    a, same, other = (
        create_response(compress(b), encoding) for b in (b"[1,2]", b"[1, 2]", b"[1,3]")
    )
    assert compare_values(a, same).outcome == "match"
    assert get_paths(compare_values(a, other)) == ["$.body[1]"]
    for invalid_data in (a.data[:-1], b"[1,2]", b""):
        assert get_paths(compare_values(a, create_response(invalid_data, encoding))) == ["$.body"]
    monkeypatch.setattr(decoding, "MAX_DECOMPRESSED_BYTES", 2**20)
    assert (
        "past the limit"
        in compare_values(a, create_response(compress(bytes(2**21)), encoding)).reason
    )


def test_decompressed_size_is_limited():
    oversized = create_response(gzip.compress(bytes(2**22)) * 2000, "gzip")
    assert (
        "past the limit of 64 MiB" in compare_values(create_response(b"", "gzip"), oversized).reason
    )
