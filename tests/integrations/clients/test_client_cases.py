"""A case contains no cookie or credential, and replays with no server."""

import base64
import contextlib
import json
import smtplib
import ssl

import celery
import httpx
import httpx2
import pytest
import redis
import requests
from apps import django_site  # noqa: F401
from databases import find_free_port
from django.core.cache import cache
from loopback import run_smtp_server

from shadowflow import NoopEncryptionService, ShadowFlow
from shadowflow._experiment.corpus_files import read_corpus
from shadowflow.testing import load_cases, replay_cases, run_suite

ENVIRONMENT = {}


def assert_no_credentials(text):
    for secret in "secret-", "Basic ", base64.b64encode(b"secret-password").decode():
        assert secret not in text


@pytest.fixture(params=["log", "corpus"])
def replay(request, create_flow, tmp_path):
    """Stores a call, replays it with other credentials, and returns the caller's result."""

    def replay_logged_case(function, **replay_environment):
        flow = create_flow(encryption=NoopEncryptionService(), capture_inputs=True)
        result = flow.compare(function, lambda: "wrong")
        (path := tmp_path / "cases.jsonl").write_text(text := json.dumps(flow.payload))
        assert_no_credentials(text)
        ENVIRONMENT.update(secret="another", **replay_environment)
        flow, cases = ShadowFlow("test", 0), load_cases(path)
        [comparison] = run_suite(flow, function, lambda: function() and result, cases)
        assert comparison.outcome == "match", comparison
        return result

    def replay_corpus(function, **replay_environment):
        flow = create_flow(encryption=NoopEncryptionService(), corpus=tmp_path)
        result = flow.record_call(function)
        assert not flow.get_events("case_omitted")
        assert_no_credentials(json.dumps(list(read_corpus(tmp_path, [], pytest.fail))))
        ENVIRONMENT.update(secret="another", **replay_environment)
        [comparison] = replay_cases(ShadowFlow("test", 0), function, load_cases(tmp_path))
        assert comparison.outcome == "match", (comparison, comparison.differences)
        return result

    ENVIRONMENT["secret"] = "secret-password"
    return replay_corpus if request.param == "corpus" else replay_logged_case


@pytest.mark.parametrize("create_client", [requests.Session, httpx.Client, httpx2.Client])
def test_http(replay, server, create_client):
    unreachable_url, address = f"http://127.0.0.1:{find_free_port()}", server.url

    def send_requests():
        secret = ENVIRONMENT["secret"]
        url = address.replace("//", f"//user:{secret}@")
        names = "X-Api-Key", "X-Amz-Security-Token", "Proxy-Authorization", "X-CSRFToken"
        with create_client() as client:
            client.headers.update(dict.fromkeys(names, secret))
            with contextlib.suppress(
                requests.ConnectionError, httpx.ConnectError, httpx2.ConnectError
            ):
                client.get(f"{unreachable_url}/?token={secret}")
            return [
                list(client.get(f"{url}/login").cookies.keys()),
                client.get(f"{url}/gzip?api_key={secret}&page=2").json(),
                client.post(f"{url}/data?access_token={secret}", json=1).json(),
            ]

    assert replay(send_requests) == [["sid"], {"number": 2}, {"number": 3}]
    assert len(server.received) == 3


def test_redis(replay, redis_client, redis_url):
    def send_requests():
        client = redis.from_url(ENVIRONMENT["url"])
        with contextlib.suppress(redis.RedisError):
            client.auth(ENVIRONMENT["secret"])
        with contextlib.suppress(redis.ResponseError):
            client.pipeline().sadd("set", 1).incr("set").execute()
        return client.incr("a"), client.get("a"), client.smembers("set")

    ENVIRONMENT["url"] = redis_url
    assert replay(send_requests, url=f"redis://127.0.0.1:{find_free_port()}") == (1, b"1", {b"1"})


def test_mail(replay):
    def send_mail():
        with smtplib.SMTP("127.0.0.1", ENVIRONMENT["port"], "localhost") as smtp:
            smtp.starttls(context=ssl._create_unverified_context())
            smtp.login("shop", ENVIRONMENT["secret"])
            with contextlib.suppress(smtplib.SMTPRecipientsRefused):
                smtp.sendmail("a@example.com", "nobody@example.com", "Subject: a\n\nb")
            return smtp.sendmail("a@example.com", ["b@example.com", "nobody@example.com"], "\nb")

    with run_smtp_server() as mailbox:
        ENVIRONMENT["port"] = mailbox.port
        assert list(replay(send_mail)) == ["nobody@example.com"]
    assert len(mailbox.received) == 1


def test_cache_and_task(replay, redis_client, redis_url):
    def charge_cached_price():
        cache.get("django.contrib.sessions.cache" + ENVIRONMENT["secret"])
        results = cache.get("price"), cache.delete("price")
        return results, app.send_task("charge", [results[0]]).id

    cache.set("price", {"cents": 5})
    with celery.Celery(broker=redis_url, set_as_current=False, fixups=[]) as app:
        assert replay(charge_cached_price)[0] == ({"cents": 5}, True)
    assert redis_client.llen("celery") == 1
