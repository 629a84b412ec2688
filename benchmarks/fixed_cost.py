"""The CPU time of a trivial sampled call, against another revision of the package.

python benchmarks/fixed_cost.py REVISION
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent
ROUND_COUNT = 15
CASES = {
    "one call at a time": {"logger": True, "burst": 1},
    "one call at a time, to stderr": {"logger": False, "burst": 1},
    "bursts of 20 calls": {"logger": True, "burst": 20},
}

# It uses only public names, so that it runs on any revision. For each line of input, it prints
# the microseconds of process CPU time per call, excluding the caller's `wait`.
WORKER = """
import json, os, sys, time, shadowflow, structlog
logger = structlog.wrap_logger(
    structlog.WriteLogger(open(os.devnull, "w")),
    [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()],
    wrapper_class=structlog.make_filtering_bound_logger("info"),
).bind()
shadowflow.configure(cpu_budget=1.0)  # the budget is counted, but drops nothing
flows = [shadowflow.ShadowFlow("bench", 100, logger=given) for given in (None, logger)]

def compute_total(quantity):
    return quantity * 3

for line in sys.stdin:
    case = json.loads(line)
    flow, start_time, wait_seconds = flows[case["logger"]], time.process_time(), 0
    for _ in range(400 // case["burst"]):
        for _ in range(case["burst"]):
            flow.compare(compute_total, compute_total, 7)
        wait_seconds -= time.thread_time()
        flow.wait()
        wait_seconds += time.thread_time()
    seconds = time.process_time() - start_time - wait_seconds
    assert flow.stats.match == flow.stats.sampled, flow.stats
    print(seconds / 400 * 1e6, flush=True)
"""


def start_worker(directory):
    return subprocess.Popen(
        [sys.executable, "-c", WORKER],
        cwd=directory,
        env={**os.environ, "PYTHONPATH": str(directory)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def measure_case(worker, case):
    print(json.dumps(case), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare_directories(directory):
    """The two processes alternate, so that both get the same noise."""
    with start_worker(ROOT) as new, start_worker(directory) as old:
        for name, case in CASES.items():
            rounds = [
                (measure_case(new, case), measure_case(old, case)) for _ in range(ROUND_COUNT)
            ]
            new_time, old_time = map(median, zip(*rounds, strict=True))
            ratio = median(first / second for first, second in rounds)
            print(f"{name:<32}{new_time:>6.0f} µs against {old_time:>4.0f} µs: {ratio:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("revision", help="a git revision")
    command = ["git", "archive", parser.parse_args().revision, "shadowflow"]
    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.check_output(command, cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        compare_directories(directory)
