"""On real servers, every response is correct while candidates fail, hang and spin."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import Server
from support import wait_until

# gunicorn's log writes are not synchronized with shadowflow's, so one could split a long line.
GUNICORN = "gunicorn -w 2 --graceful-timeout 300 -t 300 --log-level warning"
UWSGI = "uwsgi -p 2 --enable-threads --worker-reload-mercy 300 --reload-mercy 300"
OUTCOMES = {"correct": "match", "long": "mismatch", "fail": "error", "exit": "error"}
OUTCOMES |= {"hang": "timeout", "spin": "timeout"}


def send_request(server, kind, n):
    status, body = server.request(f"/{kind}/{n}")
    assert (status, json.loads(body)["square"]) == (200, n * n)
    return json.loads(body)["pid"], kind


def get_comparisons(server):
    return [line for line in server.get_events("comparison") if "kind" in line]


@pytest.mark.parametrize(
    "command",
    [
        *[
            f"{GUNICORN} {worker} {preload}"
            for worker in ("-k sync", "-k gthread --threads 4", "-k gevent")
            for preload in ("", "--preload")
        ],
        UWSGI,
        f"{UWSGI} --threads 4",
        f"{UWSGI} --lazy-apps",
        "waitress",
    ],
)
def test_every_worker_runs_shadows_and_exits(command):
    kinds = ["correct", "long", "long", "fail", "exit"] * 12 + ["hang", "hang", "spin", "correct"]
    with Server(command, "faulty_candidates:app") as server, ThreadPoolExecutor(4) as clients:
        expected = list(clients.map(lambda n: send_request(server, kinds[n], n), range(len(kinds))))
        wait_until(lambda: len(get_comparisons(server)) >= len(kinds))
        server.stop()
        lines = get_comparisons(server)
    assert sorted((line["pid"], line["kind"]) for line in lines) == sorted(expected)
    assert all(line["outcome"] == OUTCOMES[line["kind"]] for line in lines)


@pytest.mark.parametrize(
    "command",
    [
        f"{GUNICORN} -w 1 --max-requests 3 --preload",
        f"{GUNICORN} -w 1 --max-requests 3 -k gevent",
        f"{UWSGI} -p 1 --max-requests 3 --min-worker-lifetime 0",
    ],
    ids=["gunicorn", "gevent", "uwsgi"],
)
def test_hung_candidate_does_not_block_worker_restart(command):
    with Server(command, "faulty_candidates:app") as server:
        pids = set()
        while len(pids) < 3:
            pids |= {send_request(server, kind, 2)[0] for kind in ("hang", "correct", "correct")}
        wait_until(lambda: {line["pid"] for line in get_comparisons(server)} >= pids)


def test_server_is_idle_after_100_endless_candidates():
    idle_usage = {"running": 0, "interval": pytest.approx(0.005), "is_idle": True}
    with Server(f"{GUNICORN} -w 1", "faulty_candidates:app") as server:
        for n in range(100):
            send_request(server, "spin", n)
        wait_until(lambda: json.loads(server.request("/usage")[1]) == idle_usage)
        wait_until(lambda: len(get_comparisons(server)) == 100 or server.get_events("dropped"))
        assert server.get_events("dropped") == []
        assert [line["outcome"] for line in get_comparisons(server)] == ["timeout"] * 100


def test_sigterm_logs_running_shadows():
    with Server(GUNICORN, "faulty_candidates:app") as server:
        send_request(server, "hang", 1)
        server.stop()
        assert [line["outcome"] for line in get_comparisons(server)] == ["timeout"]


@pytest.mark.parametrize("options", ["--threads 4", "--mule=mule.py"])
def test_no_thread_starts_in_uwsgi_master(options):
    """uWSGI skips Python's fork hooks, so a waiting thread in the master crashes workers."""
    with Server(f"{UWSGI} {options}", "faulty_candidates:app") as server:
        assert server.request("/threads-at-import") == (200, "1")
        send_request(server, "correct", 1)
        expected_kinds = {"correct", "mule"} if "mule" in options else {"correct"}
        wait_until(lambda: {line["kind"] for line in get_comparisons(server)} == expected_kinds)
        assert [(event["reason"], event["dropped"]) for event in server.get_events("dropped")] == [
            ("internal", 1)
        ]
