"""A shadow receives a copy, a new lock, the original where that is safe, or a placeholder."""

import contextvars
import csv
import dataclasses
import decimal
import functools
import gc
import io
import logging
import queue
import smtplib
import sqlite3
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from decimal import Decimal

import boto3
import celery
import flask
import httpx
import psycopg
import pytest
import redis
import requests
import structlog
import urllib3
import wrapt
from support import run_python

from shadowflow import register_type
from shadowflow._values.copy.copier import Copier
from shadowflow._values.copy.placeholder import Placeholder
from shadowflow.testing import capture

request_state = threading.local()
settings = contextvars.ContextVar("settings")
variable_with_default = contextvars.ContextVar("variable_with_default", default={"rate": 1})  # noqa: B039


@wrapt.decorator
def trace_calls(function, _instance, args, kwargs):
    return function(*args, **kwargs)


class Account:
    def __init__(self, **parts):
        self.balance, self.lock = 100, threading.Lock()
        vars(self).update(parts)

    def debit(self, amount=10):
        with self.lock:
            self.balance -= amount
        return self.balance

    __call__ = debit
    traced_debit = trace_calls(debit)


def count_calls(function):
    calls = []

    @functools.wraps(function)
    def wrapper(*args):
        calls.append(args)
        return function(*args)

    return wrapper


@count_calls
@count_calls
def get_default_list(seen=[]):  # noqa: B006
    return seen


def create_nested_closure(account):
    def debit_account():
        return account.debit()

    def call_recursively(depth=2):
        return call_recursively(depth - 1) if depth else debit_account()

    return call_recursively


@pytest.mark.parametrize(
    "bind",
    [
        lambda account: account,
        lambda account: account.debit,
        lambda account: lambda: account.debit(),
        lambda account: lambda target=account: target.debit(),
        lambda account: lambda *, target=account: target.debit(),
        lambda account: functools.partial(Account.debit, account),
        lambda account: functools.partial(lambda target: target.debit(), target=account),
        lambda account: functools.partial(lambda call: call(), lambda: account.debit()),
        lambda account: functools.lru_cache(account.debit),
        lambda account: functools.wraps(get_default_list)(lambda: account.debit()),
        lambda account: count_calls(account.debit),
        lambda account: functools.partial(Account.debit, weakref.proxy(account)),
        lambda account: functools.partial(lambda ref: ref().debit(), weakref.ref(account)),
        lambda account: functools.partial(lambda ref: ref()(), weakref.WeakMethod(account.debit)),
        lambda account: functools.partial(lambda a: [*a][0](), weakref.WeakSet([account])),  # noqa: RUF015
        lambda account: functools.partial(
            lambda a: a[1](), weakref.WeakValueDictionary({1: account})
        ),
        lambda account: functools.partial(lambda get: get(1)(), {1: account}.get),
        lambda account: trace_calls(account.debit),
        lambda account: account.traced_debit,
        create_nested_closure,
    ],
)
def test_account_is_debited_once_through_any_callable(create_flow, bind):
    flow, account = create_flow(), Account()
    assert flow.compare(account.debit, bind(account)) == 90
    assert (flow.outcomes, account.balance) == (["match"], 90)


def test_closures_share_a_copied_cell(create_flow):
    flow, total = create_flow(), 0

    def increment_total():
        nonlocal total
        total += 1

    def increment_twice():
        increment_total()
        increment_total()
        return total

    assert flow.compare(increment_twice, increment_twice) == 2
    assert (flow.outcomes, total) == (["match"], 2)


def test_incorrect_candidate_cannot_match_through_cache_on_self(create_flow):
    def get_price(self, cents):
        with self.lock:
            return self.cache.setdefault("tea", cents)

    flow, shop = create_flow(), Account(cache={}, http=requests.Session())
    flow.compare(functools.partial(get_price, shop, 3), functools.partial(get_price, shop, 300))
    assert (flow.outcomes, shop.cache) == (["mismatch"], {"tea": 3})


class Pricing:
    def get_price(self, cents):
        return vars(self).setdefault("cached", cents)


class Unset:
    pass


PRICING, UNSET = Pricing(), Unset()


def test_module_service_is_copied_and_sentinel_is_shared(create_flow):
    flow = create_flow()
    flow.compare(lambda argument: argument is UNSET, lambda argument: argument is UNSET, UNSET)
    assert flow.wait()
    flow.compare(functools.partial(PRICING.get_price, 3), functools.partial(PRICING.get_price, 300))
    assert flow.outcomes == ["match", "mismatch"]


def test_acquired_locks_are_copied_released():
    locks = [threading.Lock(), threading.RLock(), threading.Condition()]
    locks += threading.Semaphore(), threading.BoundedSemaphore()
    owner_thread = threading.Thread(target=lambda: [lock.acquire() for lock in locks])
    owner_thread.start()
    owner_thread.join()
    assert [copy.acquire(blocking=False) for copy in Copier().copy(locks)] == [True] * 5
    assert not any(lock.acquire(blocking=False) for lock in locks)


def test_shared_classes_keep_identity(create_flow):
    app = celery.Celery(set_as_current=False)
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "us-east-1"}
    shared = [
        *(
            Account,
            threading,
            get_default_list,
            get_default_list.__wrapped__,
            Account.debit,
            len,
            settings,
        ),
        *(object(), dataclasses.MISSING, threading.Event(), ThreadPoolExecutor(), create_flow()),
        *(logging.getLogger("a"), structlog.get_logger(), structlog.get_logger().bind(a=1)),
        *(flask.Flask("a"), app, app.task(name="a")(create_nested_closure), httpx.Client()),
        *(urllib3.PoolManager(), redis.Redis(), redis.ConnectionPool()),
        boto3.client("s3", endpoint_url="http://127.0.0.1", **keys),
    ]
    copy = Copier().copy(Account(parts=shared))
    assert [a for a, b in zip(shared, copy.parts, strict=True) if a is not b] == []


def test_stateful_clients_are_copied():
    session, pipeline, mail = (
        requests.Session(),
        redis.Redis().pipeline(),
        smtplib.SMTP(local_hostname="a"),
    )
    session.cookies["id"] = "1"
    pipeline.get("a")
    copies = Copier().copy([session, pipeline, mail])
    copies[0].headers["X"] = copies[0].cookies["id"] = "2"
    copies[1].get("b")
    copies[2].esmtp_features["size"] = "1"
    assert ("X" in session.headers, session.cookies["id"]) == (False, "1")
    assert copies[0].adapters["http://"] is session.adapters["http://"]
    assert (len(pipeline), len(copies[1]), mail.esmtp_features) == (1, 2, {})


@pytest.mark.parametrize("get_shared", [lambda account: Account, lambda account: account])
def test_share_accepts_classes_and_objects_and_applies_to_normalize(create_flow, get_shared):
    account = Account()
    flow = create_flow(share=[get_shared(account)], normalize=lambda result: result[0] is account)
    flow.compare(lambda: [True], lambda: [account.debit() and account])
    flow.compare(lambda: [account], lambda: [account])
    assert (sorted(flow.outcomes), account.balance) == (["match", "mismatch"], 90)


def test_share_accepts_a_bound_method(create_flow):
    seen = []
    flow = create_flow(share=[seen.append])
    flow.compare(lambda _: None, seen.append, 1)
    assert (flow.wait(), seen) == (True, [1])


class Finalized:
    size = 1

    def __del__(self):
        pass


RESOURCES = [
    (lambda: (n for n in [1]), "generator", next),
    (lambda: iter([1]), "list_iterator", list),
    (lambda: io.TextIOWrapper(io.BytesIO(b"a")), "TextIOWrapper", lambda file: file.read()),
    (queue.Queue, "Queue", lambda jobs: jobs.put(1)),
    (queue.SimpleQueue, "SimpleQueue", lambda jobs: f"{jobs}"),
    (Future, "Future", lambda future: future.process()),
    (Finalized, "Finalized", lambda target: setattr(target, "size", 2)),
]


@pytest.mark.parametrize(("create_resource", "name", "use"), RESOURCES)
def test_placeholder_is_uncomparable_only_if_used(create_flow, create_resource, name, use):
    def use_resource(account):
        with suppress(BaseException):
            use(account.parts["jane.doe@example.com"])
        return True

    def inspect_resource(account):
        [part] = account.parts.values()
        return bool(part and part is not None and isinstance(part, cls) and part in {part})

    flow, account = create_flow(), Account(parts={"jane.doe@example.com": create_resource()})
    cls = type(account.parts["jane.doe@example.com"])
    flow.compare(inspect_resource, inspect_resource, account)
    assert flow.outcomes == ["match"]
    flow.compare(inspect_resource, use_resource, account)
    line = flow.get_events("comparison")[1]
    assert line["outcome"] == "uncomparable"
    assert f"{name} in Account" in line["reason"]
    assert "share=[...]" in line["reason"]
    assert line["reason"].endswith("was used at $.args[0].parts.*")


def test_application_error_with_the_word_placeholder_is_not_a_use(create_flow):
    def raise_error(_jobs):
        raise ValueError("Placeholder image is missing")

    flow = create_flow()
    flow.compare(lambda _jobs: 1, raise_error, queue.Queue())
    assert flow.outcomes == ["error"]


def test_copier_subclass_can_override_create_placeholder():
    class OmittingCopier(Copier):
        def create_placeholder(self, value):
            return None

    assert OmittingCopier().copy([queue.Queue(), iter("ab")]) == [None, None]


def test_reason_names_the_applications_attribute(create_flow):
    flow, account = create_flow(), Account(reader=csv.DictReader(["a", "1"]))
    flow.compare(lambda: 1, lambda: next(account.reader))
    assert "DictReader in Account" in flow.line["reason"]
    assert flow.line["reason"].endswith(".reader")


def test_placeholder_rejected_by_c_code_is_uncomparable(create_flow):
    flow = create_flow()
    with closing(sqlite3.connect(":memory:")) as connection:
        flow.compare(lambda _: 1, sqlite3.Cursor, connection)
    assert (flow.line["outcome"], flow.line["reason"][:21]) == (
        "uncomparable",
        "arguments: Connection",
    )


def test_placeholder_in_result_is_uncomparable(create_flow):
    class Handle(Finalized):
        pass

    register_type(Handle, lambda handle: 1)
    flow = create_flow()
    flow.compare(lambda handle: [handle], lambda handle: [handle], Handle())
    assert flow.line["outcome"] == "uncomparable"
    assert "Handle, which cannot be copied" in flow.line["reason"]


def test_normalize_cannot_consume_callers_iterator(create_flow):
    def read_rows(account):
        with suppress(Exception):
            return list(account.rows)
        return []

    flow = create_flow(normalize=read_rows)
    result = flow.compare(lambda: Account(rows=iter([1])), lambda: Account(rows=[]))
    assert (flow.line["outcome"], list(result.rows)) == ("uncomparable", [1])
    assert "list_iterator in Account" in flow.line["reason"]


def test_invalid_sql_in_candidate_keeps_live_transaction(create_flow, postgresql_url):
    def insert_row(connection):
        connection.execute("INSERT INTO saved VALUES (1)")

    flow, url = create_flow(), postgresql_url.replace("+psycopg", "")
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TEMP TABLE saved (n int)")
        flow.compare(insert_row, lambda target: target.execute("SELEC 1"), connection)
        assert flow.line["outcome"] == "uncomparable"
        assert flow.line["reason"].startswith("arguments: Connection, which cannot be copied")
        connection.commit()
        assert connection.execute("SELECT n FROM saved").fetchall() == [(1,)]


def test_shadow_does_not_keep_callers_resource_alive(create_flow, tmp_path):
    flow, path = create_flow(), tmp_path / "report"
    gc.disable()
    try:
        flow.compare(lambda file: file.write("a"), flow.hang, path.open("w"))
        assert path.read_text() == "a"
    finally:
        gc.enable()


def test_register_type_adds_copy_and_keeps_to_data(create_flow):
    class Store(sqlite3.Connection):
        pass

    def copy_store(store):
        copy = Store(":memory:", check_same_thread=False)
        store.backup(copy)
        return copy

    def increment_version(store):
        store.execute(f"PRAGMA user_version = {get_version(store) + 1}")
        return store

    def get_version(store):
        return store.execute("PRAGMA user_version").fetchone()[0]

    register_type(Store, get_version)
    register_type(Store, copy=copy_store)
    flow = create_flow()
    with closing(Store(":memory:")) as store:
        flow.compare(increment_version, increment_version, store)
        assert (flow.outcomes, get_version(store)) == (["match"], 1)
    with pytest.raises(TypeError, match="copy="):
        register_type(Store)


def run_in_new_context(test):
    return functools.wraps(test)(lambda **fixtures: contextvars.Context().run(test, **fixtures))


@run_in_new_context
def test_decimal_context_and_context_variables_are_copied(create_flow):
    def get_price():
        settings.get()["calls"] += 1
        total = (Decimal("19.995") * variable_with_default.get()["rate"]).quantize(Decimal("0.01"))
        return total, settings.get()["calls"]

    def mutate_context():
        decimal.getcontext().rounding = decimal.ROUND_DOWN
        settings.get()["calls"] = variable_with_default.get()["rate"] = 7

    flow = create_flow()
    settings.set({"calls": 0})
    for candidate in mutate_context, get_price, mutate_context:
        flow.compare(get_price, candidate)
        assert flow.wait()
    assert (flow.outcomes, get_price()) == (
        ["mismatch", "match", "mismatch"],
        (Decimal("20.00"), 4),
    )


@run_in_new_context
def test_variable_set_by_current_is_hidden_from_candidate(create_flow):
    def is_first_visit():
        before = settings.get(None)
        settings.set({})
        return before is None

    flow = create_flow()
    flow.compare(is_first_visit, is_first_visit)
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("is_attribute", [False, True])
def test_thread_local_data_is_propagated_and_cleared(create_flow, inline, is_attribute):
    account = Account(local=threading.local() if is_attribute else None)

    def visit():
        local = account.local or request_state
        seen = dict(vars(local)), [*local.tenant["visits"]]
        local.tenant["visits"].append(1)
        return sorted(seen[0].keys() - {"connection"}), seen[1]

    def visit_and_mutate():
        result = visit()
        local = account.local or request_state
        local.leaked = True
        return None if hasattr(local, "connection") else result

    flow, local = create_flow(max_concurrent=1), account.local or request_state
    local.tenant, local.connection = {"visits": []}, iter([])
    try:
        with capture(flow) if inline else nullcontext():
            for _ in range(3):
                flow.compare(visit, visit_and_mutate)
                assert flow.wait()
        assert flow.outcomes == ["match"] * 3
        assert (sorted(vars(local)), local.tenant) == (
            ["connection", "tenant"],
            {"visits": [1] * 3},
        )
    finally:
        vars(local).clear()


def test_django_multitenant_tenant_is_propagated():
    run_python("""
        import django.conf, shadowflow
        django.conf.settings.configure()
        django.setup()
        from django_multitenant.utils import get_current_tenant, set_current_tenant
        flow = shadowflow.ShadowFlow("f", 100)
        for tenant in [1], [2], None:
            set_current_tenant(tenant)
            assert flow.compare(get_current_tenant, get_current_tenant) == tenant
        assert flow.wait() and flow.stats.match == 3, flow.stats
    """)


def test_thread_local_created_after_first_call_is_propagated():
    run_python("""
        import threading, shadowflow
        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(int, int)
        state = threading.local()
        state.tenant = "a"
        flow.compare(lambda: state.tenant, lambda: state.tenant)
        assert flow.wait() and flow.stats.match == 2, flow.stats
    """)


def test_exception_is_copied_without_traceback_or_init():
    class DeclinedError(OSError):
        def __init__(self, *, cart):
            super().__init__(13, "declined")
            self.cart = cart

    with pytest.raises(DeclinedError) as raised:
        raise DeclinedError(cart=[1, iter([])]) from KeyError("k")
    copy = Copier().copy(raised.value)
    assert (type(copy), str(copy), copy.errno) == (DeclinedError, "[Errno 13] declined", 13)
    assert (copy.__traceback__, copy.__cause__.args, copy.cart[0]) == (None, ("k",), 1)
    assert type(copy.cart[1]) is Placeholder


def test_hung_candidates_with_large_arguments_are_dropped_under_rlimit():
    process = run_python(
        """
        import resource, threading, numpy, pandas, structlog, shadowflow
        lines, release = [], threading.Event()

        def capture_line(_logger, _level, line):
            lines.append(line)
            raise structlog.DropEvent

        shadowflow.configure(cpu_budget=None, exit_drain=0)
        flow = shadowflow.ShadowFlow("f", 100, logger=structlog.wrap_logger(None, [capture_line]))
        flow.compare(len, len, pandas.DataFrame([1]))
        flow.wait()
        with open("/proc/self/statm") as status:
            limit = int(status.read().split()[0]) * resource.getpagesize() + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for create_value in [
            lambda: pandas.DataFrame(numpy.ones((1_250_000, 10)), copy=False),
            lambda: {"rows": [1, [], 2, "x" * 10**8]},
            lambda: bytearray(10**8),
        ]:
            for _ in range(12):
                assert flow.compare(lambda _: 1, lambda target: release.wait(), create_value()) == 1
            assert flow.stats.running == 3, flow.stats
            release.set()
            flow.wait()
            release.clear()
        drops = [line for line in lines if line["event"] == "shadowflow.dropped"]
        print({line["reason"] for line in drops}, flow.stats.dropped, flow.stats.uncomparable)
        """,
        env={"MALLOC_ARENA_MAX": "1"},  # each thread's arena would take 64 MB of the limit
    )
    assert process.stdout.split() == ["{'memory'}", "27", "0"]
