"""Helpers that the tests share."""

import base64
import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path
from types import ModuleType

import pytest
import structlog

from shadowflow import ShadowFlow
from shadowflow.testing import run_suite

ROOT = Path(__file__).parent.parent


class ObservedFlow(ShadowFlow):
    """A flow that keeps its log lines and comparisons. `hang` blocks until the test ends."""

    def __init__(self, percentage, hooks=(), **options):
        self.lines, self.comparisons = [], []
        self.release = threading.Event()
        options.setdefault("logger", structlog.wrap_logger(None, [self._store_line]).bind())
        super().__init__("test", percentage, hooks=[self.comparisons.append, *hooks], **options)

    def _store_line(self, _logger, level, event):
        self.lines.append({**event, "level": level})
        raise structlog.DropEvent

    def hang(self, *_args, **_kwargs):
        self.release.wait(120)

    def get_events(self, name):
        assert self.wait(60)
        return [line for line in self.lines if line["event"] == f"shadowflow.{name}"]

    @property
    def line(self):
        [line] = self.get_events("comparison")
        return line

    @property
    def outcomes(self):
        return [line["outcome"] for line in self.get_events("comparison")]

    @property
    def drops(self):
        totals = {}
        for line in self.get_events("dropped"):
            totals[line["reason"]] = totals.get(line["reason"], 0) + line["dropped"]
        return totals

    @property
    def payload(self):
        token = "".join(line["payload_text"] for line in self.get_events("payload"))
        return json.loads(base64.b64decode(token or self.line["encrypted_values"]))


def compare_values(current, candidate, **options):
    """Compare two values through the public interface."""
    functions = (lambda _: current), (lambda _: candidate)
    options["share"] = [*functions, *options.get("share", ())]  # the values, and not copies
    flow = ShadowFlow(
        "test", 0, logger=structlog.wrap_logger(structlog.ReturnLogger(), []), **options
    )
    [comparison] = run_suite(flow, *functions, [None])
    return comparison


def get_paths(comparison):
    return [difference.path for difference in comparison.differences]


def create_failing_function(error):
    def function(*_args, **_kwargs):
        raise error

    return function


def create_module(source, **variables):
    """Run `source` as a new module of the application, which replaces the previous one."""
    module = sys.modules["legacy"] = ModuleType("legacy")
    vars(module).update(variables)
    exec(compile(textwrap.dedent(source), "legacy.py", "exec"), vars(module))
    return module


def wait_until(condition, timeout=60):
    """Wait for a state that has no event of its own, such as another process's."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition was not met in time"
        time.sleep(0.01)
    return value


def skip_unless_ci(program):
    """Skip a test on a machine that lacks a program, but never in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def run_python(source, *args, env=None, check=True, cwd=None):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    env = {**os.environ, **(env or {})}
    process = subprocess.run(command, capture_output=True, text=True, timeout=90, env=env, cwd=cwd)
    assert not check or process.returncode == 0, process.stderr
    return process


def run_cli(*args, stdin=b"", env=None, cwd=None):
    process = subprocess.run(
        [sys.executable, "-m", "shadowflow", *map(str, args)],
        input=stdin,
        capture_output=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
    )
    process.stdout, process.stderr = process.stdout.decode(), process.stderr.decode()
    return process


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]
