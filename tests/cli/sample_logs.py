"""Generates logs with real flows, and runs the command on them."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest import mock

import structlog

from shadowflow import ShadowFlow
from shadowflow.cli import main
from shadowflow.testing import run_suite

processors = structlog.processors
RENDERERS = {
    "json": [processors.JSONRenderer()],
    "sorted": [processors.JSONRenderer(sort_keys=True)],
    "renamed": [processors.EventRenamer("message"), processors.JSONRenderer()],
    "console": [structlog.dev.ConsoleRenderer(colors=False)],
    "colors": [structlog.dev.ConsoleRenderer(colors=True)],
    "key_value": [processors.KeyValueRenderer()],
    "logfmt": [processors.LogfmtRenderer()],
}


def create_logger(lines, renderer="json"):
    """Return a logger that appends to `lines`."""
    methods = dict.fromkeys(("info", "warning", "error"), lambda _, line: lines.append(line))
    return structlog.wrap_logger(
        type("Sink", (), methods)(),
        [processors.add_log_level, processors.TimeStamper("iso"), *RENDERERS[renderer]],
        wrapper_class=structlog.make_filtering_bound_logger(20),
    )


def generate_log(pairs, name="shop", renderer="json", **options):
    """Return the log lines of one comparison for each pair of results."""
    lines = []
    flow = ShadowFlow(name, 100, logger=create_logger(lines, renderer), **options)
    run_suite(flow, lambda n: pairs[n][0], lambda n: pairs[n][1], range(len(pairs)))
    return lines


def wrap_in_docker_json(line):
    return json.dumps(
        {"log": line + "\n", "stream": "stderr", "time": "2031-03-09T06:00:00.1234567Z"}
    )


def run_main(log, *args):
    """Run a command on a log, in this process. `log` is a string or a list of lines."""
    text = log if isinstance(log, str) else "".join(f"{line}\n" for line in log)
    stdin, stdout, stderr = (
        io.TextIOWrapper(io.BytesIO(text.encode())),
        io.StringIO(),
        io.StringIO(),
    )
    with mock.patch("sys.stdin", stdin), redirect_stdout(stdout), redirect_stderr(stderr):
        status = main([*map(str, args)])
    return CompletedProcess(args, status, stdout.getvalue(), stderr.getvalue())


def get_report(log, *args):
    process = run_main(log, "report", "--json", *args)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)
