"""Random programs of SQL, HTTP and Redis, run on real servers and checked against a model."""

import json
import random
from collections import defaultdict
from types import SimpleNamespace

import httpx
import pytest
import redis
import requests
import sqlalchemy
from loopback import run_http_server

KEYS = "a", "b"
STORES = "left_rows", "right_rows", "redis", "http"


def generate_step(generator, stores=STORES):
    """A step's value is a number, or the sum of all that the program has read."""
    verb = generator.choice(["read", "read", "set", "add", "delete"])
    return verb, generator.choice(stores), generator.choice(KEYS), generator.choice([1, 2, "sum"])


def generate_program(generator):
    """Half of them use a single store, where the order of reads and writes matters most."""
    stores = generator.choice([STORES, [generator.choice(STORES)]])
    return [generate_step(generator, stores) for _ in range(generator.randint(1, 7))]


def mutate_program(program, generator):
    steps, index = list(program), generator.randrange(len(program))
    mutation = generator.choice(["none", "move", "move", "drop", "insert", "repeat", "value"])
    if mutation == "move":
        steps.insert(generator.randrange(len(program)), steps.pop(index))
    elif mutation == "drop":
        del steps[index]
    elif mutation in ("insert", "repeat"):
        steps.insert(index, generate_step(generator) if mutation == "insert" else steps[index])
    elif mutation == "value":
        steps[index] = (*steps[index][:3], generator.choice([1, 2, "sum"]))
    return steps


def run_program(program, execute_step):
    total = 0
    for verb, store, key, value in program:
        response = execute_step(verb, store, key, total if value == "sum" else value)
        total += response if verb == "read" else 0
    return total


class Model:
    """What a program would return and write if it ran alone."""

    def __init__(self, program):
        self.values = {(store, key): 10 + n for store in STORES for n, key in enumerate(KEYS)}
        self.writes = defaultdict(list)
        self.result = run_program(program, self.execute_step)

    def execute_step(self, verb, store, key, value):
        if verb == "read":
            return self.values.get((store, key), 0)
        self.writes[store].append((verb, key, None if verb == "delete" else value))
        if verb == "delete":
            self.values.pop((store, key), None)
        elif (store, key) in self.values or not store.endswith("_rows"):
            previous = self.values.get((store, key), 0) if verb == "add" else 0
            self.values[store, key] = previous + value
        return None


SQL = {
    "read": "select n from {} where name = :key",
    "set": "update {} set n = :value where name = :key",
    "add": "update {} set n = n + :value where name = :key",
    "delete": "delete from {} where name = :key",
}
METHODS = {"read": "GET", "set": "PUT", "add": "POST", "delete": "DELETE"}


def create_step_executor(backends, client):
    def execute_step(verb, store, key, value):
        if store == "http":
            body = value if verb in ("set", "add") else None
            return client.request(METHODS[verb], f"{backends.http.url}/{key}", json=body).json()
        if store != "redis":
            with backends.engine.begin() as connection:
                statement = sqlalchemy.text(SQL[verb].format(store))
                result = connection.execute(statement, {"key": key, "value": value})
                return verb == "read" and (result.scalar() or 0)
        if verb in ("set", "add"):
            return (backends.redis.set if verb == "set" else backends.redis.incrby)(key, value)
        return int(backends.redis.get(key) or 0) if verb == "read" else backends.redis.delete(key)

    return execute_step


def install_store_handler(server):
    """Make the HTTP server a key-value store, backed by `server.model`."""
    verbs = {method: verb for verb, method in METHODS.items()}

    def handle_request(handler):
        value = json.loads(handler._read_body() or "null")
        result = server.model.execute_step(verbs[handler.command], "http", handler.path[1:], value)
        body = json.dumps(result).encode()
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

    methods = {f"do_{method}": handle_request for method in verbs}
    server.RequestHandlerClass = type("StoreHandler", (server.RequestHandlerClass,), methods)


@pytest.fixture
def backends(postgresql_url, redis_url, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    engine = sqlalchemy.create_engine(postgresql_url)
    with engine.begin() as connection:
        for table in STORES[:2]:
            connection.exec_driver_sql(f"create table {table} (name text, n bigint)")
    with run_http_server() as http, redis.Redis.from_url(redis_url) as store:
        install_store_handler(http)
        yield SimpleNamespace(engine=engine, http=http, redis=store)
    with engine.begin() as connection:
        connection.exec_driver_sql("drop table left_rows, right_rows")
    engine.dispose()


def reset_backends(backends):
    backends.http.model = Model([])
    backends.redis.mset({"a": 10, "b": 11})
    with backends.engine.begin() as connection:
        for table in STORES[:2]:
            connection.exec_driver_sql(f"delete from {table}")
            connection.exec_driver_sql(f"insert into {table} values ('a', 10), ('b', 11)")


def read_backends(backends):
    values = {
        location: n for location, n in backends.http.model.values.items() if location[0] == "http"
    }
    values |= {("redis", key): int(n) for key in KEYS if (n := backends.redis.get(key))}
    with backends.engine.connect() as connection:
        for table in STORES[:2]:
            rows = connection.exec_driver_sql(f"select name, n from {table}")
            values |= {(table, name): n for name, n in rows}
    return values


def test_only_current_writes_and_every_match_is_true(create_flow, backends):
    generator, outcomes = random.Random(12), []
    with requests.Session() as session, httpx.Client() as client:
        execute_current, execute_candidate = (
            create_step_executor(backends, session),
            create_step_executor(backends, client),
        )
        for _ in range(250):
            program = generate_program(generator)
            rewrite = mutate_program(program, generator)
            current_model, candidate_model = Model(program), Model(rewrite)
            reset_backends(backends)
            flow = create_flow(share=[SimpleNamespace])
            result = flow.compare(
                lambda steps, _: run_program(steps, execute_current),
                lambda _, steps: run_program(steps, execute_candidate),
                program,
                rewrite,
            )
            line = flow.line
            context = program, rewrite, line
            assert (result, read_backends(backends)) == (
                current_model.result,
                current_model.values,
            ), context
            assert backends.http.model.writes["http"] == current_model.writes.get("http", []), (
                context
            )
            is_equivalent = (current_model.result, current_model.writes) == (
                candidate_model.result,
                candidate_model.writes,
            )
            if line["outcome"] in ("match", "ignored"):
                assert is_equivalent, context
            else:
                # An equivalent rewrite diverges only by an unrecorded read, named in `reason`.
                assert not is_equivalent or "made a read" in line["reason"], context
                assert program != rewrite, context
            outcomes.append(line["outcome"])
    assert min(outcomes.count("match"), outcomes.count("mismatch")) > 50
