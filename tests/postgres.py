"""A PostgreSQL server of the tests' own, reached by a socket in its folder."""

import contextlib
import glob
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

USER = "nobody" if os.name == "posix" and os.geteuid() == 0 else None  # it refuses to run as root


def programs():
    found = [*sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")), shutil.which("initdb")]
    return next((Path(path).resolve().parent for path in found if path), None)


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


def sql(store, statement):
    """Through the drivers alone, so that what it finds does not depend on our reader."""
    import sqlite3

    import psycopg

    is_url = "://" in store
    connection = psycopg.connect(store, autocommit=True) if is_url else sqlite3.connect(store)
    with contextlib.closing(connection):
        cursor = connection.execute(statement)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
        return rows
