"""The CPU time of unsampled code after a sampled call, against a process without the library.

python benchmarks/footprint.py [PART_OF_A_CASE_NAME]
"""

import argparse
import copy
import gc
import logging
import os
import queue
import subprocess
import sys
import time
import timeit
from pathlib import Path
from statistics import median, quantiles

from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session
lazy import harness  # which imports shadowflow

ROOT = Path(__file__).parent.parent
ROUND_COUNT = 250
ROUND_SECONDS = 0.003  # short, so that both halves of a round get the same noise

RATES = {number: number / 100 for number in range(100)}
ORDER = {"id": 7, "lines": [{"sku": f"A{number}", "tags": ["gift"]} for number in range(10)]}
SELECT_ONE = text("select 1")

squares = {}
engine = create_engine("sqlite://")
open_connection = create_engine("sqlite://").connect()
jobs = queue.Queue()
output_file = open(os.devnull, "w")  # noqa: SIM115
logger = logging.getLogger("footprint")
logger.addHandler(logging.StreamHandler(output_file))


class Account:
    balance = 0

    def deposit(self, amount):
        self.balance += amount
        self.last_amount = amount


def add_tax(price):
    return price + price // 5


def get_square(number):
    if number not in squares:
        squares[number] = number * number
    return squares[number]


def call_functions():
    for number in range(100):
        add_tax(number)


def store_attributes():
    account = Account()
    for number in range(100):
        account.deposit(number)


def read_module_dict():
    total = 0
    for number in range(100):
        total += RATES[number]
    return total


def use_memo():
    """Half of the calls store an entry."""
    for number in range(100):
        get_square(number // 2)
    squares.clear()


def select_on_open_connection():
    return open_connection.execute(SELECT_ONE).scalar()


def select_on_new_connection():
    with engine.connect() as connection:
        return connection.execute(SELECT_ONE).scalar()


def select_in_session():
    with Session(engine) as session:
        return session.execute(SELECT_ONE).scalar()


def put_and_get_job():
    jobs.put(7)
    return jobs.get()


CASES = {
    "Python, function calls": call_functions,
    "Python, attribute stores in methods": store_attributes,
    "Python, reads of a module-level dict": read_module_dict,
    "Python, a module-level memo": use_memo,
    "SQLAlchemy, an open connection": select_on_open_connection,
    "SQLAlchemy, engine.connect()": select_on_new_connection,
    "SQLAlchemy, a Session": select_in_session,
    "Queue, put and get": put_and_get_job,
    "logging, to a stream": lambda: logger.warning("order %d is late", 7),
    "print, to a file": lambda: print("order", 7, file=output_file),
    "copy.deepcopy": lambda: copy.deepcopy(ORDER),
}


def run_sampled_calls():
    """Shadow each case by itself, in its own call, since a blocked operation ends a shadow."""
    flow = harness.create_flow()
    for function in CASES.values():
        flow.compare(function, function)
        open_connection.rollback()
        flow.wait()
    assert (flow.stats.sampled, flow.stats.dropped) == (len(CASES), 0), flow.stats


def run_worker(has_library):
    """For each line of input, a call count and a case, print the CPU seconds per call."""
    if has_library:
        run_sampled_calls()
    assert ("shadowflow" in sys.modules) == has_library
    for line in sys.stdin:
        call_count, name = line.strip().split(" ", 1)
        timer = timeit.Timer(CASES[name], "gc.enable()", time.process_time, {"gc": gc})
        print(timer.timeit(int(call_count)) / int(call_count), flush=True)


def start_worker(*, has_library):
    search_path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, "-c", f"import footprint; footprint.run_worker({has_library})"],
        cwd=ROOT / "benchmarks",
        env={**os.environ, "PYTHONPATH": search_path, "PYTHONHASHSEED": "0"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def measure_round(worker, name, call_count):
    print(call_count, name, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare_workers(name, instrumented, baseline):
    """The two processes alternate, and the ratio is the median over the rounds."""
    measure_round(instrumented, name, 500)
    call_count = max(int(ROUND_SECONDS / measure_round(baseline, name, 500)), 1)
    rounds = [
        [measure_round(worker, name, call_count) for worker in (instrumented, baseline)]
        for _ in range(ROUND_COUNT)
    ]
    baseline_microseconds = median(second for _, second in rounds) * 1e6
    lower, ratio, upper = quantiles(first / second for first, second in rounds)
    print(f"{name:<38}{baseline_microseconds:>10.2f}{ratio:>7.2f}x   {lower:.2f} to {upper:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("case", nargs="?", default="", help="run the cases whose name contains it")
    name_part = parser.parse_args().case
    if hasattr(os, "sched_setaffinity"):  # the workers inherit it; cores can differ in speed
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print(f"{'':<38}{'alone, µs':>10}{'ratio':>8}   quartiles")
    with start_worker(has_library=True) as first, start_worker(has_library=False) as second:
        for case_name in CASES:
            if name_part in case_name:
                compare_workers(case_name, first, second)
