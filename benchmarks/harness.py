"""Shared by the benchmarks: test data, baseline implementations and timers."""

import contextvars
import json
import os
import platform
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from statistics import median
from uuid import UUID

import dictdiffer
import laboratory
import structlog

import shadowflow

LOGGER = structlog.wrap_logger(
    structlog.WriteLogger(open(os.devnull, "w")),  # noqa: SIM115
    [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()],
    wrapper_class=structlog.make_filtering_bound_logger("info"),
).bind()


def describe_machine():
    cores = os.cpu_count()
    return f"CPython {platform.python_version()}, {platform.machine()}, {cores} cores"


def create_flow(percentage=100, **options):
    """Return a flow with defaults, except the CPU budget, which would drop most calls."""
    shadowflow.configure(cpu_budget=None)
    return shadowflow.ShadowFlow("bench", percentage, logger=LOGGER, **options)


def create_orders(size, *, has_rich_types=False):
    """Return about `size` bytes of JSON rows. Rich types are UUID, datetime and Decimal."""
    generator = random.Random(size)

    def create_row(n):
        key = UUID(int=generator.getrandbits(128))
        placed_at = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=generator.randrange(10**7))
        price = Decimal(generator.randrange(10**5)) / 100
        return {
            "id": key if has_rich_types else str(key),
            "placed_at": placed_at if has_rich_types else placed_at.isoformat(),
            "price": price if has_rich_types else float(price),
            "quantity": n % 9,
            "paid": n % 2 == 0,
            "coupon": None,
            "tags": ["gift"] * (n % 3),
            "ship_to": {"city": f"Town {n % 50}"},
        }

    return {"page": 1, "orders": [create_row(n) for n in range(max(size // 205, 1))]}


def rebuild_value(value):
    """Return an equal value that shares no object with `value`, with its keys reversed."""
    if isinstance(value, dict):
        return {rebuild_value(key): rebuild_value(value[key]) for key in reversed(value)}
    if isinstance(value, list):
        return [rebuild_value(item) for item in value]
    if isinstance(value, str):
        return value.encode().decode()
    if isinstance(value, datetime):
        return datetime.fromisoformat(value.isoformat())
    return type(value)(str(value)) if isinstance(value, UUID | Decimal | float) else value


def change_one_leaf(value):
    """Like `rebuild_value`, but with the middle leaf changed."""

    def iterate_leaves(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield from (
                iterate_leaves(node[key]) if isinstance(node[key], dict | list) else [(node, key)]
            )

    holder = [rebuild_value(value)]
    leaves = list(iterate_leaves(holder)) or [(holder, 0)]
    node, key = leaves[len(leaves) // 2]
    node[key] = "another value"
    return holder[0]


_results = []


def create_functions(result, candidate_result):
    """Return `current` and `candidate` without closures, which would be copied for the shadow."""
    _results[:] = result, candidate_result
    return lambda: _results[0], lambda: _results[1]


class Baseline:
    """A minimal implementation: an executor, a semaphore, a JSON round trip and dictdiffer.

    Only `json.dumps` is on the caller's thread.
    """

    def __init__(self, encode=str):
        self._pool = ThreadPoolExecutor(100)
        self._semaphore = threading.BoundedSemaphore(100)
        self._encode = encode
        self._futures = []

    def compare(self, current, candidate):
        result = current()
        if self._semaphore.acquire(blocking=False):
            text = json.dumps(result, default=self._encode)
            context = contextvars.copy_context()
            self._futures.append(self._pool.submit(context.run, self._run_shadow, text, candidate))
        return result

    def _run_shadow(self, text, candidate):
        try:
            candidate_result = json.loads(json.dumps(candidate(), default=self._encode))
            differences = list(dictdiffer.diff(json.loads(text), candidate_result))
            LOGGER.info(
                "comparison",
                diverged=bool(differences),
                paths=[entry[1] for entry in differences[:20]],
            )
        finally:
            self._semaphore.release()

    def wait(self):
        while self._futures:
            self._futures.pop().result()


class Laboratory:
    """It runs the candidate inline and compares with `==`: no snapshot, and no paths."""

    def __init__(self, *, enabled=True):
        class Experiment(laboratory.Experiment):
            def enabled(self):
                return enabled

            def publish(self, result):
                LOGGER.info("comparison", diverged=not result.match)

        self._experiment = Experiment

    def compare(self, current, candidate):
        experiment = self._experiment()
        experiment.control(current)
        experiment.candidate(candidate)
        return experiment.conduct()

    def wait(self):
        pass


def measure_cpu_per_call(tools, current, candidate, *args, seconds=0.6, burst_size=1):
    """Return each tool's median (caller's thread, whole process) CPU microseconds for one call.

    It waits for the shadows after every `burst_size` calls. With 1, each call must wake the
    threads, as at a low sampling rate. The wait is not counted. The tools run interleaved, so
    noise affects them equally.
    """
    samples = [([], []) for _ in tools]
    end = time.monotonic() + seconds
    while time.monotonic() < end or len(samples[0][1]) < 5:
        for tool, (caller_times, process_times) in zip(tools, samples, strict=True):
            durations, round_end = [], time.monotonic() + 0.01
            other_threads_time = time.process_time() - time.thread_time()
            while not durations or time.monotonic() < round_end:
                for _ in range(burst_size):
                    start = time.thread_time()
                    tool.compare(current, candidate, *args)
                    durations.append(time.thread_time() - start)
                tool.wait()
            other_threads_time = time.process_time() - time.thread_time() - other_threads_time
            caller_times += durations
            process_times.append((sum(durations) + other_threads_time) / len(durations))
    return [
        (median(caller_times) * 1e6, median(process_times) * 1e6)
        for caller_times, process_times in samples
    ]


def measure_best_times(*functions, seconds=0.5):
    """Return each function's minimum microseconds per call, over rounds of about 10 ms."""
    counts, times = [1] * len(functions), [[] for _ in functions]
    end = time.monotonic() + seconds
    while time.monotonic() < end or len(times[0]) < 3:
        for index, function in enumerate(functions):
            start = time.perf_counter()
            for _ in range(counts[index]):
                function()
            times[index].append((time.perf_counter() - start) / counts[index])
            counts[index] = max(int(0.01 / times[index][-1]), 1)
    return [min(samples) * 1e6 for samples in times]


def build_log_line(generator, n, **fields):
    """Return the nth comparison of a synthetic log, in which one in 20 is a mismatch."""
    event = {"component": "shadow-flow", "instance": f"flow-{n % 3}", "milestone": "m1"}
    event |= {"outcome": "match", "diverged": False, "percentage": 1}
    event |= {k: round(generator.lognormvariate(1, 1), 3) for k in ("current_ms", "candidate_ms")}
    if n % 20 == 0:
        event |= {"outcome": "mismatch", "diverged": True, "paths": [f"$.rows[{n % 50}].price"]}
    timestamp = time.strftime("%Y-%m-%dT%H:%M:%S.000000Z", time.gmtime(1.9e9 + n / 10))
    event |= {**fields, "event": "shadowflow.comparison", "level": "info", "timestamp": timestamp}
    return json.dumps(event) + "\n"
