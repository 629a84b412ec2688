"""The Oscar shop's backing services, and an HTTP client for it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psycopg
import redis
import requests
from loopback import run_smtp_server

ADDRESS = {
    "first_name": "Test",
    "last_name": "Shopper",
    "line1": "1 High Street",
    "line4": "London",
    "postcode": "N1 9GU",
    "country": "GB",
}


class _PaymentHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        charges = self.server.charges
        charges.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(201)
        self.end_headers()
        self.wfile.write(json.dumps({"id": f"ch_{len(charges)}"}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def start_services(postgresql_url, redis_url):
    """Populate a new database, and start the payment service and the mail server."""
    database = postgresql_url.replace("+psycopg", "")
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute("drop database if exists oscar with (force)")
        connection.execute("create database oscar")
    with ExitStack() as stack:
        payments = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _PaymentHandler))
        payments.charges = []
        threading.Thread(target=payments.serve_forever).start()
        stack.callback(payments.shutdown)
        mailbox = stack.enter_context(run_smtp_server())
        env = {
            "SHOP_DATABASE": f"{database.rpartition('/')[0]}/oscar",
            "SHOP_REDIS": redis_url,
            "SHOP_SMTP_PORT": str(mailbox.port),
            "SHOP_PAYMENTS": f"http://127.0.0.1:{payments.server_port}/charges",
            "SHOP_MEDIA": stack.enter_context(tempfile.TemporaryDirectory()),
        }
        command = [sys.executable, "-Wignore", "-m", "oscar_shop.populate"]
        subprocess.run(command, cwd=Path(__file__).parent, env={**os.environ, **env}, check=True)
        yield SimpleNamespace(
            env=env,
            charges=payments.charges,
            mail=mailbox.received,
            redis=stack.enter_context(redis.Redis.from_url(redis_url)),
            database=stack.enter_context(psycopg.connect(env["SHOP_DATABASE"], autocommit=True)),
        )


class ShopClient:
    """A client that follows no redirect, and fails on an error page."""

    def __init__(self, port):
        self._base_url, self._session = f"http://127.0.0.1:{port}", requests.Session()
        self._session.trust_env = False

    def send_request(self, method, path, status=(200, 201, 204, 302), **options):
        token = {"X-CSRFToken": self._session.cookies.get("csrftoken", "")}
        headers = {**token, **options.pop("headers", {})}
        response = self._session.request(
            method, self._base_url + path, headers=headers, allow_redirects=False, **options
        )
        assert response.status_code in status, (path, response.status_code)
        return response

    def get(self, path, **options):
        return self.send_request("GET", path, **options)

    def post(self, path, data=None, **options):
        return self.send_request("POST", path, data=data, **{"status": (302,), **options})

    def log_in(self, name):
        self.get("/accounts/login/")
        form = {"login-username": f"{name}@example.com", "login-password": "secret"}
        self.post("/accounts/login/", {**form, "login_submit": "1"})
        return self

    def fill_basket(self, book=1, quantity=2):
        self.post(f"/basket/add/{book}/", {"quantity": quantity})

    def check_out(self, **form):
        self.post("/checkout/shipping-address/", ADDRESS)
        self.get("/checkout/shipping-method/")
        response = self.post("/checkout/preview/", {"action": "place_order", **form})
        assert re.search("thank-you", response.headers["Location"])
