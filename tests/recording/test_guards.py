"""I/O that no integration handles is blocked before it happens, unless the flow allows it."""

import asyncio
import gc
import logging
import logging.handlers
import multiprocessing
import os
import shutil
import socket
import sqlite3
import ssl
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest
import trustme
from loopback import run_http_server
from support import run_python

from shadowflow import ShadowFlow, in_shadow

live = {}  # a module's variables are not copied, so the guards are all that protects these


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        yield server


def suppress_errors(action):
    def candidate():
        with suppress(Exception):
            action()
        return 0

    return candidate


def assert_blocked(flow, remedy):
    assert flow.line["outcome"] == "error"
    assert remedy in flow.line["reason"]


def test_new_connection_is_blocked_even_if_the_error_is_caught(create_flow, listener):
    flow, address = create_flow(), listener.getsockname()
    flow.compare(int, suppress_errors(lambda: socket.create_connection(address)))
    assert_blocked(flow, "host:port in allow")
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()


@pytest.mark.parametrize("secure", [False, True])
def test_open_connection_sends_nothing_and_stays_usable(create_flow, listener, secure):
    client = socket.create_connection(listener.getsockname())
    peer, _ = listener.accept()
    if secure:
        authority, server_context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("localhost").configure_cert(server_context)
        authority.configure_trust(client_context := ssl.create_default_context())
        client, peer = asyncio.run(_perform_handshake(client_context, client, server_context, peer))
    with client, peer:
        flow, live["socket"] = create_flow(), client
        flow.compare(int, suppress_errors(lambda: live["socket"].sendall(b"shadow")))
        assert_blocked(flow, "effects.writes")
        client.sendall(b"live")
        assert peer.recv(100) == b"live"


async def _perform_handshake(client_context, client, server_context, peer):
    return await asyncio.gather(
        asyncio.to_thread(client_context.wrap_socket, client, server_hostname="localhost"),
        asyncio.to_thread(server_context.wrap_socket, peer, server_side=True),
    )


@pytest.mark.parametrize("entry", ["127.0.0.1:{}", "localhost:{}", "*"])
def test_allowed_address_is_reached(create_flow, listener, entry):
    def send_greeting():
        with socket.create_connection(address) as connection:
            connection.sendall(b"hello")
        return 0

    address = listener.getsockname()
    flow = create_flow(allow=[entry.format(address[1])])
    flow.compare(int, send_greeting)
    assert flow.outcomes == ["match"]
    with listener.accept()[0] as accepted:
        assert accepted.recv(100) == b"hello"


def test_datagrams_are_discarded_except_from_log_handlers(create_flow):
    def send_metric():
        with socket.socket(type=socket.SOCK_DGRAM) as statsd:
            statsd.sendto(b"orders:1|c", address)
        logging.getLogger("guarded").error("a line")
        return 0

    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(30)
        flow, address = create_flow(forward_logs=True), server.getsockname()
        logging.getLogger("guarded").addHandler(handler := logging.handlers.SysLogHandler(address))
        with closing(handler):
            flow.compare(int, send_metric)
            assert flow.outcomes == ["match"]
        logging.getLogger("guarded").removeHandler(handler)
        assert b"a line" in server.recv(100)


CHANGES = [
    lambda file: open(file, "w", opener=os.open).close(),
    lambda file: os.open(file, os.O_RDWR),
    lambda file: file.parent.rename(file.parent.with_name("new")),
    lambda file: file.with_name("new").symlink_to(file),
    lambda file: file.chmod(0),
    lambda file: os.truncate(file, 0),
    lambda file: sqlite3.connect(file.with_name("new")),
]


@pytest.mark.parametrize("change", CHANGES, ids=range(len(CHANGES)))
def test_file_change_is_blocked(create_flow, tmp_path, change):
    flow, file = create_flow(), tmp_path / "orders.txt"
    file.write_text("live")
    flow.compare(int, suppress_errors(lambda: change(file)))
    assert_blocked(flow, "effects.")
    assert "orders" not in flow.line["reason"]
    assert [(item.name, item.read_text()) for item in tmp_path.iterdir()] == [
        ("orders.txt", "live")
    ]


def test_temporary_files_reads_and_event_loops_are_allowed(create_flow, tmp_path):
    def use_temporary_files():
        os.makedirs(tmp_path, exist_ok=True)
        with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as unnamed:
            (Path(directory) / "deep").mkdir()
            shutil.copy(__file__, Path(directory) / "deep" / "copy")
            sqlite3.connect(Path(directory) / "scratch.db").close()
            with tempfile.NamedTemporaryFile() as named:
                return named.write(b"ab") + unnamed.write(asyncio.run(asyncio.to_thread(bytes, 3)))

    flow = create_flow()
    assert flow.compare(use_temporary_files, use_temporary_files) == 5
    assert flow.outcomes == ["match"]


def test_allowed_directory_does_not_cover_its_siblings(create_flow, tmp_path):
    (tmp_path / "cache").mkdir()
    flow = create_flow(allow=[tmp_path / "cache"])
    for name in ("cache/a", "cache/../b", "cache-old"):
        flow.compare(lambda _: 1, lambda file: file.write_text("x"), tmp_path / name)
        assert flow.wait()
    assert flow.outcomes == ["match", "mismatch", "mismatch"]
    assert {item.name for item in tmp_path.rglob("*")} == {"cache", "a"}


@pytest.mark.parametrize(
    "start",
    [
        lambda file: subprocess.run(["touch", file]),
        lambda file: os.system(f"touch {file}"),
        lambda file: multiprocessing.get_context("spawn").Process(target=file.touch).start(),
        lambda file: ProcessPoolExecutor().submit(file.touch).result(),
    ],
)
def test_subprocess_is_blocked(create_flow, tmp_path, start):
    flow = create_flow()
    flow.compare(int, suppress_errors(lambda: start(tmp_path / "made")))
    assert_blocked(flow, "program's path in allow")
    assert not list(tmp_path.iterdir())


def test_allowed_program_runs(create_flow):
    flow = create_flow(allow=[shutil.which("echo")])
    flow.compare(lambda: b"hi\n", lambda: subprocess.check_output(["echo", "hi"]))
    assert flow.outcomes == ["match"]


def test_first_import_is_neither_blocked_nor_replayed(create_flow, tmp_path):
    (tmp_path / "eager_module.py").write_text(
        "import pathlib, uuid\nID = uuid.uuid4()\npathlib.Path(__file__ + '.made').touch()"
    )

    def current():
        return __import__("uuid").uuid4()

    def candidate():
        import eager_module  # noqa: F401

        return current()

    flow = create_flow()
    sys.path.append(str(tmp_path))
    served = flow.compare(current, candidate)
    assert flow.outcomes == ["match"]
    sys.path.remove(str(tmp_path))
    assert served != sys.modules["eager_module"].ID
    assert (tmp_path / "eager_module.py.made").exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
@pytest.mark.parametrize("timeout", [60, 0])
def test_forked_child_can_import_a_module_that_a_shadow_was_importing(tmp_path, timeout):
    (tmp_path / "slow.py").write_text(
        "import __main__ as main, os\nmain.importing.set()\n"
        "if os.getpid() == main.parent: main.resume.wait()\nDONE = True"
    )
    source = f"""
        import os, threading, shadowflow
        from shadowflow._runtime import imports
        imports.FORK_TIMEOUT_SECONDS, parent = {timeout}, os.getpid()
        importing, resume = threading.Event(), threading.Event()
        os.register_at_fork(**{{"before" if {timeout} else "after_in_parent": resume.set}})
        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(lambda: True, lambda: __import__("slow").DONE)
        importing.wait()
        if not os.fork():
            os._exit(not __import__("slow").DONE)
        assert os.wait()[1] == 0 and flow.wait() and flow.stats.match == 1
    """
    run_python(source, cwd=tmp_path)


def test_gevent_greenlet_and_socket_are_guarded():
    run_python("""
        import gevent.monkey; gevent.monkey.patch_all()
        import socket, shadowflow
        server = socket.create_server(("127.0.0.1", 0))
        client, peer = socket.create_connection(server.getsockname()), server.accept()[0]
        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(int, lambda: gevent.spawn(client.sendall, b"shadow").join() or 0)
        assert flow.wait() and flow.stats.error == 1
        client.sendall(b"live")
        assert peer.recv(100) == b"live"
    """)


@pytest.mark.parametrize("invalid", ["https://x", ["search.internal"], ["host:port"], [5], ["a/b"]])
def test_invalid_allow_entry_is_named(invalid):
    with pytest.raises((TypeError, ValueError), match="allow takes"):
        ShadowFlow("f", 1, allow=invalid)


def test_url_prefix_covers_whole_segments_of_one_origin():
    covers = ShadowFlow("f", 1, allow=["https://search.test/query"])._options.allowlist.covers_url
    assert all(covers(f"https://search.test{suffix}") for suffix in ("/query", ":443/query/a?q=1"))
    suffixes = (
        "/query-log",
        "/query/../admin",
        "/query/%2e%2e/admin",
        ".evil.test/query",
        ":8/query",
    )
    assert not any(covers(f"https://search.test{suffix}") for suffix in suffixes)


@pytest.mark.parametrize("change", [lambda: os.chdir("/"), lambda: os.environ.update(MODE="new")])
def test_working_directory_and_environment_changes_are_blocked(create_flow, change):
    flow, original = create_flow(), (Path.cwd(), dict(os.environ))
    flow.compare(int, suppress_errors(change))
    assert_blocked(flow, "working directory or environment")
    assert (Path.cwd(), dict(os.environ)) == original


def test_blocked_request_leaves_a_live_http_connection_usable(create_flow):
    def get_page():
        live["http"].request("GET", "/")
        return live["http"].getresponse().read()

    with (
        run_http_server() as server,
        closing(HTTPConnection(*server.server_address)) as live["http"],
    ):
        flow = create_flow()
        flow.compare(get_page, get_page)
        assert_blocked(flow, "host:port in allow")
        assert get_page() == b'{"number": 2}'


def test_shadow_may_use_its_own_thread_pool(create_flow):
    def map_in_pool():
        with ThreadPool(2) as pool:
            return pool.map(abs, [-1, -2])

    flow = create_flow()
    flow.compare(map_in_pool, map_in_pool)
    assert flow.outcomes == ["match"], flow.line


def test_live_finalizer_is_not_blocked_on_a_shadow_thread(create_flow):
    flow, cycle = create_flow(), [tempfile.NamedTemporaryFile()]  # noqa: SIM115
    cycle.append(cycle)
    name = cycle[0].name
    gc.disable()
    try:
        del cycle
        flow.compare(lambda: True, lambda: gc.collect() > 0)
        assert flow.outcomes == ["match"]
    finally:
        gc.enable()
    assert not os.path.exists(name)


def test_omitted_file_change_or_subprocess_is_not_a_match(create_flow, tmp_path, monkeypatch):
    def save_order():
        return os.close(os.open(tmp_path / "order", os.O_CREAT)) or 1

    def write_temporary_file():
        with tempfile.TemporaryDirectory() as directory:
            return Path(directory, "order").write_text("1")

    def get_outcome(current, candidate=lambda: 1, **options):
        flow = create_flow(**options)
        assert flow.compare(current, candidate) == 1
        return flow.line["outcome"]

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert (
        get_outcome(save_order) == get_outcome(lambda: subprocess.call(["false"])) == "uncomparable"
    )
    assert (
        get_outcome(write_temporary_file)
        == get_outcome(save_order, allow=[tmp_path])
        == get_outcome(save_order, ignore=["@"])
        == "match"
    )
    assert get_outcome(save_order, lambda: int(in_shadow()) or save_order()) == "match"
