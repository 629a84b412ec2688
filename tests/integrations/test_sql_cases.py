"""Offline replay of a logged SQL call, and recording together with gevent and Sentry."""

import socket

import pytest
from support import run_python

PROGRAM = """
import json, sys, django, pymysql, sqlalchemy, psycopg
from django.conf import settings
pymysql.install_as_MySQLdb()
mode, framework, file, url = *sys.argv[1:4], sqlalchemy.make_url(sys.argv[4])
if mode == "replay":
    url = url.set(port=int(sys.argv[5]))
settings.configure(DATABASES={"default": {
    "ENGINE": f"django.db.backends.{url.get_backend_name()}", "NAME": url.database,
    "USER": url.username, "HOST": url.host, "PORT": url.port,
}})
django.setup()
from django.db import models, transaction
from sqlalchemy import orm
from shadowflow import NoopEncryptionService, ShadowFlow, effects, testing

class Coin(models.Model):
    worth = models.DecimalField(max_digits=5, decimal_places=2)
    class Meta:
        app_label, db_table = "case", "case_coin"

class Row(orm.declarative_base()):
    __tablename__ = "case_coin"
    id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)
    worth = sqlalchemy.Column(sqlalchemy.Numeric(5, 2))

engine = sqlalchemy.create_engine(url)
connect = effects.database((pymysql if "mysql" in url.drivername else psycopg).connect)

@transaction.atomic
def run_with_django(increment):
    return Coin.objects.create(worth=Coin.objects.last().worth + increment).id

def run_with_sqlalchemy(increment):
    with orm.Session(engine) as session, session.begin():
        session.add(row := Row(worth=session.get(Row, 1).worth + increment))
        session.flush()
        return row.id

def run_with_driver(increment):
    name = {"database" if "mysql" in url.drivername else "dbname": url.database}
    with connect(host=url.host, port=url.port, user=url.username, **name) as connection:
        cursor = connection.cursor()
        cursor.execute("select worth from case_coin where id = 1")
        worth = cursor.fetchone()[0] + increment
        cursor.execute("insert into case_coin (worth) values (%s)", [worth])
        connection.commit()
        return cursor.rowcount

correct = globals()[f"run_with_{framework}"]
incorrect = lambda increment: correct(increment + 1)
if mode == "record":
    import base64, structlog
    Row.metadata.drop_all(engine), Row.metadata.create_all(engine), Coin.objects.create(worth=1)
    flow = ShadowFlow("f", 100, encryption=NoopEncryptionService(), capture_inputs=True)
    with structlog.testing.capture_logs() as lines:
        flow.compare(correct, incorrect, 5)
        assert flow.wait()
    open(file, "wb").write(base64.b64decode(lines[-1]["encrypted_values"]))
else:
    cases, flow = testing.load_cases(file), ShadowFlow("f", 0)
    [match] = testing.run_suite(flow, correct, correct, cases)
    [mismatch] = testing.run_suite(flow, correct, incorrect, cases)
    assert match.outcome == "match", match
    paths = [difference.path for difference in mismatch.differences]
    assert paths == ["@.sql.case_coin[0].values.worth"], mismatch
"""


@pytest.mark.parametrize(
    ("framework", "server"),
    [
        ("django", "postgresql"),
        ("django", "mariadb"),
        ("sqlalchemy", "mariadb"),
        ("driver", "postgresql"),
    ],
)
def test_case_replays_without_a_server(request, tmp_path, framework, server):
    arguments = framework, tmp_path / "cases.jsonl", request.getfixturevalue(f"{server}_url")
    run_python(PROGRAM, "record", *arguments)
    with socket.socket() as closed_port:  # bound but not listening, so connections fail
        closed_port.bind(("127.0.0.1", 0))
        run_python(PROGRAM, "replay", *arguments, closed_port.getsockname()[1])


def test_recording_with_gevent_and_sentry(postgresql_url):
    """Sentry sees each live query once, and greenlets do not share recordings."""
    source = """
        from gevent import monkey; monkey.patch_all()
        import sys, django, gevent, sentry_sdk, sqlalchemy
        from django.conf import settings
        url = sqlalchemy.make_url(sys.argv[1])
        settings.configure(DATABASES={"default": {
            "ENGINE": "django.db.backends.postgresql", "NAME": url.database,
            "USER": url.username, "HOST": url.host, "PORT": url.port,
        }})
        django.setup()
        from django.db import connection
        from shadowflow import ShadowFlow, configure, in_shadow
        configure(cpu_budget=None)
        flow, queries = ShadowFlow("f", 100, max_concurrent=4), []

        class NullTransport(sentry_sdk.Transport):
            def capture_envelope(self, envelope): pass

        def collect_query(crumb, _hint):
            if crumb.get("category") == "query" and not in_shadow():
                queries.append(crumb["message"])

        dsn = "http://key@127.0.0.1/1"
        sentry_sdk.init(dsn, transport=NullTransport, before_breadcrumb=collect_query)

        def run_query(n):
            with connection.cursor() as cursor:
                cursor.execute("select %s, random() from pg_sleep(0.02)", [n])
                return cursor.fetchone()

        calls = [gevent.spawn(flow.compare, run_query, run_query, n) for n in range(4)]
        assert [call.get()[0] for call in calls] == [0, 1, 2, 3]
        assert flow.wait() and flow.stats.match == 4, flow.stats
        assert len([query for query in queries if query != "connect"]) == 4, queries
    """
    run_python(source, postgresql_url)
