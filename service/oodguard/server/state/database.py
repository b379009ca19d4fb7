"""The state database: SQLite in a folder, or PostgreSQL. All that differs between them is here."""

import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from oodguard.errors import StateError, UsageError
from oodguard.server.state import migrations

DATABASE_FILE = "state.sqlite3"
POSTGRESQL_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")
PATIENCE_SECONDS = 5
READ_ONLY_TRANSACTION = "25006"
_HOST = r"(?:\[[^\]/@]+\]|[^\[\]:/?@,]+)(?::\d+)?"
SEVERAL_HOSTS = re.compile(rf"[^/]+//(?:[^@]*@)?+({_HOST}(?:,{_HOST})+)(?=[/?]|$)")


class Database:
    """Its tables are made on first use, so a server can start while PostgreSQL is down."""

    def __init__(self, place: Path | str) -> None:
        self.remote = isinstance(place, str)
        self._engine = _postgresql(place) if isinstance(place, str) else _sqlite(place)
        self._prepared = False

    @contextmanager
    def transaction(self) -> Iterator[sql.Connection]:
        if not self._prepared:
            self._prepare()
        with self._begin() as connection:
            yield connection

    @contextmanager
    def exclusive_transaction(self, lock: int) -> Iterator[sql.Connection]:
        """A transaction that runs alone among those of any process that name the same lock."""
        with self.transaction() as connection:
            if self.remote:
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(lock)))
            else:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def rows(self, query: sql.Select[Any]) -> list[sql.Row[Any]]:
        with self.transaction() as connection:
            return list(connection.execute(query))

    def insert(self, row: sql.Insert) -> bool:
        """Commit a row durably, or return False if its key is taken. That orders all writers."""
        try:
            with self.transaction() as connection:
                connection.execute(row)
        except sql.exc.IntegrityError:
            return False
        return True

    def _prepare(self) -> None:
        with self._begin() as connection:
            current = migrations.is_current(connection)
        if not current:
            try:
                with self._begin() as connection:
                    migrations.migrate(connection)
            except StateError as error:
                raise StateError(
                    f"{error} Its tables must be created or upgraded: start once with the right "
                    "to do so."
                ) from None
        self._prepared = True

    @contextmanager
    def _begin(self) -> Iterator[sql.Connection]:
        try:
            with (
                self._engine.connect() as connection,
                _deadline(connection) if self.remote else nullcontext(),
                connection.begin(),
            ):
                yield connection
        except sql.exc.IntegrityError:
            raise
        except (sql.exc.DBAPIError, sql.exc.TimeoutError) as error:
            original = getattr(error, "orig", "it is busy")
            if getattr(original, "sqlstate", None) == READ_ONLY_TRANSACTION:
                self._engine.dispose()  # After a failover, only new connections find the primary.
            cause = str(original).partition("\n")[0].rstrip(".")
            if password := self._engine.url.password:
                cause = cause.replace(password, "***")
            raise StateError(f"The state store cannot be used: {cause}.") from None


@contextmanager
def in_turn(lock: threading.Lock) -> Iterator[None]:
    """Hold a lock around the store's work, without queueing for ever behind a store that hangs."""
    if not lock.acquire(timeout=6 * PATIENCE_SECONDS):
        raise StateError("Earlier changes are still waiting for the state store; retry shortly.")
    try:
        yield
    finally:
        lock.release()


def _sqlite(folder: Path) -> sql.Engine:
    path = folder / DATABASE_FILE
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():  # it may come to hold photos
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError as error:
        raise StateError(f"The state folder cannot be made: {error}.") from error
    engine = sql.create_engine(
        sql.URL.create("sqlite", database=str(path)), connect_args={"timeout": PATIENCE_SECONDS}
    )

    @sql.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # FULL leaves the journal's deletion, which is the commit, unsynced.
        connection.execute("PRAGMA synchronous = EXTRA")
        connection.execute("PRAGMA secure_delete = ON")

    return engine


def _postgresql(text: str) -> sql.Engine:
    # The URL holds a password, so no error may quote it. After a bare @, the rest of a password
    # would be taken for the host, which errors do name.
    try:
        url = _parse_url(text)
    except sql.exc.ArgumentError, ValueError:
        url = None
    if url is None or url.drivername not in POSTGRESQL_SCHEMES or text.count("@") > 1:
        raise UsageError(
            "--state takes a folder or postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any @ "
            "in the user or password written as %40."
        )
    query = {
        "connect_timeout": "2",
        "application_name": "oodguard",
        "target_session_attrs": "read-write",
        **url.query,
    }
    return sql.create_engine(
        url.set(drivername="postgresql+psycopg", query=query),
        pool_timeout=PATIENCE_SECONDS,
        connect_args={"prepare_threshold": None},  # poolers may not keep prepared statements
    )


def _parse_url(text: str) -> sql.URL:
    """SQLAlchemy takes libpq's `HOST:PORT,HOST:PORT` only as the options `host` and `port`."""
    several = SEVERAL_HOSTS.match(text)
    if several is None:
        return sql.make_url(text)
    servers = [sql.make_url(f"postgresql://{each}") for each in several[1].split(",")]
    hosts = ",".join(server.host or "" for server in servers)
    ports = ",".join(str(server.port or "") for server in servers)
    rest = sql.make_url(text[: several.start(1)] + text[several.end(1) :])
    return rest.update_query_dict({"host": hosts, "port": ports})


@contextmanager
def _deadline(connection: sql.Connection) -> Iterator[None]:
    """Cut the connection if the server goes silent: libpq has no timeout on an answer."""
    driver: Any = connection.connection.driver_connection
    with socket.socket(fileno=socket.dup(driver.fileno())) as link:

        def cut() -> None:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(PATIENCE_SECONDS, cut)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
