"""A complete migration: log a mismatch, replay it offline, then serve the fixed candidate."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import requests
import sqlalchemy
from databases import run_postgresql, run_query
from servers import APPS, Server
from support import run_cli, run_python, wait_until
from werkzeug import Request, Response
from werkzeug.serving import make_server

SECRETS = {"Cookie": "sessionid=hunter2cookie", "Authorization": "Bearer hunter2token"}
REPLAY_TEST = """
import migrating, pytest
from shadowflow.testing import assert_diff_rate_below, load_cases, run_suite

@pytest.mark.parametrize("name", ["incorrect", "fixed"])
def test_replay(name):
    cases = load_cases("cases.jsonl", types=[migrating.Line])
    assert len(cases) == 2
    comparisons = run_suite(migrating.flow, migrating.place_order, getattr(migrating, name), cases)
    assert_diff_rate_below(comparisons, 0)
"""


@contextmanager
def run_production(directory, candidate):
    """Yield the server, its environment, and a function that returns the charges and orders."""
    charges = []

    @Request.application
    def payment_service(request):
        if request.method == "POST":
            charges.append(request.json["cents"])
        body = {"cents": 50, "receipt": f"r{len(charges)}"}
        return Response(json.dumps(body), headers={"Set-Cookie": "id=hunter2service"})

    service = make_server("127.0.0.1", 0, payment_service)
    threading.Thread(target=service.serve_forever).start()
    try:
        with run_postgresql() as url:
            env = {
                "DATABASE_PORT": str(sqlalchemy.make_url(url).port),
                "PAYMENTS": f"http://127.0.0.1:{service.server_port}",
                "PAYMENTS_KEY": "hunter2key",
                "CANDIDATE": candidate,
                "PYTHONPATH": os.pathsep.join([str(APPS), *sys.path]),
            }
            run_python("import migrating; migrating.create_tables()", env=env, cwd=directory)
            with Server("gunicorn -w 2", "migrating:app", cwd=directory, **env) as shop:
                yield (
                    shop,
                    env,
                    lambda: (charges, run_query(url, "select cents from shop_order order by id")),
                )
                shop.stop()
            (directory / f"{candidate}.log").write_text(shop.output)
    finally:
        service.shutdown()
        service.server_close()


def submit_checkout(shop, quantity):
    url = f"http://127.0.0.1:{shop.port}/checkout/{quantity}?coupon=tea"
    requests.post(url, headers=SECRETS, timeout=60).raise_for_status()


def test_mismatch_is_replayed_offline_and_fix_is_served(tmp_path):
    run_cli("keygen", "shop", cwd=tmp_path)
    (tmp_path / "serve").write_text("0")
    with run_production(tmp_path, "incorrect") as (shop, env, get_effects):
        for quantity in 1, 2, 3:
            submit_checkout(shop, quantity)
        assert get_effects() == ([450, 950, 1450], [(450,), (950,), (1450,)])

    cases = run_cli("decrypt", "--json", "--key", "shop.pem", "incorrect.log", cwd=tmp_path).stdout
    assert "hunter2" not in cases and b"hunter2".hex() not in cases
    (tmp_path / "cases.jsonl").write_text(cases)
    (tmp_path / "test_replay.py").write_text(REPLAY_TEST)
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-v"],
        cwd=tmp_path,
        env={**env, "PAYMENTS_KEY": "another", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    ).stdout
    assert "test_replay[incorrect] FAILED" in output and "test_replay[fixed] PASSED" in output, (
        output
    )
    assert "2  @.http[*].body.cents" in output

    with run_production(tmp_path, "fixed") as (shop, _, get_effects):
        for step, serve in enumerate((0, 50, 100), 1):
            (tmp_path / "serve").write_text(str(serve))
            for _ in range(10):
                submit_checkout(shop, 2)
            wait_until(lambda step=step: len(shop.get_events("comparison")) == 10 * step)
            assert get_effects() == ([950] * 10 * step, [(950,)] * 10 * step)
    report = json.loads(run_cli("report", "--json", "fixed.log", cwd=tmp_path).stdout)["flows"]
    assert [(flow["diverged"], flow["comparisons"] >= 10) for flow in report] == [(0, True)] * 2
