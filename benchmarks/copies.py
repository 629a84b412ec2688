"""The caller's CPU time to copy a shadow's arguments, compared with `copy.deepcopy`.

Run it as `python benchmarks/copies.py [payload.json ...]`. The cost of a value is that of a sandbox
that holds it, minus that of an empty one.
"""

import collections
import copy
import dataclasses
import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pydantic
from harness import create_orders, describe_machine

from shadowflow._experiment.sandbox import Sandbox
from shadowflow._values.copy.copier import Copier
from shadowflow._values.paths import LimitError

FIELDS = list(create_orders(1)["orders"][0])
Order = dataclasses.make_dataclass("Order", FIELDS)
SlottedOrder = dataclasses.make_dataclass("SlottedOrder", FIELDS, slots=True, frozen=True)
OrderRow = collections.namedtuple("OrderRow", FIELDS)
OrderModel = pydantic.create_model("OrderModel", **dict.fromkeys(FIELDS, (object, ...)))


class Shop:
    def __init__(self, rows):
        self.rows, self.lock = rows, threading.Lock()

    def count(self):
        return len(self.rows)


def measure_cpu(*functions, round_count=7):
    """Return each function's minimum CPU microseconds per call, from interleaved rounds."""
    counts, minimums = [1] * len(functions), [float("inf")] * len(functions)
    for _ in range(round_count):
        for index, function in enumerate(functions):
            start = time.thread_time()
            copies = [function() for _ in range(counts[index])]  # untimed: a shadow frees them
            minimums[index] = min(minimums[index], (time.thread_time() - start) / counts[index])
            counts[index] = max(int(0.002 / minimums[index]), 1)
            copies.clear()
    return [seconds * 1e6 for seconds in minimums]


def create_sandbox(function=len, *args):
    return Sandbox(function, args, {}, ())


def finish_copy(sandbox):
    sandbox.finish_capture()
    sandbox.finish_copies()
    return sandbox.call


def print_comparison(name, value, factory=None):
    factory = factory or (lambda: create_sandbox(len, value))
    deepcopy_time, empty_time, caller_time, total_time = measure_cpu(
        lambda: copy.deepcopy(value), create_sandbox, factory, lambda: finish_copy(factory())
    )
    caller_time, total_time = caller_time - empty_time, total_time - empty_time
    print(
        f"{name:34} {caller_time:9.1f} µs {deepcopy_time / caller_time:5.1f}x less;"
        f" with the shadow's part {deepcopy_time / total_time:4.1f}x"
    )


def benchmark_against_deepcopy():
    for size in 2_000, 19_000, 1_000_000:
        print_comparison(f"plain rows, {size:,} bytes", create_orders(size))
        print_comparison(f"rich rows, {size:,} bytes", create_orders(size, has_rich_types=True))
    rows = create_orders(19_000, has_rich_types=True)["orders"]
    for cls in Order, SlottedOrder, OrderRow, OrderModel:
        print_comparison(f"{cls.__name__}, 19,000 bytes", [cls(**row) for row in rows])
    print_comparison(
        "Order, plain fields", [Order(**row) for row in create_orders(19_000)["orders"]]
    )
    print_comparison("rows in a closure", rows, lambda: create_sandbox(lambda: rows))
    print_comparison("rows in self", rows, lambda shop=Shop(rows): create_sandbox(shop.count))  # noqa: B008
    for path in map(Path, sys.argv[1:]):
        print_comparison(path.name, json.loads(path.read_text()))


def benchmark_small_values():
    rows = [(n, "name", 1.5, None) for n in range(20)]
    times = measure_cpu(
        create_sandbox, lambda: Copier().copy(("SELECT", (1, "a"))), lambda: Copier().copy(rows)
    )
    for name, duration in zip(("an empty sandbox", "a statement", "20 rows"), times, strict=True):
        print(f"{name:34} {duration:9.1f} µs")


def benchmark_largest_values():
    for name, factory in {
        "a 1 GB bytearray": lambda: bytearray(2**30),
        "a 250 MB bytearray": lambda: bytearray(b"x") * 250 * 10**6,
        "a 100 MB DataFrame": lambda: pd.DataFrame(np.ones((1_250_000, 10))),
        "a column of 900,000 lists": lambda: pd.DataFrame({"a": [[] for _ in range(900_000)]}),
        "990,000 lists": lambda: [[] for _ in range(990_000)],
        "300,000 objects with locks": lambda: [Shop([]) for _ in range(300_000)],
        "20 MB of rich rows": lambda: create_orders(20 * 10**6, has_rich_types=True),
    }.items():
        value, start = factory(), time.thread_time()
        try:
            outcome = f"copied, as {(sandbox := create_sandbox(len, value)).size >> 20} MiB"
        except LimitError as error:
            outcome = str(error)
        print(f"{name:34} {time.thread_time() - start:9.3f} s  {outcome}")
        sandbox = value = None  # noqa: F841


if __name__ == "__main__":
    print(describe_machine())
    benchmark_against_deepcopy()
    benchmark_small_values()
    benchmark_largest_values()
