"""A WSGI application whose candidates fail, hang and spin."""

import atexit
import itertools
import os
import sys
import threading
import time

import structlog
from flask import Flask

import shadowflow

shadowflow.configure(exit_drain=1, cpu_budget=None)
app = Flask(__name__)
CANDIDATES = {
    "correct": lambda n: {"square": n * n},
    "long": lambda n: {"square": "x" * 20_000},  # its log line exceeds PIPE_BUF
    "fail": lambda n: 1 / 0,
    "exit": lambda n: exit(1),
    "hang": lambda n: time.sleep(1000),
    "spin": lambda n: any(False for _ in itertools.count()),
}
flow = shadowflow.ShadowFlow(
    "faulty", 100, timeout=1, encryption=shadowflow.NoopEncryptionService()
)
atexit.register(flow.wait)


def compute_square(n):
    return {"square": n * n}


@app.get("/<kind>/<int:n>")
def view(kind, n):
    with structlog.contextvars.bound_contextvars(pid=os.getpid(), kind=kind):
        return {**flow.compare(compute_square, CANDIDATES[kind], n), "pid": os.getpid()}


@app.get("/usage")
def get_usage():
    """The CPU time is that of the other threads, while this one sleeps."""
    start_cpu_time = time.process_time()
    time.sleep(0.1)
    is_idle = time.process_time() - start_cpu_time < 0.01
    return {"running": flow.stats.running, "interval": sys.getswitchinterval(), "is_idle": is_idle}


# With --preload this runs in the master, whose threads do not survive the fork.
flow.compare(compute_square, compute_square, 0)
flow.wait()
thread_count = threading.active_count()
app.add_url_rule("/threads-at-import", view_func=lambda: str(thread_count))
