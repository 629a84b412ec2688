import dataclasses
import logging

import pytest
import structlog
from cryptography.hazmat.primitives.asymmetric import rsa
from databases import run_mariadb, run_postgresql, run_redis
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings
from support import ObservedFlow

import shadowflow
from shadowflow._runtime.scheduler import Scheduler
from shadowflow._settings import settings

hypothesis_settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _reset_settings():
    """The CPU budget is shared by the process, so it is off unless a test is about it."""
    original = dataclasses.asdict(settings)
    shadowflow.configure(enabled=True, cpu_budget=None)
    yield
    shadowflow.configure(**original)
    structlog.reset_defaults()
    structlog.contextvars.clear_contextvars()
    logging.getLogger("shadowflow").setLevel(logging.NOTSET)


@pytest.fixture
def create_flow(monkeypatch):
    """Creates flows whose log lines and comparisons a test can read."""
    flows = []

    def create(percentage=100, **options):
        if type(options.get("timeout")) is float:  # so short that it could be `starved` instead
            monkeypatch.setattr(Scheduler, "_was_starved", lambda *_: False)
        flows.append(ObservedFlow(percentage, **options))
        return flows[-1]

    yield create
    for flow in flows:
        flow.release.set()
        assert flow.wait(30)


@pytest.fixture(scope="session")
def private_key():
    return rsa.generate_private_key(65537, 2048)


@pytest.fixture(scope="session")
def encryption(private_key):
    return shadowflow.PublicKeyEncryptionService(private_key.public_key())


@pytest.fixture(scope="session")
def postgresql_url():
    with run_postgresql() as url:
        yield url


@pytest.fixture(scope="session")
def mariadb_url():
    with run_mariadb() as url:
        yield url


@pytest.fixture(scope="session")
def redis_url():
    with run_redis() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    return request.getfixturevalue(f"{request.param}_url")
