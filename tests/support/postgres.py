"""A PostgreSQL cluster of the tests' own, on loopback."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.processes import free_port

PASSWORD = "never-in-a-log"


class Postgres:
    def __init__(self, initdb):
        self._programs, self._port = Path(initdb).resolve().parent, free_port()
        # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
        self._user = "postgres" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="oodguard-postgres-"))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        login = ["--username=guard", "--pwfile=password", "--auth=scram-sha-256"]
        self._run("initdb", "data", "--no-sync", "--encoding=UTF8", "--no-locale", *login)
        self._start()

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    @contextmanager
    def stopped(self):
        self._stop()
        try:
            yield
        finally:
            self._start()

    @contextmanager
    def frozen(self):
        """Keep every connection open and answer nothing, as behind a broken network."""
        master = psutil.Process(int((self._folder / "data/postmaster.pid").read_text().split()[0]))
        master.suspend()
        processes = [master, *master.children()]
        try:
            _each(processes, psutil.Process.suspend)
            yield
        finally:
            _each(processes, psutil.Process.resume)

    def remove(self):
        self._stop()
        shutil.rmtree(self._folder)

    def _url(self, database):
        return f"postgresql://guard:{PASSWORD}@127.0.0.1:{self._port}/{database}"

    def _start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k ''"
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", options)

    def _stop(self):
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def _run(self, name, *arguments):
        command = [self._programs / name, *arguments]
        subprocess.run(
            command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL
        )


def _each(processes, act):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            act(process)
