"""A PostgreSQL server and a PgBouncer of the tests' own, on loopback."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PASSWORD = "hunter2-secret"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting until {what}."
        time.sleep(0.02)
    return value


class Postgres:
    def __init__(self, port):
        self.port, self._numbers = port, itertools.count()

    def url(self, database="postgres"):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def connect(self, url=None):
        import psycopg

        return psycopg.connect(url or self.url(), autocommit=True)

    def sql(self, statement, url=None):
        with self.connect(url) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_journal(self):
        """The URL of an empty schema, whose connections bear its name."""
        name = f"journal{next(self._numbers)}"
        self.sql(f"CREATE SCHEMA {name}")
        return f"{self.url()}?options=-csearch_path%3D{name}&application_name={name}"

    def connections(self, url):
        query = f"SELECT pid FROM pg_stat_activity WHERE application_name = '{url.rpartition('=')[2]}'"
        return [pid for (pid,) in self.sql(query)]

    def cut(self, url):
        for pid in self.connections(url):
            self.sql(f"SELECT pg_terminate_backend({pid}, 60000)")

    def is_up(self):
        with contextlib.suppress(Exception):
            return self.sql("SELECT 1")


def _binaries():
    folders = [os.environ.get("PATH", "")]
    if shutil.which("pg_config"):
        folders.insert(0, subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True).stdout.strip())
    if not (initdb := shutil.which("initdb", path=os.pathsep.join(folders))):
        pytest.skip("PostgreSQL's initdb was found neither through pg_config nor on PATH")
    return Path(initdb).resolve().parent


def _process_options(folder):
    options = {"cwd": folder, "stdout": subprocess.DEVNULL}
    if os.geteuid() == 0:  # Both programs refuse to run as root.
        shutil.chown(folder, "nobody")
        options |= {"user": "nobody", "group": 65534, "extra_groups": []}
    return options


@contextlib.contextmanager
def run_pgbouncer(server, **settings):
    """A pooler in front of all the server's databases. What this yields is used as the server is."""
    if not (program := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")):
        pytest.skip("pgbouncer is not installed")
    pooler = Postgres(free_port())
    settings |= {"listen_addr": "127.0.0.1", "listen_port": pooler.port, "unix_socket_dir": ""}
    settings |= {"auth_type": "plain", "auth_file": "users"}
    lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
    lines += [f"{name} = {value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"pgbouncer.ini": "\n".join(lines), "users": f'"tester" "{PASSWORD}"'}.items():
            Path(folder, name).write_text(f"{text}\n")
            Path(folder, name).chmod(0o644)
        options = _process_options(folder)
        with subprocess.Popen([program, "pgbouncer.ini"], stderr=subprocess.DEVNULL, **options) as own:
            try:
                wait_until(pooler.is_up, "PgBouncer is up")
                yield pooler
            finally:
                own.kill()


@contextlib.contextmanager
def run_postgres():
    pytest.importorskip("psycopg", reason="the postgres extra is not installed")
    binaries, server = _binaries(), Postgres(free_port())
    with tempfile.TemporaryDirectory() as folder:
        options = _process_options(folder)
        Path(folder, "password").write_text(PASSWORD)
        Path(folder, "password").chmod(0o644)
        setup = "-D data -U tester -A password --pwfile password -E UTF8 --locale C --no-sync"
        subprocess.run([binaries / "initdb", *setup.split()], check=True, **options)
        # A killed client loses nothing by the server not syncing, and no test kills the machine.
        settings = f"-D data -h 127.0.0.1 -p {server.port} -c unix_socket_directories= -c fsync=off"
        with subprocess.Popen([binaries / "postgres", *settings.split()], stderr=subprocess.DEVNULL, **options) as own:
            try:
                wait_until(server.is_up, "PostgreSQL is up")
                yield server
            finally:
                own.send_signal(signal.SIGQUIT)
