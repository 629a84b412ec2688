"""The CPU that recording adds to a Flask request, beside tusk-drift-python-sdk.

Each tool runs in its own process, in a temporary directory. Tusk's export is off, so it writes
its traces to files, and its URL is on loopback.
"""

import os
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

TOOLS = "none", "tusk", "shadowflow", "shadowflow, storing every call"
PATHS = {"1 row of JSON": "/items/1", "200 rows of JSON": "/items/200"}
APPLICATION = """
from flask import Flask

app = Flask(__name__)

@app.get("/items/<int:count>")
def list_items(count):
    return {"items": [{"id": n, "name": f"item {n}", "cents": 7 * n} for n in range(count)]}
"""
REQUEST_COUNT = 300
TUSK_CONFIGURATION = """
recording: {sampling_rate: 1.0, export_spans: false, enable_analytics: false}
tusk_api: {url: "http://127.0.0.1:9"}
"""


def start_tusk():
    os.environ["TUSK_DRIFT_MODE"] = "RECORD"
    from drift import TuskDrift

    sdk = TuskDrift.initialize(env="benchmark", sampling_rate=1.0, log_level="error")
    from shop import app

    sdk.mark_app_as_ready()
    return app, sdk._tracer_provider.force_flush


def start_shadowflow(stores_every_call):
    from harness import create_flow

    from shadowflow import PublicKeyEncryptionService
    from shadowflow._experiment import corpus_files
    from shadowflow.wsgi import ShadowMiddleware

    if stores_every_call:
        corpus_files.MAX_CASES_PER_SIGNATURE = sys.maxsize
    encryption = PublicKeyEncryptionService(Path("shop.pub.pem"))
    flow = create_flow(encryption=encryption, corpus="corpus", max_concurrent=REQUEST_COUNT)
    from shop import app

    def wait():
        assert flow.wait() and not flow.stats.dropped

    return ShadowMiddleware(flow, app), wait


def measure_tool(tool):
    """Print the process's CPU seconds for one request to each path."""
    sys.path.insert(0, os.getcwd())
    if tool == "none":
        from shop import app

        wait = int
    else:
        app, wait = start_tusk() if tool == "tusk" else start_shadowflow(tool != "shadowflow")
    from werkzeug.test import create_environ, run_wsgi_app

    def measure_requests(path):
        environs = [create_environ(path) for _ in range(REQUEST_COUNT)]
        start = time.process_time()
        for environ in environs:
            assert run_wsgi_app(app, environ, buffered=True)[1] == "200 OK"
        wait()
        return (time.process_time() - start) / REQUEST_COUNT

    print(*(min(measure_requests(path) for _ in range(4)) for path in PATHS.values()))


def main():
    from harness import describe_machine

    Path("shop.py").write_text(APPLICATION)
    Path("pyproject.toml").touch()  # Tusk looks for its configuration beside this file
    Path(".tusk").mkdir()
    Path(".tusk/config.yaml").write_text(TUSK_CONFIGURATION)
    subprocess.check_output([sys.executable, "-m", "shadowflow", "keygen", "shop"])
    samples = {tool: [] for tool in TOOLS}
    for tool in TOOLS * 3:
        output = subprocess.check_output([sys.executable, __file__, tool], text=True)
        samples[tool].append(list(map(float, output.split()[-len(PATHS) :])))
    assert any(Path(".tusk/traces").iterdir()) and any(Path("corpus").iterdir())
    print(describe_machine())
    for index, name in enumerate(PATHS):
        seconds = {tool: median(run[index] for run in runs) for tool, runs in samples.items()}
        added = {tool: seconds[tool] - seconds["none"] for tool in TOOLS[1:]}
        print(f"{name}: {seconds['none'] * 1e6:.0f} µs alone")
        for tool, value in added.items():
            print(f"  {tool}: +{value * 1e6:.0f} µs ({value / added['tusk']:.2f} of Tusk's)")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_tool(sys.argv[1])
    else:
        with TemporaryDirectory() as working_directory, chdir(working_directory):
            main()
