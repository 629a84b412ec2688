"""Temporary database servers on loopback."""

import glob
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy
from support import skip_unless_ci, wait_until

_log_paths = {}


class Comparer:
    """Like `flow.compare`, but returns the outcome and the paths. `flow` is the last flow."""

    def __init__(self, create_flow, **options):
        self._create_flow, self._options = create_flow, options

    def __call__(self, current, candidate, *args):
        self.flow = self._create_flow(plaintext_paths=True, **self._options)
        self.flow.compare(current, candidate, *args)
        print(self.flow.line)  # shown if the test fails
        return (self.flow.line["outcome"], *self.flow.line.get("paths", ()))


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def _find_program(name):
    directories = [
        *sorted(glob.glob("/usr/lib/postgresql/*/bin"))[::-1],
        os.environ["PATH"],
        "/usr/sbin",
    ]
    return shutil.which(name, path=os.pathsep.join(directories)) or skip_unless_ci(name)


def run_query(url, sql):
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        result = connection.exec_driver_sql(sql)
        return [tuple(row) for row in result] if result.returns_rows else None


def count_other_connections(url):
    """Count the server's connections, excluding the one that runs this query."""
    if url.startswith("postgresql"):
        source = (
            "pg_stat_activity where backend_type = 'client backend' and pid <> pg_backend_pid()"
        )
    else:
        source = "information_schema.processlist where db = 'test' and id <> connection_id()"
    return run_query(url, f"select count(*) from {source}")[0][0]


@contextmanager
def capture_statements(url):
    """Yield a list, which is filled on exit with the statements in the server's log."""
    received = []
    if url.startswith("postgresql"):
        engine = sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT")

        def set_log_level(level):
            with engine.connect() as connection:
                connection.exec_driver_sql(f"alter system set log_statement = '{level}'")
                connection.exec_driver_sql("select pg_reload_conf()")
            engine.dispose()
            wait_until(lambda: run_query(url, "show log_statement") == [(level,)])

        set_log_level("all")
        start = _log_paths[url].stat().st_size
        try:
            yield received
            text = _log_paths[url].read_bytes()[start:].decode()
            received += re.findall(r"(?:statement|execute \S+): (.*)", text)
        finally:
            set_log_level("none")
    else:
        run_query(url, "truncate mysql.general_log")
        run_query(url, "set global log_output = 'TABLE', global general_log = 1")
        try:
            yield received
        finally:
            run_query(url, "set global general_log = 0")
        received += [text for (text,) in run_query(url, "select argument from mysql.general_log")]


@contextmanager
def _run_server(url, build_commands, stop_signal):
    with tempfile.TemporaryDirectory() as directory:
        user = "nobody" if os.geteuid() == 0 else None  # neither server runs as root
        if user:
            shutil.chown(directory, user)
        *setup_commands, server_command = build_commands(directory)
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": directory}
        for command in setup_commands:
            subprocess.run(command, user=user, check=True, **options)
        log_file = open(f"{directory}/log", "wb")  # noqa: SIM115
        _log_paths[url] = Path(log_file.name)
        with (
            log_file,
            subprocess.Popen(server_command, user=user, **options | {"stderr": log_file}) as server,
        ):

            def is_ready():
                assert server.poll() is None, "the database server stopped"
                with suppress(sqlalchemy.exc.OperationalError):
                    return run_query(url, "select 1")

            try:
                wait_until(is_ready)
                yield url
            finally:
                server.send_signal(stop_signal)


def run_postgresql():
    port = find_free_port()

    def build_commands(directory):
        data = f"{directory}/data"
        yield [_find_program("initdb"), "-D", data, "-U", "test", "-A", "trust", "-E", "UTF8", "-N"]
        yield [
            _find_program("postgres"),
            "-D",
            data,
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
            "-F",
        ]

    return _run_server(
        f"postgresql+psycopg://test@127.0.0.1:{port}/postgres", build_commands, signal.SIGINT
    )


def run_pgbouncer(server_url):
    """A pooler in transaction mode, with one server connection."""
    port, server = find_free_port(), sqlalchemy.make_url(server_url)

    def build_commands(directory):
        Path(directory, "pooler.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={server.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        yield [_find_program("pgbouncer"), "pooler.ini"]

    return _run_server(
        f"postgresql+psycopg://test@127.0.0.1:{port}/postgres", build_commands, signal.SIGKILL
    )


def run_mariadb():
    port = find_free_port()

    def build_commands(directory):
        common = ["--no-defaults", f"--datadir={directory}/data", "--innodb-log-file-size=8M"]
        yield [_find_program("mariadb-install-db"), *common]
        listen = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={directory}/socket"]
        yield [_find_program("mariadbd"), *common, *listen, "--skip-grant-tables"]

    return _run_server(
        f"mysql+pymysql://root@127.0.0.1:{port}/test", build_commands, signal.SIGKILL
    )


@contextmanager
def run_redis():
    port = find_free_port()
    server_command = [
        _find_program("redis-server"),
        "--bind",
        "127.0.0.1",
        "--port",
        str(port),
        "--save",
        "",
    ]
    with subprocess.Popen(
        server_command, stdout=subprocess.DEVNULL, cwd=tempfile.gettempdir()
    ) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_listening(port))
            assert server.poll() is None, "the Redis server stopped"
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.kill()
