"""A shadow uses no socket, queue, file or C client that it did not create."""

import csv
import io
import json
import locale
import multiprocessing
import os
import queue
import signal
import socket
import sqlite3
import sys
import threading
from concurrent import interpreters
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import pytest
from confluent_kafka import Producer
from lxml import etree
from support import run_python

from shadowflow import NoopEncryptionService, effects

live = {}  # a module's variables are not copied, so the guards are all that protects these


def assert_blocked(flow, operation, remedy="effects."):
    def candidate():
        with suppress(BaseException):
            operation()
        return 0

    flow.compare(int, candidate)
    assert flow.line["outcome"] == "error", flow.line
    assert remedy in flow.line["reason"]
    assert flow.line["error_location"].startswith(__file__)


@pytest.mark.parametrize(
    "operation",
    [
        lambda: live["socket"].recv(10),
        lambda: live["socket"].makefile("rb").read(4),
        lambda: live["socket"].close(),
        lambda: live["socket"].shutdown(socket.SHUT_RDWR),
        lambda: live["socket"].settimeout(0),
        lambda: live["send"](b"shadow"),
        lambda: os.write(live["descriptor"], b"shadow"),
    ],
)
def test_live_socket_stays_usable(create_flow, operation):
    client, peer = socket.socketpair()
    with client, peer:
        send = super(socket.socket, client).sendall  # as if it was bound before the first flow
        live.update(socket=client, send=send, descriptor=client.fileno())
        peer.sendall(b"ping")
        assert_blocked(create_flow(), operation)
        client.sendall(b"pong")
        assert (client.recv(10), peer.recv(10), client.gettimeout()) == (b"ping", b"pong", None)


def test_error_handler_of_a_client_does_not_run(create_flow):
    def send_command():
        try:
            live["socket"].sendall(b"get")
        except Exception:
            handled.set()

    flow, handled = create_flow(), threading.Event()
    live["socket"], peer = socket.socketpair()
    with live["socket"], peer:
        flow.compare(send_command, send_command)
        assert (flow.outcomes, handled.is_set()) == (["error"], False)


def test_datagram_query_is_blocked_instead_of_awaited(create_flow):
    def send_query():
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.sendmsg([b"query"], [], 0, address)
            client.recv(10)

    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.setblocking(False)
        address = server.getsockname()
        assert_blocked(create_flow(), send_query)
        with pytest.raises(BlockingIOError):
            server.recv(10)


@pytest.mark.parametrize(
    "create_queue",
    [queue.Queue, queue.SimpleQueue, multiprocessing.Queue, multiprocessing.SimpleQueue],
)
@pytest.mark.parametrize("operation", [lambda: live["jobs"].get(), lambda: live["jobs"].put(0)])
def test_live_queue_keeps_its_items(create_flow, create_queue, operation):
    jobs = live["jobs"] = create_queue()
    jobs.put(1)
    assert_blocked(create_flow(), operation, "share")
    jobs.put(2)
    assert [jobs.get(), jobs.get()] == [1, 2]


def close_by_with():
    with live["file"]:
        pass


@pytest.mark.parametrize(
    "operation",
    [
        lambda: live["file"].write("shadow"),
        lambda: live["file"].readline(),
        lambda: live["file"].seek(0),
        lambda: [*live["file"]],
        lambda: print("shadow", file=live["file"]),
        lambda: json.dump("shadow", live["file"]),
        lambda: live["writer"].writerow(["shadow"]),
        close_by_with,
    ],
)
def test_live_file_is_unchanged_and_named_only_in_the_payload(create_flow, tmp_path, operation):
    path, flow = tmp_path / "ann.csv", create_flow(encryption=NoopEncryptionService())
    path.write_text("a\nb\n")
    with path.open("r+") as live["file"]:
        live["writer"] = csv.writer(live["file"])
        assert_blocked(flow, operation)
        assert live["file"].read() == "a\nb\n"
    assert path.read_text() == "a\nb\n"
    assert "ann.csv" not in flow.line["reason"]
    assert flow.payload["error"]["message"].endswith(("ann.csv)", ".live)"))


@pytest.mark.parametrize(
    "operation", [lambda: input(), lambda: sys.stdin.read(), lambda: json.load(sys.stdin)]
)
def test_stdin_is_not_read(create_flow, monkeypatch, operation):
    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n"))
    assert_blocked(create_flow(), operation)
    assert sys.stdin.read() == "1\n"


def test_bare_sqlite_connection_and_attached_file_are_unchanged(create_flow, tmp_path):
    def insert_through_attach():
        with closing(sqlite3.connect("file::memory:", uri=True, autocommit=True)) as own:
            own.execute("ATTACH ? AS shop", [str(tmp_path / "shop.db")])
            own.execute("INSERT INTO shop.orders VALUES (1)")

    with closing(sqlite3.connect(tmp_path / "shop.db", check_same_thread=False)) as live["db"]:
        live["db"].execute("CREATE TABLE orders (id)")
        for insert in (
            lambda: live["db"].execute("INSERT INTO orders VALUES (1)"),
            insert_through_attach,
        ):
            assert_blocked(create_flow(), insert, "effects.database")
        assert live["db"].execute("SELECT * FROM orders").fetchall() == []


def test_shadow_may_use_what_it_creates(create_flow):
    def use_own_resources():
        jobs, buffer, (client, peer) = queue.SimpleQueue(), io.BytesIO(), socket.socketpair()
        with client, peer, closing(sqlite3.connect("file::memory:", uri=True)) as database:
            client.sendall(b"ping")
            jobs.put(peer.recv(4))
            etree.ElementTree(etree.Element("feed")).write(buffer)
            return jobs.get(), buffer.getvalue(), database.execute("SELECT 1").fetchall()

    flow = create_flow()
    flow.compare(use_own_resources, use_own_resources)
    assert flow.outcomes == ["match"], flow.line


@pytest.mark.parametrize(
    "write",
    [
        lambda path: etree.ElementTree(etree.Element("feed")).write(path),
        lambda path: etree.ElementTree(etree.Element("feed")).write(f"{path}.xml"),
        lambda path: os.mkfifo(path),
        lambda path: interpreters.create().exec(f"open({path!r}, 'w').close()"),
    ],
)
def test_file_is_not_written_from_c(create_flow, tmp_path, write):
    path = str(tmp_path / "feed")
    assert_blocked(create_flow(), lambda: write(path))
    assert not list(tmp_path.iterdir())


def test_grpc_call_is_blocked_unless_it_is_declared(create_flow):
    def charge_card(cents):
        return live["charge"](cents, timeout=30)

    charges, server = [], grpc.server(ThreadPoolExecutor(1))
    handler = grpc.unary_unary_rpc_method_handler(lambda body, _: charges.append(body) or b"ok")
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("Bank", {"Pay": handler})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        live["charge"], flow = channel.unary_unary("/Bank/Pay"), create_flow()
        assert_blocked(create_flow(), lambda: charge_card(b"1"))
        flow.compare(effects.writes(charge_card), effects.writes(charge_card), b"2")
        assert flow.outcomes == ["match"]
    server.stop(0).wait()
    assert charges == [b"2"]


def test_kafka_message_is_not_produced(create_flow):
    live["producer"] = Producer({"test.mock.num.brokers": 1})  # a broker inside this process
    delivered = []
    assert_blocked(
        create_flow(),
        lambda: live["producer"].produce(
            "orders", b"1", on_delivery=lambda *_: delivered.append(1)
        ),
    )
    assert (live.pop("producer").flush(30), delivered) == (0, [])


@pytest.mark.parametrize(
    "change",
    [
        lambda: signal.alarm(0),
        lambda: signal.raise_signal(signal.SIGTERM),
        lambda: sys.setrecursionlimit(100),
        lambda: socket.setdefaulttimeout(1),
        lambda: locale.setlocale(locale.LC_ALL, "C"),
        lambda: os.umask(0o777),
        lambda: os._exit(1),
    ],
)
def test_interpreter_setting_is_blocked(create_flow, change):
    assert_blocked(create_flow(), change, "whole process")


def test_amqp_connection_that_precedes_the_first_flow_sends_nothing():
    run_python("""
        import socket
        from amqp.transport import TCPTransport
        server = socket.create_server(("127.0.0.1", 0))
        transport = TCPTransport("127.0.0.1:%d" % server.getsockname()[1])
        transport.connect()
        peer = server.accept()[0]
        peer.recv(8)
        import shadowflow
        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(int, lambda: transport.write(b"shadow"))
        assert flow.wait() and flow.stats.error == 1
        transport.write(b"live")
        assert peer.recv(100) == b"live"
    """)


@pytest.mark.parametrize("directories", ["tempfile._candidate_tempdir_list()", "['/nonexistent']"])
def test_temporary_directory_may_be_reset_or_missing(directories):
    run_python(f"""
        import contextlib, tempfile, shadowflow
        directories = {directories}
        tempfile._candidate_tempdir_list = lambda: directories
        def find_directory():
            with contextlib.suppress(OSError):
                tempfile.gettempdir()
            return 0
        flow = shadowflow.ShadowFlow("f", 100)
        for _ in range(2):
            tempfile.tempdir = None
            flow.compare(find_directory, int)
            assert flow.wait()
        assert flow.stats.match == 2, flow.stats
    """)
