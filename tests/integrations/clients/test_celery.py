import contextvars
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import celery
import pytest
from apps.django_site import close_database, use_database
from celery.app.routes import Router
from django.db import transaction
from support import ROOT, parse_json_lines, wait_until

from shadowflow import effects

EXECUTED_AMOUNTS = []


@pytest.fixture
def app(redis_client, redis_url):
    with celery.Celery(broker=redis_url, backend=redis_url, set_as_current=False, fixups=[]) as app:

        @app.task(name="charge", shared=False)
        def charge(amount, note=None):
            EXECUTED_AMOUNTS.append(amount)
            return amount * 2

        @app.task(name="total", shared=False)
        def total(amounts):
            return sum(amounts)

        @app.task(name="compare_request", bind=True, shared=False)
        def compare_request(self, flow, candidate):
            result = flow.compare(lambda task: task.request.kwargs, candidate, self)
            assert flow.wait(30)
            return result, self.request.retries

        EXECUTED_AMOUNTS.clear()
        yield app


SENDERS = {
    "delay": lambda app, number: app.tasks["charge"].delay(number, note="a"),
    "apply_async": lambda app, number: app.tasks["charge"].apply_async([number], {"note": "a"}),
    "signature": lambda app, number: app.tasks["charge"].s(note="a").delay(number),
    "send_task": lambda app, number: app.send_task("charge", args=(number,), kwargs={"note": "a"}),
}


@pytest.mark.parametrize("sender", SENDERS)
def test_task_is_sent_once_and_compared(create_flow, app, redis_client, sender):
    flow, delay, send_other = create_flow(), SENDERS["delay"], SENDERS[sender]
    flow.compare(lambda: delay(app, 5), lambda: send_other(app, 5))
    assert flow.outcomes == ["match"], flow.line
    flow = create_flow()
    flow.compare(lambda: send_other(app, 5).id, lambda: delay(app, 6).id)
    assert (flow.line["paths"], redis_client.llen("celery")) == (["@.tasks[0].args[0]"], 2)


def test_missing_or_extra_task_is_a_difference(create_flow, app, redis_client):
    def send_task():
        SENDERS["delay"](app, 5)

    for functions in (send_task, lambda: None), (lambda: None, send_task):
        flow = create_flow()
        flow.compare(*functions)
        assert (flow.line["paths"], flow.line.get("reason")) == (["@.tasks[0]"], None)
    assert redis_client.llen("celery") == 1


@pytest.mark.parametrize(("amount", "paths"), [(5, []), (6, ["@.tasks[0].args[0]"])])
def test_task_sent_on_commit(create_flow, app, redis_client, tmp_path, amount, paths):
    def create_deferred_sender(amount):
        return lambda: transaction.on_commit(lambda: SENDERS["delay"](app, amount))

    use_database(f"sqlite:///{tmp_path}/test.db")
    flow = create_flow()
    with transaction.atomic():
        flow.compare(create_deferred_sender(5), create_deferred_sender(amount))
    assert (flow.line.get("paths", []), redis_client.llen("celery")) == (paths, 1)
    close_database()


def test_waiting_for_unsent_task_stops_shadow(create_flow, app, redis_client):
    flow = create_flow()
    flow.compare(lambda: 10, lambda: SENDERS["delay"](app, 5).get())
    assert (flow.outcomes, redis_client.llen("celery")) == (["mismatch"], 0)


CANVASES = {
    "chain": (1, lambda charge, total, number: charge.s(1) | charge.si(number)),
    "group": (
        2,
        lambda charge, total, number: celery.group(charge.s(amount) for amount in (1, number)),
    ),
    "chord": (
        2,
        lambda charge, total, number: celery.chord([charge.s(1), charge.s(number)], total.s()),
    ),
    "link": (1, lambda charge, total, number: charge.s(1).set(link=charge.si(number))),
}


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("canvas", CANVASES)
def test_canvas(create_flow, app, redis_client, canvas, eager):
    app.conf.task_always_eager, (count, build_canvas) = eager, CANVASES[canvas]

    def send_task(number):
        result = build_canvas(app.tasks["charge"], app.tasks["total"], number).delay()
        return result.get() if eager else result

    for number, outcome in (2, "match"), (3, "mismatch"):
        flow = create_flow()
        flow.compare(lambda: send_task(2), lambda number=number: send_task(number))
        assert flow.outcomes == [outcome], flow.line
    assert (redis_client.llen("celery"), EXECUTED_AMOUNTS) == (
        (0, [1, 2] * 2) if eager else (2 * count, [])
    )


def test_task_state_and_result_are_replayed(create_flow, app):
    def wait_for_task(on_sent):
        result = SENDERS["delay"](app, 5)
        initial_state = result.state
        on_sent(result.id)
        return initial_state, result.get(timeout=30)

    def complete_task(task_id):
        contextvars.Context().run(app.backend.mark_as_done, task_id, 10)

    flow = create_flow()
    assert flow.compare(lambda: wait_for_task(complete_task), lambda: wait_for_task(str)) == (
        "PENDING",
        10,
    )
    assert flow.outcomes == ["match"], flow.line


def test_shadow_gets_copy_of_task_request(create_flow, app):
    def candidate(task):
        task.request.retries += 1
        return task.request.kwargs

    flow = create_flow()
    assert app.tasks["compare_request"].apply((flow, candidate)).get() == ({}, 0)
    assert flow.outcomes == ["match"], flow.line


@pytest.mark.parametrize(("delay", "drain"), [(0.2, 30), (60, 0.1)])
def test_recycled_worker_process_drains_shadows(app, redis_url, tmp_path, delay, drain):
    log_path = tmp_path / "lines"
    log_path.touch()
    options = "worker --concurrency=4 --max-tasks-per-child=1 --prefetch-multiplier=1"
    options += " --without-gossip --without-mingle --without-heartbeat"
    env = {"BROKER": redis_url, "LINES": str(log_path), "DELAY": str(delay), "DRAIN": str(drain)}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "apps")])
    command = [sys.executable, "-m", "celery", "-A", "celery_worker", *options.split()]
    results = [app.send_task("work", [number]) for number in range(6)]
    with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL) as worker:
        try:
            wait_until(lambda: all(result.ready() for result in results))
        finally:
            worker.terminate()
    assert [result.get()[0] for result in results] == list(range(6))
    logged = parse_json_lines(log_path.read_text())
    outcomes = [line["outcome"] for line in logged if "outcome" in line]
    dropped = sum(line["dropped"] for line in logged if line["event"] == "shadowflow.dropped")
    assert (outcomes, dropped) == ((["match"] * 6, 0) if delay < drain else ([], 6))


def build_eta(seconds):
    return {"eta": datetime.now(UTC) + timedelta(seconds=seconds)}


@pytest.mark.parametrize(
    ("current", "candidate", "paths"),
    [
        (lambda task: task.delay(1, "a"), lambda task: task.delay(note="a", amount=1), []),
        (
            lambda task: task.delay(1),
            lambda task: task.app.send_task("charge", kwargs={"amount": 1}),
            [],
        ),
        (lambda task: task.delay(1, "a"), lambda task: task.delay(1, note="b"), ["kwargs.note"]),
        (
            lambda task: task.delay(1),
            lambda task: task.apply_async([1], queue="celery", countdown=0),
            [],
        ),
        (lambda task: task.delay(1), lambda task: task.apply_async([1], queue="slow"), ["queue"]),
        (
            lambda task: task.s(1).set(countdown=60).delay(),
            lambda task: task.delay(1),
            ["countdown"],
        ),
        (
            lambda task: task.apply_async([1], **build_eta(30)),
            lambda task: task.apply_async([1], **build_eta(30)),
            [],
        ),
        (
            lambda task: task.apply_async([1], **build_eta(30)),
            lambda task: task.apply_async([1], **build_eta(3)),
            ["eta"],
        ),
    ],
)
def test_task_options_are_compared_after_normalization(create_flow, app, current, candidate, paths):
    flow = create_flow()
    flow.compare(current, candidate, app.tasks["charge"])
    assert flow.outcomes == ["mismatch" if paths else "match"], flow.line
    assert flow.comparisons[0].paths == tuple(f"@.tasks[0].{path}" for path in paths)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"expires": 0}, "expires"),
        ({"time_limit": 5}, "time_limit"),
        ({"serializer": "pickle"}, "serializer"),
        ({"ignore_result": True}, "ignore_result"),
        ({"exchange": "audit"}, "exchange"),
        ({"headers": {"tenant": 7}}, "headers"),
        ({"task_id": "order-7"}, "task_id"),
        ({"reply_timeout": 7}, "reply_timeout"),
        ({"serializer": "json", "ignore_result": False, "expires": None, "headers": {}}, None),
        ({"task_id": str(uuid4()), "root_id": "a", "retry": False, "add_to_parent": False}, None),
        ({"headers": {"sentry-trace": "1", "headers": {"baggage": "1"}}}, None),
    ],
)
def test_every_option_is_compared_unless_volatile(create_flow, app, options, field):
    flow = create_flow()
    flow.compare(
        lambda task: bool(task.delay(1)),
        lambda task: bool(task.apply_async([1], **options)),
        app.tasks["charge"],
    )
    assert flow.outcomes == ["mismatch" if field else "match"]
    assert flow.comparisons[0].paths == ((f"@.tasks[0].{field}",) if field else ())


def test_immutability_of_callback_is_compared(create_flow, app):
    flow = create_flow()
    flow.compare(
        lambda task: (task.s(1) | task.si(2)).delay(),
        lambda task: (task.s(1) | task.s(2)).delay(),
        app.tasks["charge"],
    )
    assert flow.line["paths"] == ["@.tasks[0].chain[0].immutable"]


def test_send_task_inherits_options_of_registered_task(create_flow, app):
    @app.task(name="report", shared=False, time_limit=5, ignore_result=True)
    def build_report():
        pass

    flow = create_flow()
    flow.compare(build_report.delay, lambda: app.send_task("report"))
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize(("suffix", "outcome"), [("", "match"), ("/3", "mismatch")])
def test_broker_is_compared(create_flow, app, redis_url, suffix, outcome):
    def send_to_broker():
        return app.send_task("charge", [1], connection=app.connection_for_write(redis_url + suffix))

    flow = create_flow()
    flow.compare(lambda: app.send_task("charge", [1]), send_to_broker)
    assert flow.outcomes == [outcome], flow.line


def test_custom_router_is_not_a_match(create_flow, app):
    router = Router([lambda *_, **_options: {"queue": "slow"}], app.amqp.queues, app=app)
    flow = create_flow()
    flow.compare(lambda: app.send_task("total"), lambda: app.send_task("total", router=router))
    assert flow.outcomes in (["mismatch"], ["uncomparable"])


def test_declared_write_may_have_the_name_of_a_task(create_flow, app):
    def send_both():
        app.send_task("charge", [1])
        effects.writes(lambda cents: None, name="charge")(1)

    flow = create_flow()
    flow.compare(send_both, send_both)
    assert flow.outcomes == ["match"]
