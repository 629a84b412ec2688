import asyncio
import functools
import inspect
import json
import time

import flask
import flask_limiter
import limits
import limits.aio.strategies
import pytest
from databases import find_free_port
from limits.storage import storage_from_string
from limits.strategies import STRATEGIES

from shadowflow import NoopEncryptionService, ShadowFlow
from shadowflow.testing import load_cases, run_suite
from shadowflow.wsgi import ShadowMiddleware

LIMIT = limits.parse("5/year")
get_storage = functools.cache(storage_from_string)


@pytest.fixture(params=["memory", "redis"])
def storage_uri(request):
    if request.param == "memory":
        return "memory://"
    request.getfixturevalue("redis_client")
    return request.getfixturevalue("redis_url")


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    return request.param


@pytest.fixture
def limiter(storage_uri, strategy):
    return STRATEGIES[strategy](storage_from_string(storage_uri))


def get_remaining(limiter, key="ann"):
    return limiter.get_window_stats(LIMIT, key).remaining


def create_app(storage_uri="memory://", **options):
    app = flask.Flask(__name__)
    return app, flask_limiter.Limiter(lambda: "ann", app=app, storage_uri=storage_uri, **options)


def send_requests(app, flow, request_count):
    responses = []
    for _ in range(request_count):
        responses.append(app.test_client().get("/", buffered=True))
        assert flow.wait(30)
    return responses


def test_hit_is_consumed_once_and_its_response_is_replayed(create_flow, limiter):
    def consume_limit():
        is_available = limiter.test(LIMIT, "ann", cost=2)
        is_accepted = limiter.hit(LIMIT, "ann", cost=2)
        return is_available, is_accepted, limiter.get_window_stats(LIMIT, "ann")

    flow, results = create_flow(), []
    for _ in range(3):
        results.append(flow.compare(consume_limit, consume_limit)[1])
        assert flow.wait(30)
    assert (results, flow.outcomes) == ([True, True, False], ["match"] * 3)


CANDIDATES = {
    "@.limits[0]": lambda limiter: True,
    "@.limits[0].key": lambda limiter: limiter.hit(LIMIT, "bob"),
    "@.limits[0].amount": lambda limiter: limiter.hit(LIMIT, "ann", cost=2),
    "@.limits[1]": lambda limiter: limiter.hit(LIMIT, "ann") and limiter.hit(LIMIT, "ann"),
}


@pytest.mark.parametrize("path", CANDIDATES)
def test_different_hit_diverges(create_flow, limiter, path):
    flow = create_flow()
    flow.compare(lambda limiter: limiter.hit(LIMIT, "ann"), CANDIDATES[path], limiter)
    assert (flow.outcomes, flow.line["paths"]) == (["mismatch"], [path])
    assert (get_remaining(limiter), get_remaining(limiter, "bob")) == (4, 5)


@pytest.mark.parametrize("limit", ["6/year", "5/day"])
def test_different_limit_diverges(create_flow, limiter, limit):
    flow = create_flow()
    flow.compare(lambda: limiter.hit(LIMIT, "ann"), lambda: limiter.hit(limits.parse(limit), "ann"))
    assert "@.limits[0].key" in flow.line["paths"]


@pytest.mark.parametrize("allow", [[], ["*"]])
def test_shadow_does_not_reset_a_limit(create_flow, limiter, allow):
    def reset_limits():
        limiter.clear(LIMIT, "ann")
        limiter.storage.reset()

    limiter.hit(LIMIT, "ann")
    flow = create_flow(allow=allow)
    flow.compare(lambda: None, reset_limits)
    assert (flow.line["paths"], get_remaining(limiter)) == (["@.limits[0]", "@.limits[1]"], 4)


def test_unrecorded_read_is_live(create_flow, limiter):
    limiter.hit(LIMIT, "ann")
    flow = create_flow()
    flow.compare(lambda: 4, lambda: get_remaining(limiter))
    assert flow.outcomes == ["match"], flow.line


def test_only_the_serving_function_starts_the_expiry_timer(create_flow):
    flow, storage = create_flow(), storage_from_string("memory://")
    (timer := storage.timer).join()
    flow.compare(lambda: 1, lambda: storage.incr("ann", 60))
    assert flow.outcomes == ["mismatch"] and storage.timer is timer
    assert flow.compare(storage.incr, storage.incr, "ann", 0) == 1
    storage.timer.join()
    assert (flow.outcomes, storage.storage) == (["mismatch", "match"], {})


def test_storage_that_a_shadow_creates_works_for_live_code(create_flow):
    flow = create_flow()
    flow.compare(lambda: 1, lambda: get_storage("memory://").incr("ann", 60))
    assert flow.line["paths"] == ["@.limits[0]"] and get_storage.cache_info().currsize == 1
    (storage := get_storage("memory://")).timer.join()
    assert storage.incr("ann", 0) == 1
    storage.timer.join()
    assert storage.storage == {}


def test_asynchronous_storage_is_uncomparable(create_flow):
    limiter = limits.aio.strategies.FixedWindowRateLimiter(storage_from_string("async+memory://"))

    def consume_limit():
        return asyncio.run(limiter.hit(LIMIT, "ann"))

    for functions in (consume_limit, lambda: True), (lambda: True, consume_limit):
        flow = create_flow()
        assert flow.compare(*functions) is True
        assert flow.outcomes == ["uncomparable"] and "asynchronous" in flow.line["reason"]
    assert inspect.iscoroutinefunction(limiter.storage.incr)
    assert asyncio.run(limiter.get_window_stats(LIMIT, "ann")).remaining == 4


@pytest.mark.parametrize("scope", ["application", "view"])
def test_flask_limiter_matches_itself(create_flow, storage_uri, strategy, scope):
    options = {"strategy": strategy, "headers_enabled": True, "default_limits": ["9/year"]}
    flow, (app, limiter) = create_flow(compare_errors=True), create_app(storage_uri, **options)

    @limiter.limit("2/year", override_defaults=False)
    def view():
        return {"remaining": limiter.current_limit.remaining}

    if scope == "view":
        app.get("/")(flow.shadow(view)(view))
    else:
        app.get("/")(view)
        app.wsgi_app = ShadowMiddleware(flow, app.wsgi_app, app.wsgi_app)
    responses = send_requests(app, flow, 3)
    assert [response.status_code for response in responses] == [200, 200, 429]
    # The header is that of the default limit, until the view's limit is exceeded.
    assert [response.headers["X-RateLimit-Remaining"] for response in responses] == ["8", "7", "0"]
    assert flow.outcomes == ["match"] * 3, flow.lines


def test_separate_applications_match(create_flow):
    def create_limited_app():
        app, limiter = create_app(headers_enabled=True)
        app.get("/")(limiter.limit("1/year")(lambda: "ok"))
        return app

    flow, app = create_flow(), create_limited_app()
    app.wsgi_app = ShadowMiddleware(flow, app.wsgi_app, create_limited_app())
    assert [response.status_code for response in send_requests(app, flow, 2)] == [200, 429]
    assert flow.outcomes == ["match"] * 2


def test_candidate_with_its_own_decorator_matches(create_flow):
    flow, (app, limiter) = create_flow(compare_errors=True), create_app()

    @limiter.limit("1/year")
    def candidate():
        return "ok"

    @app.get("/")
    @flow.shadow(candidate)
    @limiter.limit("1/year")
    def view():
        return "ok"

    assert [response.status_code for response in send_requests(app, flow, 2)] == [200, 429]
    assert flow.outcomes == ["match"] * 2, flow.lines[-1]


def test_view_reads_a_limit_that_was_checked_before_it(create_flow):
    flow, (app, limiter) = create_flow(), create_app(default_limits=["2/year"])

    def view():
        return {"remaining": limiter.current_limit.remaining}

    app.get("/")(flow.shadow(view)(view))
    assert [response.json["remaining"] for response in send_requests(app, flow, 2)] == [1, 0]
    assert flow.outcomes == ["match"] * 2, flow.lines


def test_retry_after_does_not_depend_on_when_the_shadow_runs(create_flow, monkeypatch):
    flow, (app, limiter) = create_flow(), create_app(headers_enabled=True)
    app.get("/")(limiter.limit("2/year")(lambda: "ok"))
    application, get_time = app.wsgi_app, time.time

    def delayed_application(environ, start_response):
        monkeypatch.setattr(time, "time", lambda: get_time() + 5)
        return application(environ, start_response)

    app.wsgi_app = ShadowMiddleware(flow, application, delayed_application)
    assert "Retry-After" in send_requests(app, flow, 1)[0].headers
    assert flow.outcomes == ["match"], flow.line


def test_decorated_candidate_does_not_disable_the_default_limit(create_flow):
    flow, (app, limiter) = create_flow(), create_app(default_limits=["2/year"])

    @limiter.limit("100/year")
    def candidate():
        return "ok"

    @app.get("/")
    @flow.shadow(candidate)
    def view():
        return "ok"

    assert [response.status_code for response in send_requests(app, flow, 3)] == [200, 200, 429]
    assert flow.outcomes == ["mismatch"] * 2


def test_keys_are_encrypted(create_flow, encryption, limiter):
    flow = create_flow(encryption=encryption, capture_inputs=True, plaintext_paths=True)
    flow.compare(lambda: limiter.hit(LIMIT, "203.0.113.7"), lambda: limiter.hit(LIMIT, "ann_lee"))
    assert flow.outcomes == ["mismatch"]
    assert "203.0.113.7" not in str(flow.lines) and "ann_lee" not in str(flow.lines)


def test_case_has_no_key_and_needs_no_server(
    create_flow, redis_client, redis_url, strategy, tmp_path
):
    def consume_limit():
        return limiter.hit(LIMIT, "secret-token"), *limiter.get_window_stats(LIMIT, "secret-token")

    limiter = STRATEGIES[strategy](storage_from_string(redis_url))
    flow = create_flow(encryption=NoopEncryptionService(), capture_inputs=True)
    result = flow.compare(consume_limit, lambda: None)
    assert "secret-token" not in json.dumps(flow.payload["inputs"])
    (path := tmp_path / "cases.jsonl").write_text(json.dumps(flow.payload))
    limiter = STRATEGIES[strategy](storage_from_string(f"redis://127.0.0.1:{find_free_port()}"))
    functions = consume_limit, lambda: consume_limit() and result
    [comparison] = run_suite(ShadowFlow("test", 0), *functions, load_cases(path))
    assert comparison.outcome == "match", comparison
