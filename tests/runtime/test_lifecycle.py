"""Exit, fork and gevent, each in a subprocess.

A process that hangs fails on the timeout of `run_python`.
"""

import os

import pytest
from support import parse_json_lines, run_python

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
HANGS = {
    "sleep": "time.sleep(1000)",
    "recv": "(pair := socket.socketpair())[0].recv(1)",
    "spin": "any(False for _ in itertools.count())",
}
START = "import atexit, itertools, socket, threading, time, shadowflow\n"


def get_results(process):
    return [line.get("outcome") or line["reason"] for line in parse_json_lines(process.stderr)]


@pytest.mark.parametrize("hang", HANGS)
@pytest.mark.parametrize(
    ("timeout", "hook", "expected"),
    [
        (1000, "", "shutdown"),
        (None, "atexit.register(flow.wait)", "shutdown"),
        (0.5, "atexit.register(flow.wait)", "timeout"),
    ],
)
def test_hung_candidate_does_not_block_exit(hang, timeout, hook, expected):
    process = run_python(
        f"{START}shadowflow.configure(exit_drain=0.1)\n"
        f"flow = shadowflow.ShadowFlow('f', 100, timeout={timeout})\n{hook}\n"
        f"started = threading.Event()\nflow.compare(int, lambda: started.set() or {HANGS[hang]})\n"
        "started.wait()"
    )
    assert get_results(process) == [expected]


def test_hung_logger_does_not_block_exit():
    process = run_python(f"""{START}
class BlockedLogger:
    debug = info = warning = error = lambda *_, **__: time.sleep(1000)
shadowflow.configure(exit_drain=0.1)
flow = shadowflow.ShadowFlow("f", 100, timeout=0.3, logger=BlockedLogger())
atexit.register(flow.wait)
print(flow.compare(int, int))
""")
    assert (process.stdout, process.stderr) == ("0\n", "")


@pytest.mark.parametrize(("hook", "drain"), [("", 60), ("atexit.register(flow.wait)", 0)])
def test_running_shadows_are_logged_before_exit(hook, drain):
    process = run_python(f"""{START}
shadowflow.configure(exit_drain={drain})
flow = shadowflow.ShadowFlow("f", 100, timeout=60)
{hook}
exiting = threading.Event()
threading._register_atexit(exiting.set)
for _ in range(20):
    flow.compare(lambda: True, exiting.wait)
""")
    assert get_results(process) == ["match"] * 20


@pytest.mark.parametrize("early_import", ["", "import shadowflow"])
def test_call_during_shutdown_is_dropped(early_import):
    process = run_python(f"""
        import atexit, concurrent.futures.thread
        {early_import}
        def call_at_exit():
            import shadowflow
            flow = shadowflow.ShadowFlow("f", 100)
            print(flow.compare(int, int), flow.wait(), flow.stats.sampled, flow.stats.dropped)
        atexit.register(call_at_exit)
    """)
    assert (process.stdout, get_results(process)) == ("0 True 1 1\n", ["shutdown"])


@needs_fork
def test_multiprocessing_child_drains_shadows_without_atexit():
    process = run_python(f"""{START}
import multiprocessing
shadowflow.configure(exit_drain=1)
flow = shadowflow.ShadowFlow("f", 100)
def make_calls():
    flow.compare(int, lambda: time.sleep(1000))
    flow.compare(int, int)
child = multiprocessing.get_context("fork").Process(target=make_calls)
child.start()
child.join()
""")
    assert get_results(process)[0] == "match"


# libc's fork is what uWSGI calls: it runs none of Python's hooks.
FORKS = ["os.fork", "ctypes.PyDLL(None).fork"]


@needs_fork
def test_forked_child_has_its_own_permits_pool_and_counts():
    run_python(f"""{START}
import os
flow, stop = shadowflow.ShadowFlow("f", 100, max_concurrent=1), threading.Event()
flow.compare(lambda: True, stop.wait)
if not os.fork():
    flow.compare(int, int)
    os._exit(not (flow.wait(30) and flow.stats == shadowflow.Stats(sampled=1, match=1)))
assert os.wait()[1] == 0
stop.set()
""")


@needs_fork
@pytest.mark.parametrize("fork", FORKS)
def test_forked_children_sample_different_calls(fork):
    process = run_python(f"""{START}
import ctypes, os
flow = shadowflow.ShadowFlow("f", 0)
flow.compare(int, int)
flow.percentage = 30
for _ in range(3):
    if not {fork}():
        counts = [flow.compare(int, int) or flow.stats.sampled for _ in range(200)]
        print(counts, flush=True)
        os._exit(0)
    os.wait()
""")
    assert len(set(process.stdout.splitlines())) == 3


@needs_fork
def test_fork_waits_for_a_log_line_in_progress():
    run_python(f"""{START}
import os
stream, writing, forking = threading.Lock(), threading.Event(), threading.Event()
class Logger:
    def info(self, *_, **__):
        with stream:
            writing.set()
            forking.wait()
    debug = error = lambda *_, **__: None
os.register_at_fork(before=forking.set)
flow = shadowflow.ShadowFlow("f", 100, logger=Logger())
flow.compare(int, int)
writing.wait()
if not os.fork():
    os._exit(stream.locked())
assert os.wait()[1] == 0
flow.compare(int, int)
assert flow.wait(30) and flow.stats.match == 2
""")


def test_idle_threads_end_and_restart():
    run_python(f"""{START}
from shadowflow._runtime import dispatcher
dispatcher.IDLE_SECONDS = 0
flow = shadowflow.ShadowFlow("f", 100)
assert threading.active_count() == 1
for round in (1, 2):
    barrier = threading.Barrier(5)
    for _ in range(5):
        flow.compare(lambda: True, lambda: barrier.wait() >= 0)
    assert flow.wait() and flow.stats.match == 5 * round
    for thread in set(threading.enumerate()) - {{threading.main_thread()}}:
        thread.join()
""")


def test_gevent_live_requests_are_not_charged_to_the_budget():
    run_python(f"""import gevent.monkey; gevent.monkey.patch_all()
{START}
shadowflow.configure(cpu_budget=0.001)
flow = shadowflow.ShadowFlow("f", 100)
while time.thread_time() < 2.5:
    flow.compare(int, int)
    flow.wait()
    sum(range(10**7))
assert not flow.stats.dropped
""")


@pytest.mark.parametrize("before_patching", ["", "flow.compare(int, int); flow.wait()"])
def test_gevent_cpu_bound_candidate_does_not_block_greenlets(before_patching):
    process = run_python(f"""{START}
shadowflow.configure(cpu_budget=None)
state = []
flow = shadowflow.ShadowFlow("f", 100, timeout=60, share=[state])
{before_patching}
import gevent.monkey
gevent.monkey.patch_all()
def candidate():
    state.append("spinning")
    while len(state) < 2:
        pass
    return 0
flow.compare(int, candidate)
while not state:
    gevent.sleep(0.001)
state.append("another greenlet ran")
assert flow.wait(30)
flow.compare(int, int)
""")
    assert get_results(process)[-2:] == ["match", "match"]
