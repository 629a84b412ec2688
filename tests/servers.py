"""Real WSGI servers on loopback."""

import http.client
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from databases import find_free_port, is_listening
from support import parse_json_lines, wait_until

APPS = Path(__file__).parent / "apps"


def _build_command(server, app, port):
    name, *options = server.split()
    address = f"127.0.0.1:{port}"
    if name == "gunicorn":
        return [sys.executable, "-m", "gunicorn", "-b", address, *options, app]
    if name == "waitress":
        return [sys.executable, "-m", "waitress", f"--listen={address}", *options, app]
    uwsgi = Path(sys.executable).with_name("pyuwsgi")
    common_options = ["--master", "--die-on-term", "--need-app", "--disable-logging"]
    return [uwsgi, "--http-socket", address, "--module", app, *common_options, *options]


class Server:
    """Runs `server` (its name and options). All of its workers write to one pipe."""

    def __init__(self, server, app, cwd=APPS, **env):
        self.port = find_free_port()
        self._chunks = []
        self.process = subprocess.Popen(
            _build_command(server, app, self.port),
            cwd=cwd,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=lambda: self._chunks.extend(self.process.stdout))
        self._reader.start()

    def __enter__(self):
        wait_until(lambda: self.process.poll() is not None or is_listening(self.port))
        assert self.process.poll() is None, self.output
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._reader.join()
        self.process.stdout.close()

    def request(self, path, body=None):
        client = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            headers = {"Content-Type": "application/json", "Connection": "close"}
            client.request("GET" if body is None else "POST", path, body, headers)
            response = client.getresponse()
            return response.status, response.read().decode()
        finally:
            client.close()

    def stop(self):
        self.process.terminate()
        self.process.wait(60)
        self._reader.join(60)

    @property
    def output(self):
        return b"".join(self._chunks).decode(errors="replace")

    def get_events(self, name):
        # waitress sets up `logging`, which adds a prefix.
        output = re.sub(r"(?m)^[A-Z]+:shadowflow:", "", self.output)
        return [
            event for event in parse_json_lines(output) if event["event"] == f"shadowflow.{name}"
        ]
