"""`shadowflow replay`, on a corpus that another process recorded."""

import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from support import parse_json_lines, run_cli, run_python

from shadowflow import NoopEncryptionService
from shadowflow._experiment.corpus_files import CorpusWriter, read_corpus

SHOP = """
import os, sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from flask import Flask
from shadowflow import PublicKeyEncryptionService, ShadowFlow, effects
from shadowflow.wsgi import ShadowMiddleware

print("importing shop")
options = {"encryption": PublicKeyEncryptionService(Path("shop.pub.pem")), "corpus": "corpus"}
web_flow = ShadowFlow("web", 100, **options)
price_flow = ShadowFlow("price", 100, ignore=["$.pid"], **options)
lenient_flow = ShadowFlow("lenient", 0, ignore=["$.pid"], abs_tol=900)

@dataclass
class Cart:
    quantity: int

def compute_price(cart):
    return {"cents": 435.0 * cart.quantity, "pid": os.getpid()}

def compute_wrong_price(cart):
    return compute_price(Cart(min(cart.quantity, 8)))

def query_price(cart):
    with closing(effects.database(sqlite3.connect)("prices.db")) as db:
        [cents] = db.execute("select cents from price").fetchone()
    return {"cents": cents * cart.quantity, "pid": 0}

app = Flask(__name__)
app.get("/<name>")(lambda name: name)

@effects.writes
def publish_event(name):
    pass

@app.teardown_appcontext
def publish_teardown(error):
    publish_event("teardown")

application = ShadowMiddleware(web_flow, app)
"""
RECORD = """
import sqlite3, shadowflow, shop
from werkzeug.test import Client
sqlite3.connect("prices.db").executescript("create table price as select 435.0 as cents")
shadowflow.configure(cpu_budget=None)
for quantity in range(1, 11):
    shop.price_flow.record_call(shop.compute_price, shop.Cart(quantity))
    assert shop.price_flow.wait()
Client(shop.application).get("/tea", buffered=True)
assert shop.web_flow.wait()
"""
KEY = ["--key", "shop.pem"]
PRICE = [*KEY, "--flow", "price", "--type", "shop:Cart", "--function"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "shop.py").write_text(SHOP)
    (directory / "crash.py").write_text("import os; os._exit(9)")
    (directory / "empty").mkdir()
    for name in "shop", "other":
        run_cli("keygen", name, cwd=directory)
    run_python(RECORD, cwd=directory)
    return directory


def replay_corpus(project, *args, corpus="corpus"):
    """Return the exit status, and each flow's outcome counts."""
    process = run_cli("replay", corpus, "--json", *args, cwd=project)
    assert process.returncode in (0, 1) and process.stdout, process.stderr
    flows = json.loads(process.stdout)["flows"]
    counts = [{name: count for name, count in flow["outcomes"].items() if count} for flow in flows]
    return process.returncode, counts


@pytest.mark.parametrize(("app", "jobs"), [("shop:app", 1), ("shop:application", 2)])
def test_unchanged_code_agrees_and_records_nothing(project, app, jobs):
    sizes = {path: path.stat().st_size for path in (project / "corpus").iterdir()}
    targets = ["--app", app, "--function", "shop:compute_price"]
    result = replay_corpus(project, *KEY, *targets, "--type", "shop:Cart", "--jobs", jobs)
    assert result == (0, [{"ignored": 10}, {"match": 1}])
    assert {path: path.stat().st_size for path in (project / "corpus").iterdir()} == sizes


def test_flow_with_normalize_needs_rules(project, tmp_path):
    [record, *_] = read_corpus(project / "corpus", [project / "shop.pem"], pytest.fail)
    CorpusWriter(tmp_path, NoopEncryptionService(), 2**20).write(record | {"has_normalize": True})
    process = run_cli("replay", tmp_path, "--app", "shop:app", cwd=project)
    assert (process.returncode, "--rules" in process.stderr) == (2, True)


@pytest.mark.parametrize(("rate", "status"), [(0, 1), (0.19, 1), (0.2, 0)])
def test_exit_status_follows_fail_above(project, rate, status):
    result = replay_corpus(project, *PRICE, "shop:compute_wrong_price", "--fail-above", rate)
    assert result == (status, [{"ignored": 8, "mismatch": 2}])


def test_values_are_only_in_encrypted_log(project, tmp_path):
    page, log = tmp_path / "report.html", tmp_path / "replay.log"
    args = [*PRICE, "shop:compute_wrong_price", "--html", page, "--log", log]
    process = run_cli("replay", "corpus", *args, cwd=project)
    assert "price: diff rate 20.00% is above 0.00%" in process.stderr
    assert "$.cents" in process.stdout and "$.cents" in page.read_text()
    assert not any(" 3915" in text for text in (process.stdout, process.stderr, log.read_text()))
    cases = parse_json_lines(run_cli("decrypt", "--json", *KEY, log, cwd=project).stdout)
    assert [case["differences"][0]["current"] for case in cases] == ["3915.0", "4350.0"]
    assert "diff rate  20.00%" in run_cli("report", log).stdout


def test_shards_partition_the_corpus(project):
    args = [*PRICE, "shop:compute_wrong_price", "--shard"]
    counts = [replay_corpus(project, *args, f"{number}/3")[1][0] for number in (1, 2, 3)]
    assert sum(count["ignored"] for count in counts) == 8
    assert sorted(count.get("mismatch", 0) for count in counts) == [0, 1, 1]


def test_rules_replace_stored_rules(project):
    args = [*PRICE, "shop:compute_wrong_price", "--rules", "shop:lenient_flow"]
    assert replay_corpus(project, *args) == (0, [{"ignored": 10}])


def test_missing_read_needs_live_reads(project):
    args = [*PRICE, "shop:query_price"]
    assert replay_corpus(project, *args) == (1, [{"uncomparable": 10}])
    assert replay_corpus(project, *args, "--live-reads") == (0, [{"ignored": 10}])


def test_unlisted_class_is_uncomparable_and_not_imported(project):
    args = [*KEY, "--flow", "price", "--function", "builtins:repr"]
    process = run_cli("replay", "corpus", *args, cwd=project)
    assert process.returncode == 1
    assert all(text in process.stdout for text in ("10 uncomparable", "shop.Cart", "--type"))
    assert "importing shop" not in process.stdout + process.stderr


def test_record_cannot_set_other_options(project, tmp_path):
    record = next(read_corpus(project / "corpus", [project / "shop.pem"], pytest.fail))
    CorpusWriter(tmp_path, NoopEncryptionService(), 2**20).write(record | {"rules": {"allow": []}})
    process = run_cli("replay", tmp_path, "--app", "shop:app", cwd=project)
    assert process.returncode == 2
    assert "unknown rule 'allow'" in process.stderr


def test_truncated_case_is_reported_and_skipped(project, tmp_path):
    shutil.copytree(project / "corpus", tmp_path, dirs_exist_ok=True)
    path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-20])
    process = run_cli("replay", tmp_path, *PRICE, "shop:compute_price", cwd=project)
    assert process.returncode == 0
    assert "9 ignored" in process.stdout
    assert f"{path}, line 11: skipped a case that is truncated" in process.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("corpus --key shop.pem", "give --app"),
        ("corpus --key other.pem --app shop:app", "no key was given with the fingerprint"),
        ("corpus --app shop:app", "no key was given"),
        ("empty --app shop:app", "empty is empty"),
        ("missing --app shop:app", "missing is not a directory"),
        ("corpus --key shop.pem --app missing:app", "--app missing:app: ModuleNotFoundError"),
        ("corpus --key shop.pem --app shop:missing --jobs 2", "--app shop:missing: AttributeError"),
        ("corpus --key shop.pem --app shop", "expected a WSGI application, got module"),
        ("corpus --key shop.pem --app crash:app --jobs 2", "crashed"),
        ("corpus --key shop.pem --app shop:app --type shop:Cart", "give --function"),
        ("corpus --key shop.pem --function shop:app --flow web", "give --app"),
        ("corpus --key shop.pem --app shop:app --flow missing", "no comparisons"),
        ("corpus --key shop.pem --app shop:app --log shop.pem", "would overwrite"),
        ("corpus --app shop:app --log replay.log", "--log needs --key"),
        ("corpus --app shop:app --shard 0/2", "--shard"),
        ("corpus --app shop:app --jobs 0", "--jobs"),
        ("corpus --app shop:app --fail-above nan", "--fail-above"),
    ],
)
def test_error_exits_with_2_and_names_cause(project, command, message):
    process = run_cli("replay", *command.split(), cwd=project)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr


def test_progress_is_shown_on_terminal(project):
    command = [sys.executable, "-m", "shadowflow", "replay", "corpus", *PRICE, "shop:compute_price"]
    reader, writer = pty.openpty()
    env, output = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=writer, cwd=project, env=env
    ) as process:
        os.close(writer)
        with open(reader, "rb", buffering=0) as terminal, suppress(OSError):  # EIO at the end
            while chunk := terminal.read(4096):
                output += chunk
        assert b"10 ignored" in process.stdout.read()
    assert b"Replaying" in output and b"100%" in output
