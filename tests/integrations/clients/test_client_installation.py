"""Installing the client integrations, and using them with libraries that wrap the same clients."""

import io
import json
import sys
import urllib.request

import boto3
import botocore.config
import cachelib
import httpx
import pytest
import requests
import vcr
from loopback import run_http_server
from support import parse_json_lines, run_python

from shadowflow.testing import capture


@pytest.mark.parametrize("secure", [False, True])
def test_boto3(create_flow, monkeypatch, secure):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with run_http_server(secure) as server:
        s3 = boto3.Session("dummy", "dummy", region_name="us-east-1").client(
            "s3",
            endpoint_url=server.url,
            verify=server.ca,
            config=botocore.config.Config(s3={"addressing_style": "path"}),
        )

        def copy_object(suffix):
            text = s3.get_object(Bucket="from", Key="a")["Body"].read()
            s3.put_object(Bucket="empty", Key="a", Body=io.BytesIO(text + suffix))
            s3.upload_fileobj(io.BytesIO(text), "empty", "b")
            return text

        for suffix, outcome in (b"!", "match"), (b"?", "mismatch"):
            flow = create_flow()
            text = flow.compare(
                lambda: copy_object(b"!"), lambda suffix=suffix: copy_object(suffix)
            )
            assert flow.outcomes == [outcome], flow.line
            assert text + b"!" in server.received[-2].body
        assert [request.method for request in server.received] == ["GET", "PUT", "PUT"] * 2


def test_only_real_request_opens_proxy_tunnel(create_flow, server, monkeypatch):
    monkeypatch.delenv("no_proxy")
    with run_http_server(secure=True) as origin:
        url, options = origin.url, {"proxies": {"https": server.url}, "verify": origin.ca}
        flow = create_flow()
        flow.compare(
            lambda: (requests.post(url, **options).status_code, 200),
            lambda: tuple(
                call(url, **options).status_code for call in (requests.post, requests.get)
            ),
        )
        assert flow.outcomes == ["match"], flow.line
        assert [request.method for request in origin.received] == ["POST", "GET"]
        assert len(server.received) == 2


@pytest.mark.parametrize(
    "post",
    [
        lambda url: requests.post(url, b"1").json(),
        lambda url: httpx.post(url, content=b"1").json(),
        lambda url: json.load(urllib.request.urlopen(url, b"1")),
    ],
)
def test_with_vcrpy(create_flow, server, tmp_path, post):
    flow = create_flow()
    for _ in range(2):  # vcrpy records, and then replays
        with vcr.use_cassette(tmp_path / "cassette.yaml") as cassette, capture(flow) as comparisons:
            assert flow.compare(post, post, server.url) == {"number": 1}
        assert ([item.outcome for item in comparisons], len(cassette)) == (["match"], 1)
    assert len(server.received) == 1


def test_in_memory_transport_is_called_once(create_flow):
    calls = []
    transport = httpx.MockTransport(lambda request: calls.append(1) or httpx.Response(200, json=1))
    flow = create_flow()

    def post(client):
        return client.post("http://127.0.0.1/", files={"a": b"1"}).json()

    assert flow.compare(post, post, httpx.Client(transport=transport)) == 1
    assert (flow.outcomes, calls) == (["match"], [1])


PROGRAM = """
    import sys
    {prelude}
    import structlog, shadowflow
    shadowflow.configure(cpu_budget=None)
    url, redis_url = sys.argv[1:]
    comparisons = []
    logger = structlog.wrap_logger(structlog.ReturnLogger(), [])
    flow = shadowflow.ShadowFlow("test", 100, logger=logger, hooks=[comparisons.append])
    assert {is_imported_early} or not {{"requests", "httpx", "redis", "smtplib"}} & set(sys.modules)

    def place_order(number):
        import urllib.request, httpx, redis, requests
        redis.from_url(redis_url).incr("orders")
        return [
            requests.post(url, json=number).json(),
            requests.get(url + "/chunks").text,
            httpx.post(url, json=number, verify=False).json(),
            urllib.request.urlopen(url, b"1").read(),
        ]

    def post_with_requests():
        import requests
        return requests.post(url).json()

    {body}
    assert flow.wait(30)
    print(*[comparison.outcome for comparison in comparisons])
"""
_SENTRY = """import sentry_sdk, sentry_sdk.transport
    class Discard(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope): pass
    def start(): sentry_sdk.init("http://key@127.0.0.1/1", transport=Discard, traces_sample_rate=1)
    """
_TRACED = 'with sentry_sdk.start_span(name="order"): flow.compare(place_order, place_order, 1)'


@pytest.mark.parametrize(
    ("prelude", "body", "order_count"),
    [
        ("", "flow.compare(place_order, place_order, 1)", 1),
        (
            "import gevent.monkey; gevent.monkey.patch_all()",
            "place_order(0); spawn = lambda n: gevent.spawn(flow.compare, *[place_order] * 2, n);"
            "gevent.wait([*map(spawn, 'abcde')])",
            6,
        ),
        (_SENTRY + "start()", _TRACED, 1),
        (_SENTRY, f"start()\n    {_TRACED}", 1),
    ],
    ids=["imported inside current", "gevent", "Sentry first", "Sentry last"],
)
def test_in_new_process(server, redis_client, redis_url, prelude, body, order_count):
    source = PROGRAM.format(prelude=prelude, body=body, is_imported_early="sentry" in prelude)
    outcomes = run_python(source, server.url, redis_url).stdout.split()
    assert outcomes == ["match"] * (1 if order_count == 1 else order_count - 1)
    assert (len(server.received), int(redis_client.get("orders"))) == (4 * order_count, order_count)


def test_client_first_imported_by_shadow_sends_nothing(server):
    source = PROGRAM.format(
        prelude="", body="flow.compare(int, post_with_requests)", is_imported_early=False
    )
    assert run_python(source, server.url, "").stdout.split() == ["mismatch"]
    assert server.received == []


FAILED_INTEGRATION_PROGRAM = """
    import json, sys, structlog, shadowflow
    from shadowflow.integrations.loader import loader
    sys.modules["shadowflow.integrations.{module}"] = None
    shadowflow.configure(cpu_budget=None)
    logger = structlog.wrap_logger(structlog.PrintLogger(), [structlog.processors.JSONRenderer()])
    flow = shadowflow.ShadowFlow("test", 100, logger=logger)
    {body}
    assert flow.wait(30)
    assert list(loader.failures) == ["{name}"], loader.failures
"""


def assert_shadows_are_dropped(module, body, argument):
    """Run `body`, which makes two sampled calls, while the integration `module` is unimportable."""
    name = module.partition(".")[2]
    source = FAILED_INTEGRATION_PROGRAM.format(module=module, name=name, body=body)
    lines = parse_json_lines(run_python(source, argument).stdout)
    events = {line["event"] for line in lines}
    assert events == {"shadowflow.dropped", "shadowflow.integration_failed"}
    assert sum(line.get("dropped", 0) for line in lines) == 2
    assert any(f"the {name} integration" in line["reason"] for line in lines)


@pytest.mark.parametrize("prelude", ["import requests", ""], ids=["by caller", "by shadow"])
def test_failed_http_integration_sends_nothing(server, prelude):
    body = f"""{prelude}
    def candidate():
        import requests
        requests.post(sys.argv[1])
    for _ in range(2):
        assert flow.compare(lambda: None, candidate) is None
        assert flow.wait(30)"""
    assert_shadows_are_dropped("http.urllib3", body, server.url)
    assert (server.received, server.connections) == ([], 0)


@pytest.mark.parametrize(
    "current", ["lambda: set_price(1)", "lambda: True"], ids=["by caller", "by shadow"]
)
def test_failed_cache_integration_leaves_live_cache_unchanged(tmp_path, current):
    cache = cachelib.FileSystemCache(str(tmp_path))
    cache.set("price", 1)
    body = f"""def set_price(price):
        import cachelib
        return cachelib.FileSystemCache(sys.argv[1]).set("price", price)
    for _ in range(2):
        assert flow.compare({current}, lambda: set_price(2)) is True
        assert flow.wait(30)"""
    assert_shadows_are_dropped("cache.cachelib", body, tmp_path)
    assert cache.get("price") == 1


def test_shadow_is_stopped_before_calling_unguarded_cache():
    """No other guard protects an in-memory cache."""
    body = """def candidate():
        import cachelib
        cachelib.SimpleCache.set(live_cache, "price", 2)
    class LiveCache:
        def __getattr__(self, name):
            print(json.dumps({"event": "the cache was used"}))
    live_cache = LiveCache()
    for _ in range(2):
        flow.compare(lambda: None, candidate)
        assert flow.wait(30)"""
    assert_shadows_are_dropped("cache.cachelib", body, "")


def test_clients_under_lazy_imports(server, redis_client, redis_url):
    """httpcore is excluded, because it fails to import lazily even without shadowflow."""
    prelude = "sys.set_lazy_imports_filter(lambda name, *_: not name.startswith('httpcore'))"
    body = "flow.compare(place_order, place_order, 1)"
    source = PROGRAM.format(prelude=prelude, body=body, is_imported_early=False)
    result = run_python(source, server.url, redis_url, env={"PYTHON_LAZY_IMPORTS": "all"})
    assert result.stdout.split() == ["match"]
    assert (len(server.received), redis_client.get("orders")) == (4, b"1")


def test_uninstall_restores_client_libraries():
    run_python("""
        import http.client, http.cookiejar, smtplib, urllib.request
        import cachelib, celery.result, httpx, redis, requests, urllib3
        import django.core.cache.backends.locmem, django.core.mail.backends.smtp
        from shadowflow.integrations.loader import INTEGRATIONS, import_integration

        def get_attributes():
            return [dict(vars(cls)) for cls in classes]

        classes = [
            cachelib.BaseCache, cachelib.SimpleCache, celery.result.AsyncResult,
            django.core.cache.backends.locmem.LocMemCache,
            django.core.mail.backends.smtp.EmailBackend, http.client.HTTPResponse,
            http.cookiejar.CookieJar, httpx.Client, redis.ConnectionPool, redis.Redis,
            redis.client.Pipeline, requests.Session, smtplib.SMTP, urllib3.HTTPResponse,
        ]
        originals = get_attributes()
        integrations = [
            import_integration(name)
            for name, (_, module) in INTEGRATIONS.items()
            if module.startswith(("cache.", "celery.", "http.", "mail.", "redis."))
        ]
        assert get_attributes() == originals
        for integration in integrations:
            for module_name in integration.get_module_names():
                __import__(module_name)
                integration.install(module_name)
        assert all(new != old for new, old in zip(get_attributes(), originals))
        for integration in integrations:
            integration.uninstall()
        assert get_attributes() == originals
    """)


def test_gevent_timeout_reaches_caller_and_client_stays_usable(server):
    body = """import requests; session = requests.Session()
    def get_status():
        with gevent.Timeout(0.05, False):
            session.get(url + "/hang")
        return session.get(url).status_code
    assert flow.compare(get_status, get_status) == 200"""
    prelude = "import gevent.monkey; gevent.monkey.patch_all()"
    source = PROGRAM.format(prelude=prelude, body=body, is_imported_early=False)
    assert run_python(source, server.url, "").stdout.split() == ["uncomparable"]


@pytest.mark.parametrize(
    "module",
    [
        "celery.result",
        "celery.app.task",
        "celery.worker",
        "django.core.mail.backends.smtp",
        "django.core.cache.backends.locmem",
        "flask_caching",
        "redis.asyncio",
        "botocore.awsrequest",
    ],
)
def test_integration_installs_in_any_import_order(module):
    run_python(f"""
        import shadowflow
        from shadowflow.integrations.loader import loader
        shadowflow.ShadowFlow("test", 1)
        import {module}
        assert not loader.failures, loader.failures
    """)


LIVE = {}


def test_import_in_shadow_changes_live_client(create_flow, tmp_path, monkeypatch):
    LIVE["session"] = requests.Session()
    source = f"from {__name__} import LIVE\nLIVE['session'].headers['X-Plugin'] = 'on'"
    (tmp_path / "late_plugin.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    flow = create_flow()
    flow.compare(lambda: 1, lambda: __import__("late_plugin") and 1)
    assert (flow.outcomes, LIVE["session"].headers["X-Plugin"]) == (["match"], "on")
    del sys.modules["late_plugin"]
