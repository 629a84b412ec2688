"""A million sampled calls from 8 threads: memory and threads stay flat, then the threads end."""

import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import harness

flow = harness.create_flow()
result = harness.create_orders(1000, has_rich_types=True)
candidate_results = [harness.rebuild_value(result), harness.change_one_leaf(result), None]


def run_calls(count):
    for n in range(count):
        flow.compare(lambda _: result, lambda m: candidate_results[m % 3] or 1 / 0, n)
        time.sleep(0)  # as a request's I/O would; without it nearly every call is dropped


print(harness.describe_machine())
with ThreadPoolExecutor(8) as callers:
    for _ in range(10):
        list(callers.map(run_calls, [12_500] * 8))
        flow.wait()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak /= 2**20 if sys.platform == "darwin" else 2**10
        stats, thread_count = flow.stats, threading.active_count()
        print(f"sampled {stats.sampled:>9,}  dropped {stats.dropped:>7,}", end="  ")
        print(f"peak memory {peak:.1f} MiB  threads {thread_count}", flush=True)
end_time = time.monotonic()
for thread in set(threading.enumerate()) - {threading.main_thread()}:
    thread.join(60)
print(f"{time.monotonic() - end_time:.1f} s after the last call: {threading.active_count()} thread")
