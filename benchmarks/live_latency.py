"""The latency of a 5 ms view under gunicorn, while each request is sampled for a 20 ms candidate.

python benchmarks/live_latency.py [SECONDS]

One client sends requests back to back to one sync worker. The view computes for 5 ms. Each
setting gets a fresh server and `SECONDS` of requests, start-up burst included.
"""

import http.client
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import quantiles

import harness

import shadowflow


def consume_cpu(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(200))
    return 1


def create_app(tool, kind):
    if tool == "cpu_budget=0.01":
        shadowflow.configure(cpu_budget=0.01)
    flow = shadowflow.ShadowFlow("live", 100 * (tool != "none"), logger=harness.LOGGER)
    compare = harness.Laboratory().compare if tool == "laboratory" else flow.compare
    candidate = {"cpu": lambda: consume_cpu(0.02), "io": lambda: time.sleep(0.02) or 1}[kind]

    def app(_environ, start_response):
        compare(lambda: consume_cpu(0.005), candidate)
        start_response("200 OK", [])
        return [str(flow.stats.match).encode()]

    return app


def measure_latency(tool, kind, seconds):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["-b", f"fd://{listener.fileno()}", "--log-level", "error"]
        command = [
            sys.executable,
            "-m",
            "gunicorn",
            *options,
            f"live_latency:create_app{tool, kind}",
        ]
        directory = Path(__file__).parent
        with subprocess.Popen(command, cwd=directory, pass_fds=[listener.fileno()]) as server:

            def send_request():
                client = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
                start = time.perf_counter()
                client.request("GET", "/")
                compared_count = int(client.getresponse().read())
                client.close()
                return (time.perf_counter() - start) * 1000, compared_count

            try:
                send_request()  # waits for the worker to start
                samples, end = [], time.monotonic() + seconds
                while time.monotonic() < end:
                    samples.append(send_request())
            finally:
                server.terminate()
    percentiles = quantiles([latency for latency, _ in samples], n=1000)
    return [percentiles[499], percentiles[989], percentiles[998]], len(samples), samples[-1][1]


if __name__ == "__main__":
    duration = float(sys.argv[1]) if len(sys.argv) > 1 else 30
    print(harness.describe_machine())
    print(
        f"{'':<27}", *(f"{p + ', ms':>17}" for p in ("p50", "p99", "p99.9")), " requests  compared"
    )
    baseline = None
    for tool in ("none", "shadowflow", "cpu_budget=0.01", "laboratory"):
        for kind in ("cpu", "io")[: 1 + (tool in ("shadowflow", "laboratory"))]:
            times, request_count, compared_count = measure_latency(tool, kind, duration)
            baseline = baseline or times
            name = "no shadowing" if tool == "none" else f"{tool}, {kind}-bound"
            cells = [
                f"{latency:.1f} ({latency / base:.2f}x)"
                for latency, base in zip(times, baseline, strict=True)
            ]
            compared_count = request_count if tool == "laboratory" else compared_count
            print(
                f"{name:<27}",
                *(f"{cell:>17}" for cell in cells),
                f"{request_count:>9}{compared_count:>10}",
            )
