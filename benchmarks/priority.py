"""How much a concurrent shadow slows live requests."""

import socket
import threading
import time
from statistics import median

import harness
from harness import create_flow

import shadowflow

stop_event = threading.Event()


def consume_cpu(steps):
    return sum(n * n for n in range(steps))


def spin_until_stopped():
    while not stop_event.is_set():
        consume_cpu(1000)
    return 0


def view_with_waits():
    """Eight waits of half a millisecond, as for a database, with a little work between them."""
    for _ in range(8):
        time.sleep(0.0005)
        consume_cpu(2000)


def cpu_bound_view():
    consume_cpu(100_000)
    with socket.socket():  # a system call, as writing the response is
        time.sleep(0.0001)


def measure_median_latency(view, calls=40):
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        view()
        times.append(time.perf_counter() - start)
    return median(times)


def measure_slowdown(view):
    flow, ratios = create_flow(timeout=None), []
    for _ in range(5):
        baseline = measure_median_latency(view)
        stop_event.clear()
        flow.compare(int, spin_until_stopped)
        ratios.append(measure_median_latency(view) / baseline)
        stop_event.set()
        flow.wait()
    return median(ratios)


def measure_throughput(flow, seconds=1.0):
    def serve_requests():
        while time.monotonic() < end:
            results.append(
                flow.compare(lambda: consume_cpu(100_000) and 0, lambda: time.sleep(0.02) or 0)
            )

    results, end = [], time.monotonic() + seconds
    threads = [threading.Thread(target=serve_requests) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    flow.wait()
    return len(results)


if __name__ == "__main__":
    print(harness.describe_machine())
    for view in view_with_waits, cpu_bound_view:
        print(f"p50 of {view.__name__}, with a CPU-bound shadow: {measure_slowdown(view):.2f}x")
    for budget in None, 0.05:
        unsampled_flow, sampled_flow = create_flow(0), create_flow()
        shadowflow.configure(cpu_budget=budget)
        for _ in range(20 if budget else 0):  # exhaust the initial burst
            measure_throughput(sampled_flow)
        ratio = median(
            measure_throughput(sampled_flow) / measure_throughput(unsampled_flow) for _ in range(5)
        )
        print(f"throughput of four busy threads, cpu_budget={budget}: {ratio:.2f}x", end=" ")
        print(f"({sampled_flow.stats.match} of {sampled_flow.stats.sampled} compared)")
