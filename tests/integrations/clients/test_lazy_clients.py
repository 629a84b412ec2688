"""Clients that a shadow creates, and that live code uses afterwards."""

import smtplib
import ssl
from contextlib import closing
from functools import cache, partial

import boto3
import httpx
import pytest
import redis
import requests
import urllib3
from apps import django_site  # noqa: F401
from botocore.config import Config
from django.core import mail
from loopback import run_smtp_server

LIVE = {}


def get_client():
    return LIVE["get"]()


@pytest.fixture
def check_roles(create_flow):
    """Runs `send` in each role, with a client that only a shadow has created."""

    def check_each_role(create_client, send, count_writes):
        LIVE["get"] = cache(create_client)
        flow = create_flow()
        for _ in range(2):
            flow.compare(lambda: None, send)
            assert flow.wait(30)
        assert LIVE["get"].cache_info().currsize == 1 and count_writes() == 0
        flow.compare(send, send)
        assert flow.wait(30)
        send()
        flow.serve = 100
        flow.compare(send, lambda: send())
        assert flow.outcomes == ["mismatch", "mismatch", "match", "match"]
        assert count_writes() == 3

    yield check_each_role
    LIVE.clear()


def create_session():
    session = requests.Session()
    session.headers["X-Tenant"] = "north"
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=2))
    return session


def create_httpx_client():
    client = httpx.Client(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    client.headers["X-Tenant"] = "north"
    return client


@pytest.mark.parametrize("kind", ["requests", "httpx", "PoolManager", "HTTPConnectionPool"])
def test_http_client_works_in_every_role(check_roles, server, kind):
    url, headers = server.url, {"X-Tenant": "north"}
    create_client = {
        "requests": create_session,
        "httpx": create_httpx_client,
        "PoolManager": partial(urllib3.PoolManager, headers=headers),
        "HTTPConnectionPool": partial(urllib3.connection_from_url, url, headers=headers),
    }[kind]

    def send_order():
        get_client().request("GET", f"{url}/data")
        get_client().request("POST", f"{url}/orders")

    def count_writes():
        return sum(request.method == "POST" for request in server.received)

    check_roles(create_client, send_order, count_writes)
    assert {request.headers["X-Tenant"] for request in server.received} == {"north"}
    get_client().clear() if kind == "PoolManager" else get_client().close()


def test_boto3_client_works_in_every_role(check_roles, server, monkeypatch):
    def create_client():
        session = boto3.Session("key", "secret", region_name="us-east-1")
        config = Config(s3={"addressing_style": "path"}, defaults_mode="legacy")
        return session.client("s3", endpoint_url=server.url, config=config)

    def delete_object():
        get_client().delete_object(Bucket="empty", Key="receipt")

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    check_roles(create_client, delete_object, lambda: len(server.received))
    get_client().close()


@pytest.mark.parametrize("kind", ["pool", "blocking pool", "single connection"])
def test_redis_client_works_in_every_role(check_roles, redis_client, redis_url, kind):
    def create_client():
        if kind == "blocking pool":
            pool = redis.BlockingConnectionPool.from_url(redis_url, max_connections=1, timeout=5)
            return redis.Redis.from_pool(pool)
        return redis.Redis.from_url(redis_url, single_connection_client=kind != "pool")

    def count_order():
        get_client().get("price")
        get_client().incr("orders")

    check_roles(create_client, count_order, lambda: int(redis_client.get("orders") or 0))
    get_client().close()


def test_live_code_executes_no_command_that_a_shadow_queued(create_flow, redis_client):
    def count_order(pipeline):
        pipeline.incr("orders")

    flow, LIVE["get"] = create_flow(), cache(redis_client.pipeline)
    flow.compare(lambda: None, lambda: count_order(get_client()))
    assert flow.wait(30)
    flow.compare(count_order, count_order, get_client())
    assert flow.outcomes == ["match", "match"]
    assert get_client().execute() == [1]


@pytest.fixture
def mailbox():
    with run_smtp_server() as mailbox:
        yield mailbox


def log_in(port):
    smtp = smtplib.SMTP("127.0.0.1", port, "localhost")
    smtp.ehlo("shop.example")
    smtp.starttls(context=ssl._create_unverified_context())
    smtp.login("shop", "secret-password")
    return smtp


def send_receipt():
    return get_client().sendmail("a@example.com", "b@example.com", "Subject: receipt\n\nhello")


def test_smtp_client_works_in_every_role(check_roles, mailbox):
    check_roles(partial(log_in, mailbox.port), send_receipt, lambda: len(mailbox.received))
    with get_client() as smtp:
        assert type(smtp.sock) is ssl.SSLSocket
    assert (mailbox.login_count, mailbox.ehlo_count) == (1, 3)


def test_smtp_login_is_retried_and_ignores_later_shadows(create_flow, mailbox, monkeypatch):
    flow, LIVE["get"] = create_flow(), cache(partial(log_in, mailbox.port))
    for candidate in send_receipt, lambda: get_client().login("shop", "wrong"):
        flow.compare(lambda: None, candidate)
        assert flow.wait(30)
    with monkeypatch.context() as patch, pytest.raises(smtplib.SMTPNotSupportedError):
        patch.setattr(smtplib.SMTP, "has_extn", lambda *_: False)
        send_receipt()
    with get_client() as smtp:
        assert smtp.noop()[0] == 250
    assert (mailbox.login_count, mailbox.received) == (1, [])


def test_smtp_client_can_be_an_argument_before_it_connects(create_flow, mailbox):
    def send_through(smtp):
        return smtp.sendmail("a@example.com", "b@example.com", "Subject: receipt\n\nhello")

    flow, LIVE["get"] = create_flow(), cache(partial(log_in, mailbox.port))
    flow.compare(lambda: None, lambda: get_client() and None)
    assert flow.wait(30)
    with closing(get_client()) as smtp:
        flow.compare(send_through, send_through, smtp)
        assert (flow.outcomes, len(mailbox.received)) == (["match", "match"], 1)


def test_opened_django_connection_works_in_every_role(check_roles, mailbox):
    def open_connection():
        backend_path = "django.core.mail.backends.smtp.EmailBackend"
        connection = mail.get_connection(backend_path, host="127.0.0.1", port=mailbox.port)
        connection.open()
        return connection

    def send_message():
        message = mail.EmailMessage("receipt", "hello", "a@example.com", ["b@example.com"])
        return get_client().send_messages([message])

    check_roles(open_connection, send_message, lambda: len(mailbox.received))
