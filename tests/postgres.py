"""A PostgreSQL server and a PgBouncer of the tests' own, reached by sockets in their folder."""

import contextlib
import glob
import itertools
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

USER = "nobody" if os.name == "posix" and os.geteuid() == 0 else None  # it refuses to run as root


def programs():
    found = [*sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")), shutil.which("initdb")]
    return next((Path(path).resolve().parent for path in found if path), None)


def pgbouncer():
    return shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


class Server:
    def __init__(self, folder):
        self.folder, self.numbers = folder, itertools.count()

    def run(self, program, *arguments):
        command = [programs() / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=USER, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-k {self.folder} -c listen_addresses="
        self.run("pg_ctl", "start", "-l", self.folder / "log", "-o", options)

    def crash(self):
        self.run("pg_ctl", "stop", "-m", "immediate")

    def url(self, name):
        return f"postgresql://postgres:secret@/{name}?host={self.folder}"

    def database(self):
        sql(self.url("postgres"), f"CREATE DATABASE {(name := f'agent{next(self.numbers)}')}")
        return self.url(name)


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory() as folder:
        if USER:
            shutil.chown(folder, USER)
        server = Server(Path(folder))
        server.run("initdb", "--no-sync", "--auth=trust", "--username=postgres")
        server.start()
        try:
            yield server
        finally:
            server.crash()


@contextlib.contextmanager
def pooling(server):
    """In transaction mode, with fewer sessions than the tests have workers. It gives its port."""
    folder, port = server.folder, 6432
    (folder / "pool.ini").write_text(
        f"[databases]\n* = host={folder} user=postgres\n[pgbouncer]\nunix_socket_dir = {folder}\n"
        f"listen_port = {port}\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
        "server_login_retry = 0.1\n"
    )
    with subprocess.Popen([pgbouncer(), "-q", folder / "pool.ini"], user=USER, cwd=folder) as pool:
        try:
            while not (folder / f".s.PGSQL.{port}").exists():
                assert pool.poll() is None
                time.sleep(0.01)
            yield port
        finally:
            pool.kill()


def sql(store, statement):
    """Through the drivers alone, so that what it finds does not depend on our reader."""
    import sqlite3

    import psycopg

    is_url = "://" in store
    connection = (
        psycopg.connect(store, autocommit=True, prepare_threshold=None)
        if is_url
        else sqlite3.connect(store)
    )
    with contextlib.closing(connection):
        cursor = connection.execute(statement)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
        return rows
