"""Records django-oscar under gunicorn, and replays it in a process that can reach no service."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from apps.corpus_helpers import read_corpus_text
from apps.oscar_helpers import ShopClient, start_services
from apps.oscar_scenarios import SCENARIOS
from cryptography.hazmat.primitives import serialization
from databases import find_free_port, run_redis
from servers import APPS, Server
from support import parse_json_lines, run_cli

pytestmark = pytest.mark.timeout(300)


class TrackingClient(ShopClient):
    """Counts its requests, and collects the credentials that the shop issues to it."""

    def __init__(self, port, traffic):
        super().__init__(port)
        self._traffic = traffic

    def send_request(self, *args, **options):
        response = super().send_request(*args, **options)
        self._traffic.request_count += 1
        names = "sessionid", "csrftoken", "oscar_open_basket"
        values = [response.cookies.get(name, "").strip('"') for name in names]
        self._traffic.credentials.update(filter(None, values))
        return response


def write_keys(private_key, directory):
    pem, formats = serialization.Encoding.PEM, serialization.PublicFormat
    private_format = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    public_bytes = private_key.public_key().public_bytes(pem, formats.SubjectPublicKeyInfo)
    (directory / "shop.pem").write_bytes(private_key.private_bytes(pem, *private_format))
    (directory / "shop.pub.pem").write_bytes(public_bytes)


@pytest.fixture(scope="module")
def shop(postgresql_url, private_key, tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    write_keys(private_key, directory)
    traffic = SimpleNamespace(request_count=0, credentials=set())
    with run_redis() as redis_url, start_services(postgresql_url, redis_url) as shop:
        # sorl-thumbnail writes a set as a list, whose order depends on the hash seed.
        shop.env["PYTHONHASHSEED"] = "1"
        with Server(
            "gunicorn --workers 2 --threads 2",
            "oscar_shop.corpus:create_recording_application()",
            SHOP_SECRET_KEY="production",
            SHOP_PUBLIC_KEY=str(directory / "shop.pub.pem"),
            SHOP_CORPUS=str(directory / "corpus"),
            **shop.env,
        ) as server:
            for scenario in SCENARIOS:
                scenario(TrackingClient(server.port, traffic))
            server.stop()
        shop.directory, shop.traffic = directory, traffic
        yield shop


def get_effects(shop):
    """The payment service, Redis and the mail server still listen, so an effect would show."""
    files = {path: path.stat().st_mtime_ns for path in Path(shop.env["SHOP_MEDIA"]).rglob("*")}
    keys = {key: shop.redis.dump(key) for key in shop.redis.keys()}  # noqa: SIM118
    return len(shop.charges), len(shop.mail), files, keys


def replay_corpus(shop, **env):
    """Return the exit status and the comparisons. Nothing listens on the database's port."""
    log_path, effects = shop.directory / "replay.log", get_effects(shop)
    database_url = f"postgresql://shop@127.0.0.1:{find_free_port()}/oscar"
    process = run_cli(
        *("replay", shop.directory / "corpus", "--key", shop.directory / "shop.pem"),
        *("--app", "oscar_shop.corpus:application", "--log", log_path, "--fail-above", "0.01"),
        env={**shop.env, "SHOP_DATABASE": database_url, "SHOP_SECRET_KEY": "ci", **env},
        cwd=APPS,
    )
    assert process.returncode in (0, 1), process.stderr
    assert get_effects(shop) == effects
    lines = parse_json_lines(log_path.read_text())
    comparisons = [line for line in lines if line["event"] == "shadowflow.comparison"]
    assert len(comparisons) == shop.traffic.request_count
    return process.returncode, comparisons


def test_replay_agrees_and_has_no_effects(shop):
    status, comparisons = replay_corpus(shop)
    assert status == 0, json.dumps([line for line in comparisons if line["diverged"]])
    assert len(shop.charges) == 2


def test_each_defect_is_found_with_its_route(shop):
    status, comparisons = replay_corpus(shop, SHOP_DEFECTS="1")
    paths = {line["route"]: line["paths"] for line in comparisons if line["diverged"]}
    assert status == 1
    assert paths == {
        "POST /accounts/logout/": ["$.headers.Location"],
        "GET /offers/": ["$.body"],
        "POST /checkout/preview/": ["@.sql.payment_source[0]"],
    }


def test_corpus_holds_no_credential(shop, private_key):
    text = read_corpus_text(shop.directory / "corpus", private_key)
    assert "1 High Street" in text
    assert len(shop.traffic.credentials) > 10
    secrets = {*shop.traffic.credentials, "a long secret", "another secret", "production"}
    assert not [secret for secret in secrets if secret in text]
