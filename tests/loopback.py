"""HTTP, HTTPS and SMTP servers on loopback, which record what they receive."""

import gzip
import json
import select
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from databases import find_free_port


class ReceivedRequest(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    """Each response contains its request's number, which exposes a duplicate request."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_args):
        pass

    def handle(self):
        self.server.connections += 1
        with suppress(OSError):
            super().handle()

    def _read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _handle_request(self):
        received = self.server.received
        received.append(
            ReceivedRequest(self.command, self.path, dict(self.headers), self._read_body())
        )
        route, number = self.path.partition("?")[0], len(received)
        status, headers = 200, {"Content-Type": "application/json"}
        data = {"number": number}
        if route == "/echo":
            data = {name: self.headers[name] for name in ("Authorization", "Cookie", "Range")}
        body = json.dumps(data).encode()
        if route == "/hang":
            self.server.release.wait(60)
        if route in ("/hang", "/drop"):
            self.close_connection = True
            return
        if route == "/login":
            headers["Set-Cookie"] = f"sid=secret-cookie-{number}; Path=/"
        elif route == "/redirect":
            status, headers["Location"] = 302, "/data"
        elif route == "/missing" or (route == "/flaky" and number < 3):
            status = 404 if route == "/missing" else 503
        elif route == "/gzip" and "gzip" in self.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        elif route.startswith("/empty"):
            body = b""
        elif route == "/large":
            body = b"%d\n" % number + (b"line " * 199 + b"\n") * 1000
        self.send_response(status)
        if route in ("/chunks", "/slow"):
            headers["Transfer-Encoding"] = "chunked"
        elif route != "/unsized":
            headers["Content-Length"] = len(body) + 10 * (route == "/cut")
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection |= route in ("/cut", "/unsized")
        if "Transfer-Encoding" in headers:
            for part in b"%d\n" % number, b"two\n", b"three\n", b"":
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
                if route == "/slow":
                    self.server.release.wait(60)
        elif self.command != "HEAD":
            self.wfile.write(body)

    def do_CONNECT(self):
        """Act as a proxy, to loopback only."""
        self.server.received.append(ReceivedRequest("CONNECT", self.path, {}, b""))
        with socket.create_connection(("127.0.0.1", int(self.path.partition(":")[2]))) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {upstream: self.connection, self.connection: upstream}
            while data := (ready := select.select(list(peers), [], [])[0][0]).recv(65536):
                peers[ready].sendall(data)
        self.close_connection = True

    do_GET = do_HEAD = do_OPTIONS = do_POST = do_PUT = do_DELETE = _handle_request


def _create_tls_context(authority):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


@contextmanager
def run_http_server(secure=False):
    """Yield a server with its `url`, `received` requests, and for HTTPS its `ca` file."""
    authority = trustme.CA()
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server,
        authority.cert_pem.tempfile() as server.ca,
    ):
        if secure:
            server.socket = _create_tls_context(authority).wrap_socket(
                server.socket, server_side=True
            )
        server.url = f"http{'s' * secure}://127.0.0.1:{server.server_port}"
        server.received, server.connections, server.release = [], 0, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.002], daemon=True).start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()


class _Mailbox:
    def __init__(self):
        self.port, self.received, self.ehlo_count, self.login_count = find_free_port(), [], 0, 0

    async def handle_EHLO(self, _server, session, _envelope, hostname, responses):
        session.host_name = hostname
        self.ehlo_count += 1
        return responses

    async def handle_RCPT(self, _server, _session, envelope, address, _options):
        if address.startswith("nobody"):
            return "550 no such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server, _session, envelope):
        self.received.append(envelope)
        return "250 OK"

    def authenticate(self, _server, _session, _envelope, _mechanism, credentials):
        self.login_count += 1
        return AuthResult(success=credentials.password == b"secret-password", handled=False)


@contextmanager
def run_smtp_server():
    """Yield a mailbox with its `port` and `received` messages. It supports STARTTLS and AUTH."""
    mailbox = _Mailbox()
    controller = Controller(
        mailbox,
        "127.0.0.1",
        mailbox.port,
        server_hostname="localhost",
        tls_context=_create_tls_context(trustme.CA()),
        authenticator=mailbox.authenticate,
    )
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()
