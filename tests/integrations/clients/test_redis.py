import contextlib
import contextvars
import gc
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial

import pytest
import redis
from databases import find_free_port
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ObservedFlow, skip_unless_ci, wait_until

from shadowflow.integrations.redis.channel import REDIS


def get_call_count(redis_client, command):
    return redis_client.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


def run_loop(client, program):
    results = []
    for name, *args in program:
        try:
            results.append(getattr(client, name)(*args))
        except redis.ResponseError:
            results.append("error")
    return results


def run_pipeline(client, program, transaction=False):
    with client.pipeline(transaction) as pipe:
        for name, *args in program:
            getattr(pipe, name)(*args)
        results = pipe.execute(raise_on_error=False)
    return ["error" if isinstance(result, Exception) else result for result in results]


def run_transaction(client, program):
    return run_pipeline(client, program, transaction=True)


RUNNERS = [run_loop, run_pipeline, run_transaction]
ORDER_PROGRAM = [("get", "stock"), ("decr", "stock"), ("get", "stock"), ("rpush", "orders", 7)]


@pytest.mark.parametrize("candidate", RUNNERS)
@pytest.mark.parametrize("current", RUNNERS)
def test_loop_matches_pipeline(create_flow, redis_client, current, candidate):
    flow = create_flow()
    redis_client.set("stock", 5)
    program = [*ORDER_PROGRAM, ("incr", "orders")]
    assert flow.compare(current, candidate, redis_client, program) == [b"5", 4, b"4", 1, "error"]
    assert flow.outcomes == ["match"], flow.line
    assert [get_call_count(redis_client, name) for name in ("get", "decrby", "rpush")] == [2, 1, 1]
    assert redis_client.info("stats")["total_connections_received"] == 0


def test_read_may_move_past_write_to_other_key(create_flow, redis_client):
    def run_sequentially():
        return [(redis_client.get(key), redis_client.set(key, "new"))[0] for key in "ab"]

    def run_batched():
        return run_pipeline(
            redis_client, [("get", "a"), ("get", "b"), *[("set", key, "new") for key in "ab"]]
        )[:2]

    flow = create_flow()
    flow.compare(run_sequentially, run_batched)
    assert (flow.outcomes, get_call_count(redis_client, "get")) == (["match"], 2)


@pytest.mark.parametrize(
    ("current", "candidate", "paths"),
    [
        (("set", "a", 1), ("set", b"a", "1"), []),
        (("set", "a", 1), ("set", "a", 2), ["@.redis[0].args[1]"]),
        (("set", "a", '{"total": 1}'), ("set", "a", '{"total":2}'), ["@.redis[0].args[1].total"]),
        (("sadd", "a", '{"total": 1}'), ("sadd", "a", '{"total":1}'), ["@.redis[0].args[1]"]),
        (("mset", {"a": 1, "b": 2}), ("mset", {"b": 2, "a": 1}), []),
        (("ping",), ("set", "a", 1), ["@.redis[0]"]),
        (("set", "a", 1), ("ping",), ["@.redis[0]"]),
    ],
)
def test_writes_are_compared(create_flow, redis_client, current, candidate, paths):
    flow = create_flow(plaintext_paths=True)
    flow.compare(
        lambda: run_loop(redis_client, [current]), lambda: run_loop(redis_client, [candidate])
    )
    assert flow.line.get("paths", []) == paths


def test_current_time_in_json_is_ignored(create_flow, redis_client):
    def publish_message():
        return redis_client.rpush("events", json.dumps({"at": datetime.now(UTC).isoformat()}))

    flow = create_flow()
    flow.compare(publish_message, publish_message)
    assert (flow.outcomes, redis_client.llen("events")) == (["ignored"], 1)


@pytest.mark.parametrize(
    "command",
    [
        ("flushall",),
        ("blpop", "list", 0),
        ("eval", "return redis.call('del', 'list')", 0),
        ("xread", {"stream": "$"}, None, 0),
        ("execute_command", "del", "list"),
        ("execute_command", "NEW.COMMAND"),
        ("execute_command", "SELECT", 3),
    ],
)
@pytest.mark.parametrize("run_program", RUNNERS)
def test_command_not_known_as_read_is_never_sent(create_flow, redis_client, run_program, command):
    flow = create_flow()
    redis_client.rpush("list", 1)
    flow.compare(lambda: None, lambda: run_program(redis_client, [command]))
    assert (flow.outcomes, redis_client.llen("list")) == (["mismatch"], 1)
    assert redis_client.info("stats")["total_connections_received"] == 0


def test_retried_transaction_script_and_lock(create_flow, redis_client):
    def run_commands(write_concurrently):
        def double_count(pipe):
            value = int(pipe.get("count"))
            if value == 1:
                contextvars.Context().run(write_concurrently)
            pipe.multi()
            pipe.set("count", value * 2)

        redis_client.transaction(double_count, "count")
        script = redis_client.register_script("return redis.call('incr', KEYS[1])")
        with redis_client.lock("lock", timeout=30):
            return script(["count"]), script(["count"], client=redis_client.pipeline()).execute()

    flow = create_flow()
    redis_client.set("count", 1)
    result = flow.compare(
        lambda: run_commands(lambda: redis_client.set("count", 5)), lambda: run_commands(int)
    )
    assert (result, flow.outcomes, redis_client.get("count")) == ((11, [12]), ["match"], b"12")


def test_queued_unwatch_is_replayed(create_flow, redis_client):
    def increment_counter():
        with redis_client.pipeline() as pipeline:
            pipeline.watch("count")
            pipeline.multi()
            pipeline.unwatch()
            return pipeline.incr("count").execute()

    flow = create_flow()
    assert flow.compare(increment_counter, increment_counter) == [True, 1]
    assert (flow.outcomes, redis_client.get("count")) == (["match"], b"1")


@pytest.mark.parametrize("transaction", [False, True])
@pytest.mark.parametrize("is_up", [False, True])
def test_error_is_unchanged_and_replayed(create_flow, redis_client, transaction, is_up):
    client = redis_client if is_up else redis.Redis("127.0.0.1", find_free_port(), retry=None)

    def catch_error():
        try:
            client.pipeline(transaction).set("a", "text").incr("a").execute()
        except redis.RedisError as error:
            return repr(error)

    flow = create_flow()
    assert flow.compare(catch_error, catch_error) == catch_error() is not None
    assert flow.outcomes == ["match"], flow.line


def test_read_identity_includes_database_and_decoding(create_flow, redis_client, redis_url):
    redis_client.set("a", "zero")
    other, decoding = (
        redis.from_url(redis_url[:-1] + "1"),
        redis.from_url(redis_url + "?decode_responses=1"),
    )
    flow = create_flow()
    flow.compare(
        lambda: redis_client.get("a") and (None, "zero"),
        lambda: (other.get("a"), decoding.get("a")),
    )
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize("single", [False, True])
def test_shadow_neither_takes_nor_closes_pool_connections(
    create_flow, redis_client, redis_url, single
):
    """The pool's one connection is in use for as long as the shadow runs."""
    pool = redis.BlockingConnectionPool.from_url(redis_url, max_connections=1, timeout=1)
    client = redis.Redis(connection_pool=pool, single_connection_client=single)
    connection = client.connection or pool.get_connection()
    redis_client.set("a", 1)

    def candidate():
        results = client.get("a"), client.pipeline().get("a").execute()
        client.close()
        pool.disconnect()
        return results

    flow = create_flow()
    flow.compare(lambda: (b"1", [b"1"]), candidate)
    assert flow.outcomes == ["match"], flow.line
    assert connection._sock is not None
    assert client.connection is (connection if single else None)
    pool.disconnect()


@pytest.fixture
def cluster(tmp_path):
    port, bus = find_free_port(), find_free_port()
    options = f"--bind 127.0.0.1 --port {port} --cluster-enabled yes --cluster-port {bus}"
    command = [shutil.which("redis-server") or skip_unless_ci("redis-server"), *options.split()]
    command += "--cluster-announce-ip", "127.0.0.1"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=tmp_path) as server:
        node = redis.Redis("127.0.0.1", port, retry=None)

        def is_ready():
            with contextlib.suppress(redis.RedisError):
                node.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
            with contextlib.suppress(redis.RedisError):
                return node.set("ready", 1)

        try:
            wait_until(is_ready)
            yield redis.RedisCluster("127.0.0.1", port)
        finally:
            server.kill()


def test_cluster(create_flow, cluster):
    def candidate(client):
        with client:
            return client.get("ready") and run_loop(client, ORDER_PROGRAM)

    flow = create_flow()
    flow.compare(lambda client: run_loop(client, ORDER_PROGRAM), candidate, cluster)
    assert flow.outcomes == ["match"], flow.line
    flow.compare(lambda: 1, lambda: cluster.pipeline().decr("stock").execute())
    assert (flow.outcomes[1], cluster.get("stock"), cluster.ping()) == ("uncomparable", b"-1", True)


def test_shadow_connections_are_closed(create_flow, redis_client, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    flow = create_flow()
    before = redis_client.info("clients")["connected_clients"]
    for _ in range(20):
        flow.compare(lambda: None, lambda: redis_client.get("a") or redis_client.get("b"))
        assert flow.wait(30)
    assert redis_client.info("stats")["total_connections_received"] == 20
    wait_until(lambda: redis_client.info("clients")["connected_clients"] <= before + 1, timeout=10)


def test_subscribing_is_blocked(create_flow, redis_client):
    flow = create_flow()
    flow.compare(lambda: None, lambda: redis_client.pubsub().subscribe("news"))
    assert (flow.outcomes, get_call_count(redis_client, "subscribe")) == (["error"], 0)


SUBSCRIPTIONS = {}


@pytest.mark.parametrize(
    "use",
    [
        lambda pubsub: pubsub.get_message(),
        lambda pubsub: next(pubsub.listen()),
        lambda pubsub: pubsub.subscribe("other"),
        lambda pubsub: pubsub.unsubscribe(),
        lambda pubsub: pubsub.close(),
    ],
)
def test_live_subscription_is_blocked_and_stays_usable(create_flow, redis_client, use):
    flow = create_flow()
    with redis_client.pubsub() as pubsub:
        SUBSCRIPTIONS["pubsub"] = pubsub
        pubsub.subscribe("news")
        assert pubsub.get_message(timeout=30)["type"] == "subscribe"
        redis_client.publish("news", "first")
        assert pubsub.connection.can_read(30)  # which moves the message to its buffer
        flow.compare(lambda: None, lambda: use(SUBSCRIPTIONS["pubsub"]))
        assert flow.outcomes == ["error"] and "PubSub" in flow.line["reason"]
        assert pubsub.get_message(timeout=30)["data"] == b"first"
        assert (list(pubsub.channels), pubsub.pending_unsubscribe_channels) == ([b"news"], set())


def test_live_monitor_is_blocked_and_stays_usable(create_flow, redis_client):
    flow = create_flow()
    with redis_client.monitor() as SUBSCRIPTIONS["monitor"]:
        redis_client.get("a")
        flow.compare(lambda: None, lambda: SUBSCRIPTIONS["monitor"].next_command())
        assert flow.outcomes == ["error"] and "Monitor" in flow.line["reason"]
        assert any(item["command"] == "GET a" for item in SUBSCRIPTIONS["monitor"].listen())


def test_shadow_can_create_and_close_its_own_pubsub(create_flow, redis_client):
    flow = create_flow()
    flow.compare(lambda: None, lambda: redis_client.pubsub().close())
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize("run_program", RUNNERS)
def test_allowed_server_receives_write(create_flow, redis_client, redis_url, run_program):
    flow = create_flow(allow=[redis_url.split("/")[2]])
    flow.compare(lambda: [1], lambda: run_program(redis_client, [("incr", "a")]))
    assert (flow.outcomes, redis_client.get("a")) == (["match"], b"1")


_KEYS = st.sampled_from("ab")
_PROGRAMS = st.lists(
    st.tuples(st.sampled_from(["get", "exists", "incr", "delete", "lpop", "llen"]), _KEYS)
    | st.tuples(st.sampled_from(["set", "rpush", "setnx"]), _KEYS, st.integers(0, 1)),
    max_size=6,
)


def test_random_programs_match_and_write_once(redis_client):
    def get_writes(program):
        return [step for step in program if step[0] not in ("get", "exists", "llen")]

    flow = ObservedFlow(100)

    @settings(max_examples=60)
    @given(_PROGRAMS, _PROGRAMS, st.sampled_from(RUNNERS), st.sampled_from(RUNNERS))
    def check_program(program, other, current, candidate):
        redis_client.flushall()
        expected, final_contents = (
            run_loop(redis_client, program),
            [redis_client.dump(key) for key in "ab"],
        )
        redis_client.flushall()
        flow.lines.clear()
        assert flow.compare(current, candidate, redis_client, program) == expected
        assert flow.outcomes == ["match"]
        redis_client.flushall()
        flow.compare(
            lambda: (current(redis_client, program), 1)[1],
            lambda: (candidate(redis_client, other), 1)[1],
        )
        assert flow.outcomes[1] == (
            "match" if get_writes(program) == get_writes(other) else "mismatch"
        )
        assert [redis_client.dump(key) for key in "ab"] == final_contents

    check_program()


@pytest.mark.parametrize(("seconds", "outcome"), [(60, "match"), (6, "mismatch")])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_setex_matches_set_with_expiry(create_flow, redis_client, seconds, outcome):
    flow = create_flow()
    flow.compare(
        lambda: redis_client.setex("k", 60, "v"), lambda: redis_client.set("k", "v", ex=seconds)
    )
    assert (flow.outcomes, get_call_count(redis_client, "set")) == ([outcome], 0)


def test_read_moved_before_its_write_is_uncomparable(create_flow, redis_client):
    """The real read sees the serving function's write, so it gets an equal response by accident."""
    flow = create_flow()
    flow.compare(
        lambda: (redis_client.incr("n"), redis_client.get("n"))[1],
        lambda: (redis_client.get("n"), redis_client.incr("n"))[0],
    )
    assert flow.outcomes == ["uncomparable"]


def test_threaded_read_moved_before_its_write_is_uncomparable(create_flow, redis_client):
    def read_in_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(redis_client.get, "n").result()

    flow = create_flow()
    flow.compare(
        lambda: (redis_client.incr("n"), read_in_thread())[1],
        lambda: (read_in_thread(), redis_client.incr("n"))[0],
    )
    assert flow.outcomes == ["uncomparable"]


def test_every_command_that_the_server_flags_as_read_only_is_a_read(redis_client):
    for name, command in redis_client.command().items():
        request = {"command": name.upper(), "args": [b"a"], "server": None, "db": "0"}
        assert "readonly" not in command["flags"] or REDIS.get_writes(request) is None, name


def test_read_only_script_runs_in_shadow_and_follows_writes(create_flow, redis_client):
    def read_by_script():
        return redis_client.eval_ro("return redis.call('GET', 'stock')", 0)

    def write_then_read():
        return redis_client.set("stock", 6) and read_by_script()

    flow = create_flow()
    redis_client.set("stock", 5)
    flow.compare(lambda: b"5", read_by_script)
    assert flow.wait()
    flow.compare(write_then_read, lambda: (read_by_script(), redis_client.set("stock", 6))[0])
    assert flow.outcomes == ["match", "uncomparable"]


@pytest.mark.parametrize(
    "options", [{"protocol": 3}, {"legacy_responses": False}, {"decode_responses": True}, {}]
)
def test_response_is_not_replayed_in_another_format(create_flow, redis_client, redis_url, options):
    first = redis.from_url(redis_url, protocol=2)
    second = redis.from_url(redis_url, **{"protocol": 2} | options)
    if not options:
        second.set_response_callback("XREAD", lambda response, **_: len(response))
        second.set_response_callback("LPOP", str)
    redis_client.xadd("events", {"kind": "paid"})
    redis_client.rpush("jobs", "a")
    flow = create_flow()
    with first, second:
        for send in lambda client: client.xread({"events": 0}), lambda client: client.incr("count"):
            flow.compare(partial(send, first), partial(send, second))
            assert flow.wait()
        flow.compare(lambda: first.lpop("jobs"), lambda: second.lpop("jobs"))
        assert flow.outcomes == ["mismatch", "match", "uncomparable"]


def test_sentinel_resolves_master_for_shadow(create_flow, redis_client, tmp_path):
    master_port, port = redis_client.get_connection_kwargs()["port"], find_free_port()
    (config := tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {master_port} 1\n"
    )
    command = ["redis-server", str(config), "--sentinel"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            sentinel = redis.Sentinel([("127.0.0.1", port)])
            wait_until(lambda: is_master_known(sentinel))
            # An unresolved connection would use this address, where nothing listens.
            address = {"host": "127.0.0.1", "port": find_free_port()}
            master, replica = (
                get("main", **address) for get in (sentinel.master_for, sentinel.slave_for)
            )
            redis_client.set("stock", 5)
            flow = create_flow()
            flow.compare(lambda: b"5", lambda: master.get("stock"))
            assert (flow.outcomes, master.connection_pool.master_address) == (["match"], None)
            flow.compare(lambda: master.set("stock", 6), lambda: replica.set("stock", 6))
            assert flow.outcomes == ["match", "mismatch"]
        finally:
            process.terminate()


def is_master_known(sentinel):
    with contextlib.suppress(redis.ConnectionError):
        return sentinel.discover_master("main")
