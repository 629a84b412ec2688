"""With `-X lazy_imports=all`, a sampled call matches itself and has its side effect once."""

import json
import sqlite3
import textwrap
from contextlib import closing

import pytest
from loopback import run_http_server
from support import parse_json_lines, run_cli, run_python

LAZY_IMPORTS = {"PYTHON_LAZY_IMPORTS": "all"}  # equivalent to the -X option
SETUP = """
import sys
from shadowflow import ShadowFlow, configure, effects

assert sys.get_lazy_imports() == "all"
configure(cpu_budget=None)
flow = ShadowFlow("lazy", 100, timeout=60)
"""


def assert_single_match(source, *args, cwd):
    """Run `source` with lazy imports, and check that it logs exactly one event, a match."""
    program = f"{SETUP}{textwrap.dedent(source)}\nassert flow.wait(60)"
    log = run_python(program, *args, env={**LAZY_IMPORTS, "no_proxy": "*"}, cwd=cwd).stderr
    assert [event.get("outcome") for event in parse_json_lines(log)] == ["match"], log


@pytest.fixture
def get_totals(tmp_path):
    """Create `shop.db`, and return a function that reads its `sale` table."""
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("create table sale (id integer primary key, total integer)")
        yield lambda: [total for (total,) in connection.execute("select total from sale")]


def test_file_access(tmp_path):
    source = """
        @effects.writes
        def append_line(text):
            with open("output.txt", "a") as file:
                print(text, file=file)

        def copy_line():
            with open("input.txt") as file:
                append_line(file.read())

        flow.compare(copy_line, copy_line)
    """
    (tmp_path / "input.txt").write_text("tea")
    assert_single_match(source, cwd=tmp_path)
    assert (tmp_path / "output.txt").read_text() == "tea\n"


def test_sqlite_connection(tmp_path, get_totals):
    source = """
        import sqlite3
        from contextlib import closing

        connect = effects.database(sqlite3.connect)

        def create_sale(total):
            with closing(connect("shop.db")) as connection, connection:
                connection.execute("insert into sale (total) values (?)", [total])
                return connection.execute("select count(*) from sale").fetchone()

        assert flow.compare(create_sale, create_sale, 7) == (1,)
    """
    assert_single_match(source, cwd=tmp_path)
    assert get_totals() == [7]


def test_flask_view_with_sqlalchemy_and_requests(tmp_path, get_totals):
    source = """
        import flask, requests, sqlalchemy

        # SQLAlchemy registers its events on import, and `create_engine` fails if those are lazy.
        sys.set_lazy_imports_filter(lambda importer, *_: not importer.startswith("sqlalchemy"))

        app = flask.Flask(__name__)
        engine = sqlalchemy.create_engine("sqlite:///shop.db")

        def create_sale():
            sale = flask.request.json
            receipt = requests.post(sys.argv[1], json=sale, timeout=60).json()
            insert = sqlalchemy.text("insert into sale (total) values (:total)")
            with engine.begin() as connection:
                connection.execute(insert, sale)
            return receipt

        app.post("/sales")(flow.shadow(create_sale)(create_sale))
        assert app.test_client().post("/sales", json={"total": 7}).json == {"number": 1}
    """
    with run_http_server() as server:
        assert_single_match(source, server.url, cwd=tmp_path)
    assert (len(server.received), get_totals()) == (1, [7])


def test_django_view(tmp_path, get_totals):
    source = """
        import django
        from django.conf import settings
        from django.db import models
        from django.http import JsonResponse
        from django.test import Client
        from django.urls import path

        settings.configure(
            ROOT_URLCONF=__name__,
            ALLOWED_HOSTS=["testserver"],
            DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
        )
        django.setup()

        class Sale(models.Model):
            total = models.IntegerField()

            class Meta:
                app_label, db_table = "shop", "sale"

        def create_sale(request):
            return JsonResponse({"id": Sale.objects.create(total=int(request.POST["total"])).pk})

        urlpatterns = [path("sales", flow.shadow(create_sale)(create_sale))]
        assert Client().post("/sales", {"total": 7}).json() == {"id": 1}
    """
    assert_single_match(source, cwd=tmp_path)
    assert get_totals() == [7]


def test_report_command(tmp_path):
    log = run_python(f"{SETUP}flow.compare(int, str); flow.wait(60)", env=LAZY_IMPORTS).stderr
    (tmp_path / "shop.log").write_text(log)
    process = run_cli("report", "--html", "report.html", "shop.log", env=LAZY_IMPORTS, cwd=tmp_path)
    assert (process.returncode, process.stderr) == (0, "")
    assert "diff rate  100.00%" in process.stdout
    process = run_cli("report", "--json", "shop.log", env=LAZY_IMPORTS, cwd=tmp_path)
    assert [flow["diverged"] for flow in json.loads(process.stdout)["flows"]] == [1]
