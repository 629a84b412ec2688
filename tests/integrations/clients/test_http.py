import contextlib
import gzip
import io
import json
import ssl
import urllib.error
import urllib.request

import httpx
import httpx2
import pytest
import requests
import urllib3
from databases import find_free_port
from loopback import run_http_server

JSON_HEADERS = {"Content-Type": "application/json; charset=UTF-8"}


def send_with_requests(method, url, body=None, headers=None, ca=None, timeout=30):
    options = {"headers": headers, "verify": ca or True, "timeout": timeout}
    response = requests.request(method, url, data=body, **options)
    return response.status_code, response.content


_EMPTY_SSL_CONTEXT = ssl.SSLContext(
    ssl.PROTOCOL_TLS_CLIENT
)  # loading the system's certificates is slow


def _create_ssl_context(ca):
    return ssl.create_default_context(cafile=ca) if ca else _EMPTY_SSL_CONTEXT


def send_with_httpx(method, url, body=None, headers=None, ca=None, timeout=30, library=httpx):
    options = {"headers": headers, "verify": _create_ssl_context(ca), "timeout": timeout}
    response = library.request(method, url, content=body, follow_redirects=True, **options)
    return response.status_code, response.content


def send_with_httpx2(*args, **kwargs):
    return send_with_httpx(*args, **kwargs, library=httpx2)


def send_with_urllib3(method, url, body=None, headers=None, ca=None, timeout=30):
    retries = urllib3.Retry(connect=False, read=False, other=0)
    with urllib3.PoolManager(
        ssl_context=_create_ssl_context(ca), retries=retries, timeout=timeout
    ) as pools:
        response = pools.request(method, url, body=body, headers=headers)
    return response.status, response.data


def send_with_urllib(method, url, body=None, headers=None, ca=None, timeout=30):
    request = urllib.request.Request(url, body, headers or {}, method=method)
    try:
        with urllib.request.urlopen(
            request, context=_create_ssl_context(ca), timeout=timeout
        ) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()


CLIENTS = [
    send_with_requests,
    send_with_httpx,
    send_with_httpx2,
    send_with_urllib3,
    send_with_urllib,
]
parametrize_client = pytest.mark.parametrize("client", CLIENTS)


def get_routes(server):
    return [f"{request.method} {request.path}" for request in server.received]


@pytest.mark.parametrize("secure", [False, True])
@parametrize_client
def test_any_client_can_replace_any_other(create_flow, client, secure):
    """Each request reaches the server once, and a shadow opens no connection."""
    with run_http_server(secure) as server:
        url, ca = server.url, server.ca

        def request_routes(client):
            read_routes = "data", "redirect", "gzip", "chunks", "unsized", "missing", "large"
            responses = [client("GET", f"{url}/{route}", ca=ca) for route in read_routes]
            responses.append(client("POST", f"{url}/charge", b'{"amount": 5}', ca=ca))
            return [*responses, client("HEAD", f"{url}/data", ca=ca), client("DELETE", url, ca=ca)]

        expected_responses = request_routes(client)
        expected, connections = get_routes(server), server.connections
        flow = create_flow()
        for other in CLIENTS:
            server.received.clear()
            server.connections = 0
            assert (
                flow.compare(
                    lambda: request_routes(client), lambda other=other: request_routes(other)
                )
                == expected_responses
            )
            assert flow.wait(30)
            assert (get_routes(server), server.connections) == (expected, connections)
        assert flow.outcomes == ["match"] * len(CLIENTS)


@pytest.mark.parametrize(
    ("current_options", "candidate_options", "expected"),
    [
        ({"json": {"amount": 5, "to": "é"}}, {"json": {"to": "é", "amount": 5}}, []),
        ({"json": {"amount": 5}}, {"json": {"amount": 6}}, ["@.http[0].body.amount"]),
        ({"data": '{"amount":5}', "headers": JSON_HEADERS}, {"json": {"amount": 5}}, []),
        ({"data": '{"amount":5}'}, {"json": {"amount": 5}}, ["@.http[0].content_type"]),
        ({"json": {"amount": "5"}}, {"data": {"amount": "5"}}, ["@.http[0].format"]),
        ({"data": {"to": "a b", "amount": 5}}, {"data": {"amount": 5, "to": "a b"}}, []),
        ({"data": {"amount": 5}}, {"data": {"amount": 6}}, ["@.http[0].body.amount"]),
        ({"params": {"to": "a b", "amount": 5}}, {"params": {"amount": 5, "to": "a b"}}, []),
        ({"params": {"amount": 5}}, {"params": {"amount": 6}}, ["@.http[0].url"]),
        ({"params": {"key": "a"}}, {"params": {"key": "b"}}, ["@.http[0].url"]),
        (
            {"headers": {"X-Note": "1"}},
            {"headers": {"X-Note": "2"}},
            ['@.http[0].headers["x-note"]'],
        ),
        (
            {"data": {"to": "a"}, "files": {"file": ("a.bin", b"\xff\r\n")}},
            {"data": {"to": "a"}, "files": {"file": ("a.bin", b"\xff\r\n")}},
            [],
        ),
        (
            {"files": {"file": ("a.bin", b"\xff\r\n")}},
            {"files": {"file": ("a.bin", b"\xff\n")}},
            ["@.http[0].body.file.content"],
        ),
        (
            {
                "data": gzip.compress(b"[1]", mtime=1),
                "headers": JSON_HEADERS | {"Content-Encoding": "gzip"},
            },
            {"json": [1]},
            [],
        ),
    ],
)
def test_body_is_compared_as_data(
    create_flow, server, current_options, candidate_options, expected
):
    flow, url = create_flow(plaintext_paths=True), server.url
    flow.compare(
        lambda: requests.post(url, **current_options).json(),
        lambda: httpx.post(url, **candidate_options, verify=_EMPTY_SSL_CONTEXT).json(),
    )
    assert flow.outcomes == ["mismatch" if expected else "match"]
    assert (flow.line.get("paths", []), len(server.received)) == (expected, 1)


@parametrize_client
def test_unmatched_write_is_never_sent(create_flow, server, client):
    flow, url = create_flow(), server.url
    flow.compare(lambda: None, lambda: client("POST", url, b"1"))
    flow.compare(lambda: client("POST", url, b"1") and None, lambda: None)
    assert (flow.outcomes, get_routes(server)) == (["mismatch"] * 2, ["POST /"])


@parametrize_client
def test_unrecorded_read_and_allowed_write_are_sent(create_flow, server, client):
    url = server.url
    flow = create_flow(allow=[f"{url}/search"])

    def candidate():
        return client("GET", f"{url}/data")[0], client("POST", f"{url}/search", iter([b"q"]))[0]

    flow.compare(lambda: (200, 200), candidate)
    assert (flow.outcomes, get_routes(server)) == (["match"], ["GET /data", "POST /search"])
    assert server.received[1].body == b"q"


@pytest.mark.parametrize(
    ("name", "first", "second", "request_count"),
    [
        ("Authorization", "Bearer a", "Bearer b", 2),
        ("Cookie", "sid=a", "sid=b", 2),
        ("Accept", "text/csv", "text/html", 2),
        ("Range", "bytes=0-1", "bytes=2-3", 2),
        ("X-Tenant", "a", "b", 2),
        ("Authorization", "AWS4 Credential=a, Signature=1", "AWS4 Credential=b, Signature=1", 2),
        ("Authorization", "AWS4 Credential=a, Signature=1", "AWS4 Credential=a, Signature=2", 1),
        ("traceparent", "1", "2", 1),
        ("X-Request-ID", "1", "2", 1),
    ],
)
def test_significant_headers_distinguish_reads(
    create_flow, server, name, first, second, request_count
):
    flow, url = create_flow(), server.url
    flow.compare(
        lambda: send_with_requests("GET", url, headers={name: first}),
        lambda: send_with_httpx("GET", url, headers={name: second}),
    )
    assert flow.outcomes == ["match" if request_count == 1 else "mismatch"]
    assert len(server.received) == request_count


@pytest.mark.parametrize(
    "create_body", [lambda: io.BytesIO(b"one two"), lambda: iter([b"one", b" ", b"two"])]
)
@parametrize_client
def test_streamed_upload_is_sent_and_compared(create_flow, server, client, create_body):
    flow, url = create_flow(), server.url
    flow.compare(
        lambda: client("PUT", url, create_body()), lambda: client("PUT", url, create_body())
    )
    flow.compare(lambda: client("PUT", url, create_body()), lambda: client("PUT", url, b"one two"))
    flow.compare(
        lambda: client("PUT", url, create_body()), lambda: client("PUT", url, iter([b"one"]))
    )
    assert sorted(flow.outcomes) == ["match", "match", "mismatch"]
    assert [request.body for request in server.received] == [b"one two"] * 3


def _read_prefix_with_requests(url):
    with requests.get(url, stream=True) as response:
        return next(response.iter_content(2))


def _read_prefix_with_httpx(url):
    with httpx.stream("GET", url, verify=_EMPTY_SSL_CONTEXT) as response:
        return next(response.iter_bytes(2))


def _read_prefix_with_urllib(url):
    with urllib.request.urlopen(url) as response:
        return response.readline()


@pytest.mark.parametrize("route", ["slow", "large"])
@pytest.mark.parametrize(
    "read_prefix", [_read_prefix_with_requests, _read_prefix_with_httpx, _read_prefix_with_urllib]
)
def test_partially_read_body_is_not_replayed_as_complete(create_flow, server, read_prefix, route):
    """The /slow route sends one line, and delays the rest until the test ends."""
    flow, url = create_flow(), f"{server.url}/{route}"
    assert flow.compare(read_prefix, read_prefix, url) == b"1\n"
    assert flow.outcomes == ["match"]

    def read_entire_body(url):
        try:
            return send_with_requests("GET", url)[1][:2]
        except Exception:
            return b"2\n"

    assert flow.compare(read_prefix, read_entire_body, url) == b"2\n"
    assert flow.outcomes == ["match", "uncomparable"]
    assert "did not read all" in flow.comparisons[1].reason


@pytest.mark.parametrize("route", ["large", "chunks", "unsized"])
@pytest.mark.parametrize(
    "read",
    [
        lambda response: b"".join(response),
        lambda response: b"".join(iter(lambda: response.read1(5000), b"")),
        lambda response: response.read(1) + response.readline() + response.read(),
        lambda response: io.BufferedReader(response).read(),
    ],
)
def test_every_read_method_records_body_once(create_flow, server, route, read):
    flow, url = create_flow(), f"{server.url}/{route}"

    def read_from_pool():
        options = {"preload_content": False}
        response = urllib3.PoolManager().request("GET", url, **options)
        response.auto_close = False
        return read(response)

    for current in read_from_pool, lambda: read(urllib.request.urlopen(url)):
        flow.compare(current, lambda: send_with_httpx("GET", url)[1])
    assert (flow.outcomes, len(server.received)) == (["match"] * 2, 2)


def _catch_error(client, url):
    try:
        return client("POST", url, b"1", timeout=0.05 if url.endswith("hang") else 30)
    except Exception as error:
        return error


@pytest.mark.parametrize("fault", ["refused", "hang", "drop", "cut", "untrusted"])
def test_error_is_converted_for_each_client(create_flow, fault):
    with run_http_server(secure=fault == "untrusted") as server:
        url = (
            f"http://127.0.0.1:{find_free_port()}"
            if fault == "refused"
            else f"{server.url}/{fault}"
        )
        errors = {client: _catch_error(client, url) for client in CLIENTS}
        for current_client in CLIENTS:
            for candidate_client in CLIENTS:
                names = (
                    type(errors[current_client]).__name__,
                    type(errors[candidate_client]).__name__,
                )
                flow = create_flow()
                flow.compare(
                    lambda client, _, names: (type(_catch_error(client, url)).__name__, names[1]),
                    lambda _, client, names: (names[0], type(_catch_error(client, url)).__name__),
                    current_client,
                    candidate_client,
                    names,
                )
                assert flow.outcomes == ["match"], names


@pytest.mark.parametrize("fault", ["hang", "drop", "cut", "refused"])
@parametrize_client
def test_replayed_error_keeps_message(create_flow, server, client, fault):
    flow = create_flow()
    url = f"http://127.0.0.1:{find_free_port()}" if fault == "refused" else f"{server.url}/{fault}"

    def get_error_text():
        return repr(_catch_error(client, url))

    assert flow.compare(get_error_text, get_error_text) == get_error_text()
    assert flow.outcomes == ["match"]


def test_unreferenced_response_can_be_read(create_flow, server):
    def fetch(url):
        return urllib.request.urlopen(url).read()

    flow = create_flow()
    assert flow.compare(fetch, fetch, server.url) == b'{"number": 1}'
    assert flow.outcomes == ["match"]


def test_response_read_after_call_is_complete(create_flow, server):
    flow, responses = create_flow(), []
    flow.compare(
        lambda: responses.append(requests.get(f"{server.url}/chunks", stream=True)) or 1, int
    )
    assert flow.wait(30)
    assert responses[0].content == b"1\ntwo\nthree\n"


def test_interrupted_upload_is_uncomparable(create_flow):
    flow, url, parts = create_flow(), f"http://127.0.0.1:{find_free_port()}", iter([b"a", b"b"])

    def upload(body):
        with contextlib.suppress(requests.ConnectionError):
            requests.put(url, body)

    flow.compare(lambda: upload(parts), lambda: upload(b""))
    assert (flow.outcomes, list(parts)) == (["uncomparable"], [b"a", b"b"])


def test_retries_are_replayed_as_separate_requests(create_flow, server):
    flow, url = create_flow(), server.url

    def fetch():
        session = requests.Session()
        retries = urllib3.Retry(3, status_forcelist=[503])
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
        return session.get(f"{url}/flaky").json()

    assert flow.compare(fetch, fetch) == {"number": 3}
    assert (flow.outcomes, len(server.received)) == (["match"], 3)


LIVE = {}


@pytest.mark.parametrize(
    "create_client", [requests.Session, lambda: httpx.Client(verify=_EMPTY_SSL_CONTEXT)]
)
def test_shadow_gets_copy_of_initial_client_state(create_flow, server, create_client):
    flow, url = create_flow(), server.url
    live_client = LIVE["client"] = create_client()

    def log_in():
        client = LIVE["client"]
        headers = client.get(f"{url}/echo").json()
        client.get(f"{url}/login")
        client.headers["Authorization"] = "Bearer live"
        return headers, client.get(f"{url}/echo").json()

    def mutate_client():
        client, headers = LIVE["client"], log_in()
        client.get(f"{url}/login?again")
        client.headers["Authorization"], client.auth = "Bearer shadow", ("a", "b")
        client.close()
        return headers

    flow.compare(log_in, mutate_client)
    assert flow.outcomes == ["match"]
    assert get_routes(server) == ["GET /echo", "GET /login", "GET /echo", "GET /login?again"]
    headers = live_client.get(f"{url}/echo").json()
    assert (headers["Cookie"], headers["Authorization"]) == ("sid=secret-cookie-2", "Bearer live")
    assert server.connections == 2  # the live connection is still in its pool
    live_client.close()


@pytest.mark.parametrize(
    "create_client", [requests.Session, lambda: httpx.Client(verify=_EMPTY_SSL_CONTEXT)]
)
def test_shadow_assigns_no_attribute_of_live_client(create_flow, create_client):
    def clear_attributes():
        for name in list(vars(LIVE["client"])):
            setattr(LIVE["client"], name, None)

    flow = create_flow()
    with create_client() as LIVE["client"]:
        attributes = vars(LIVE["client"]).copy()
        flow.compare(lambda: None, clear_attributes)
        assert flow.outcomes == ["match"]
        assert vars(LIVE["client"]) == attributes


def test_shadow_changes_no_nested_setting_of_live_client(create_flow):
    def change_settings():
        LIVE["session"].adapters["http://"].max_retries = urllib3.Retry(9)
        LIVE["client"].timeout.read = 9
        LIVE["manager"].headers["X-Tenant"] = "north"

    flow, manager = create_flow(), urllib3.PoolManager()
    with requests.Session() as session, httpx.Client(verify=_EMPTY_SSL_CONTEXT) as client:
        LIVE.update(session=session, client=client, manager=manager)
        flow.compare(lambda: None, change_settings)
        assert flow.outcomes == ["match"]
        assert session.adapters["http://"].max_retries.total == 0
        assert (client.timeout.read, manager.headers) == (5, {})


def test_shadow_takes_no_connection_from_blocking_pool(create_flow, server):
    """The candidate leaves a response unread from each pool, whose size is one."""
    flow, url = create_flow(share=[LIVE]), server.url
    pool = LIVE["pool"] = urllib3.connection_from_url(url, maxsize=1, block=True)
    limits, timeout = httpx.Limits(max_connections=1), httpx.Timeout(30, pool=2)
    client = LIVE["client"] = httpx.Client(
        limits=limits, timeout=timeout, verify=_EMPTY_SSL_CONTEXT
    )

    def exhaust_pools():
        first = LIVE["pool"].request("GET", "/slow", preload_content=False)
        second = LIVE["client"].send(httpx.Request("GET", f"{url}/slow"), stream=True)
        LIVE["responses"] = first, second
        LIVE["pool"].close()

    flow.compare(lambda: None, exhaust_pools)
    assert flow.outcomes == ["match"]
    assert json.loads(pool.request("GET", "/data", pool_timeout=2).data) == {"number": 3}
    assert client.get(url).json() == {"number": 4}
    for resource in *LIVE.pop("responses"), pool, client:
        resource.close()
