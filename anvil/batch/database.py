"""The database that a batch shares with its workers, and a few tables beside those of DBOS."""

from __future__ import annotations

import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from dbos import DBOS
from dbos import error as dbos_error

import anvil
from anvil.batch.database_url import without_password
from anvil.batch.messages import PoolInfo, Terms

T = TypeVar("T")

SCHEMA = "anvil_batch"
SILENCE_SECS = 10  # A pool that has not been heard from for this long is dead.

# A client that vanishes in a transaction holds its locks until the server ends that, which must come sooner.
IDLE_IN_TRANSACTION_SECS = 8
# These make a client notice a server that has vanished.
_CONNECTING = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_READ_ONLY = "25006"

_NOW = {  # By the database's clock, since those of the machines may differ.
    "sqlite": "(julianday('now') - 2440587.5) * 86400",
    "postgresql": "CAST(extract(epoch FROM clock_timestamp()) AS double precision)",
}
_metadata = sa.MetaData(schema=SCHEMA)
_batches = sa.Table(
    "batches",
    _metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("terms", sa.LargeBinary),
    sa.Column("spent", sa.Double),
    sa.Column("last_request", sa.Double),
)
_pools = sa.Table(
    "pools",
    _metadata,
    sa.Column("queue", sa.Text, primary_key=True),
    sa.Column("machine", sa.Text),
    sa.Column("jobs", sa.Integer),
    sa.Column("version", sa.Text),
    sa.Column("seen", sa.Double),
)
_sources = sa.Table(
    "sources",
    _metadata,
    sa.Column("batch", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("part", sa.Integer, primary_key=True),
    sa.Column("data", sa.LargeBinary),
)
_usage = sa.Table(  # What running jobs have used so far, in case their worker dies.
    "usage",
    _metadata,
    sa.Column("batch", sa.Text),
    sa.Column("session", sa.Text),
    sa.Column("attempt", sa.Text),
    sa.Column("usage", sa.LargeBinary),
)

DatabaseError = sa.exc.SQLAlchemyError
# The kinds that may pass. A read-only server, and one that has ended an idle transaction, give the second.
OutageError = (sa.exc.OperationalError, sa.exc.InternalError, sa.exc.TimeoutError)


class Database:
    """Any thread may use it. Its methods raise ``DatabaseError``."""

    def __init__(self, url: str) -> None:
        # DBOS prints tracebacks for what is routine here. What matters reaches a job's result.
        logging.getLogger("dbos").addHandler(logging.NullHandler())
        logging.getLogger("dbos").propagate = False
        self.url = url
        self.is_shared = not url.startswith("sqlite")
        if self.is_shared:
            self._url = sa.make_url(url)
            self._url = self._url.update_query_dict({**_CONNECTING, **self._url.query})
            self.engine = sa.create_engine(self._url, pool_size=4, max_overflow=4, pool_pre_ping=True)
            sa.event.listen(self.engine, "connect", _set_up_postgres)
            sa.event.listen(self.engine, "handle_error", _reconnect_if_read_only)
        else:
            self._url = sa.URL.create("sqlite", database=url.removeprefix("sqlite:///"))
            # With one connection, threads wait in line for it. SQLite would have them sleep and try again.
            self.engine = sa.create_engine(self._url, pool_size=1, max_overflow=0, pool_timeout=120)
            sa.event.listen(self.engine, "connect", _set_up_sqlite)
        self._own = self.engine.execution_options(
            schema_translate_map={} if self.is_shared else {SCHEMA: None}
        )
        self._now = sa.literal_column(f"({_NOW[self.engine.name]})", sa.Double)

    def wait_while_read_only(self, wait: Callable[[float], object]) -> None:
        """``wait`` sleeps, and returns true to give up. Any other trouble is left for ``prepare`` to name."""
        query, has_said = sa.text("SHOW transaction_read_only"), False
        with contextlib.suppress(DatabaseError):
            while self.is_shared and self._one(query)[0] == "on" and not wait(1):
                if not has_said:
                    logging.getLogger("anvil").warning("The database is read-only. Waiting for it.")
                has_said = True
                self.engine.dispose()

    def prepare(self) -> None:
        """Make what is missing, the database itself included."""
        DBOS.migrate(self._url.render_as_string(hide_password=False), schema=SCHEMA)
        with self._own.begin() as sql:
            if self.is_shared:  # Several commands may start at once.
                sql.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext(SCHEMA))))
            _metadata.create_all(sql)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (DatabaseError, dbos_error.DBOSException) as error:
            raise anvil.StoreError(self.explain(error)) from None

    def patiently(self, use: Callable[[], T]) -> T:
        """Wait out an outage of the server, as DBOS does, so that it fails no job."""
        while self.is_shared:
            with contextlib.suppress(*OutageError):
                return use()
            time.sleep(1)
        return use()

    def explain(self, error: BaseException) -> str:
        """Without the statement, and without the password."""
        cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
        return without_password(f"The database cannot be used: {cause}", self.url)

    def publish(self, batch: str, terms: Terms, spent: float) -> None:
        """Workers that outlived an earlier run may have added to what it knew was spent."""
        this = _batches.c.id == batch
        with self._own.begin() as sql:
            spent = max(spent, sql.scalar(sa.delete(_batches).where(this).returning(_batches.c.spent)) or 0)
            row = {"id": batch, "terms": msgspec.json.encode(terms), "spent": spent, "last_request": 0}
            sql.execute(sa.insert(_batches).values(row))

    def terms(self, batch: str) -> Terms:
        (terms,) = self._one(sa.select(_batches.c.terms).where(_batches.c.id == batch))
        return msgspec.json.decode(terms, type=Terms)

    def spend(self, batch: str, dollars: float) -> float:
        """Add to what the batch has spent, and return that."""
        spent = _batches.c.spent
        change = sa.update(_batches).where(_batches.c.id == batch).values(spent=spent + dollars)
        return float(self._one(change.returning(spent))[0])

    def put_usage(self, batch: str, session: str, attempt: str, usage: anvil.Usage) -> None:
        row = {"batch": batch, "session": session, "attempt": attempt, "usage": msgspec.json.encode(usage)}
        with self._own.begin() as sql:
            sql.execute(_usage.insert(), row)

    def take_usage(self, batch: str) -> list[tuple[str, str, anvil.Usage]]:
        with self._own.begin() as sql:
            rows = sql.execute(_usage.delete().where(_usage.c.batch == batch).returning(_usage)).all()
        return [(row.session, row.attempt, msgspec.json.decode(row.usage, type=anvil.Usage)) for row in rows]

    def book_request(self, batch: str, interval: float) -> float:
        """Take the next free moment for a model request. Returns the seconds until then."""
        later = sa.func.greatest if self.is_shared else sa.func.max
        last = _batches.c.last_request
        change = sa.update(_batches).where(_batches.c.id == batch)
        booked = change.values(last_request=later(last + interval, self._now)).returning(last - self._now)
        return max(float(self._one(booked)[0]), 0)

    def announce(self, pool: PoolInfo) -> bool:
        """Say that a pool lives. Returns whether that is news."""
        row = {**msgspec.structs.asdict(pool), "version": anvil.__version__, "seen": self._now}
        with self._own.begin() as sql:
            is_news = not sql.execute(
                _pools.update().where(_pools.c.queue == pool.queue).values(row)
            ).rowcount
            if is_news:
                sql.execute(_pools.insert().values(row))
        return is_news

    def pools(self) -> list[tuple[PoolInfo, str, bool]]:
        """Each with its version of Anvil, and whether it is alive."""
        with self._own.begin() as sql:
            rows = sql.execute(sa.select(_pools, (self._now - _pools.c.seen).label("silence"))).all()
        return [(PoolInfo(r.queue, r.machine, r.jobs), r.version, r.silence < SILENCE_SECS) for r in rows]

    def forget_pool(self, queue: str) -> None:
        with self._own.begin() as sql:
            sql.execute(_pools.delete().where(_pools.c.queue == queue))

    def put_source(self, batch: str, name: str, parts: Iterable[bytes]) -> None:
        with self._own.begin() as sql:
            sql.execute(_sources.delete().where(_sources.c.batch == batch, _sources.c.name == name))
            for number, data in enumerate(parts):
                sql.execute(_sources.insert(), {"batch": batch, "name": name, "part": number, "data": data})

    def get_source(self, batch: str, name: str) -> Iterator[bytes]:
        query = sa.select(_sources.c.data).where(_sources.c.batch == batch, _sources.c.name == name)
        with self._own.begin() as sql:
            yield from sql.scalars(query.order_by(_sources.c.part).execution_options(yield_per=1))

    def drop_sources(self, batch: str) -> None:
        with self._own.begin() as sql:
            sql.execute(_sources.delete().where(_sources.c.batch == batch))

    def _one(self, statement: sa.Executable) -> sa.Row[Any]:
        with self._own.begin() as sql:
            return sql.execute(statement).one()


def _set_up_postgres(connection: Any, _: object) -> None:
    connection.execute(f"SET idle_in_transaction_session_timeout = '{IDLE_IN_TRANSACTION_SECS}s'")
    connection.commit()


def _reconnect_if_read_only(context: sa.engine.ExceptionContext) -> None:
    """After a failover, a new connection reaches the new primary.

    DBOS then waits, as for any lost connection.
    """
    if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY:
        context.is_disconnect = True


def _set_up_sqlite(connection: sqlite3.Connection, _: object) -> None:
    """As DBOS sets up its own, but a commit does not wait for the disk: only a power cut can undo one."""
    connection.isolation_level = "IMMEDIATE"
    for pragma in ("busy_timeout=30000", "foreign_keys=ON", "journal_mode=WAL", "synchronous=NORMAL"):
        connection.execute(f"PRAGMA {pragma}")
