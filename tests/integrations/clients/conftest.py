import pytest
import redis
from loopback import run_http_server


@pytest.fixture(autouse=True)
def _disable_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def server():
    with run_http_server() as server:
        yield server


@pytest.fixture
def redis_client(redis_url):
    """An empty Redis, with its statistics reset."""
    with redis.Redis.from_url(redis_url) as client:
        client.flushall()
        client.config_resetstat()
        yield client
