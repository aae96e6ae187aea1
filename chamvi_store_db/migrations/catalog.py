"""What a database holds of the store. This needs no Alembic, which is slow to import."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Engine, column, select, table, text
from sqlalchemy.exc import DBAPIError

from chamvi_store_db.errors import SchemaError
from chamvi_store_db.migrations import VERSION_TABLE

NOT_UTF8 = "the database's encoding is {}: the store needs one that was created with ENCODING 'UTF8'"
# The named schema, or else the first on the search path that has the store's tables. This reads pg_class
# because `to_regclass` answers from a cache, which misses what was committed while we waited for the lock.
_TABLES = text("""
    SELECT n.nspname::text, array_agg(c.relname::text)
    FROM unnest(CASE WHEN CAST(:schema AS text) IS NULL THEN current_schemas(false)::text[]
                     ELSE ARRAY[CAST(:schema AS text)] END) WITH ORDINALITY AS path (name, place)
    JOIN pg_catalog.pg_namespace n ON n.nspname = path.name
    JOIN pg_catalog.pg_class c ON c.relnamespace = n.oid
    WHERE c.relkind = 'r' AND starts_with(c.relname, 'chamvi_')
    GROUP BY n.nspname, path.place HAVING bool_or(c.relname IN ('chamvi_runs', :version_table))
    ORDER BY path.place LIMIT 1
""").bindparams(version_table=VERSION_TABLE)
# A table that each revision added, the newest first. The TypeScript package has none of them.
_TELLTALES = {"chamvi_key_lines": "0002", "chamvi_checkpoint_messages": "0001"}


@dataclass(frozen=True)
class SchemaState:
    """What a schema holds of the store. `schema` is `None` if none was named and no table was found."""

    schema: str | None
    tables: list[str]
    revision: str | None

    @property
    def foreign(self) -> bool:
        """Whether the tables are there but no revision is recorded."""
        return self.revision is None and "chamvi_runs" in self.tables

    def refuse_unversioned(self) -> None:
        """Refuse this package's tables if their revision is unknown. They may well hold live data."""
        likely = next((revision for name, revision in _TELLTALES.items() if name in self.tables), None)
        if not (self.foreign and likely):
            return
        stamp = f"record the revision that they appear to have, with `alembic stamp {likely}`"
        if VERSION_TABLE in self.tables:
            raise SchemaError(
                f"the chamvi_* tables are there, but this role sees no row in {VERSION_TABLE}."
                " If row-level security hides it, turn that off for this table or add a policy for SELECT."
                f" If it was deleted, as by `alembic stamp base`, {stamp}"
            )
        raise SchemaError(
            f"the chamvi_* tables have no {VERSION_TABLE} beside them: they were restored without it, or"
            " made without migrations, as by metadata.create_all(). Restore that table, migrate an empty"
            f" schema instead, or {stamp}"
        )

    def refuse_foreign(self) -> None:
        self.refuse_unversioned()
        if self.foreign:
            raise SchemaError(
                "the chamvi_* tables were made by the TypeScript package @chamvi/store-db:"
                " back them up, then run `chamvi-store adopt`"
            )


@contextmanager
def transaction(engine: Engine) -> Iterator[Connection]:
    """A transaction in READ COMMITTED, where a statement after the lock sees its last holder's work."""
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(_begin(engine))
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
            # The server had closed an idle connection, and the pool is now renewed.
            connection = stack.enter_context(_begin(engine))
        yield connection


@contextmanager
def _begin(engine: Engine) -> Iterator[Connection]:
    with _connect(engine) as connection, ExitStack() as restore:
        # Prepare nothing, so that this works behind any pooler, however the engine is set up.
        driver: Any = connection.connection.driver_connection
        restore.callback(setattr, driver, "prepare_threshold", driver.prepare_threshold)
        driver.prepare_threshold = None
        connection.execution_options(schema_translate_map=None, stream_results=False, yield_per=None)
        # A pool listener that ran SQL has begun the transaction. Go on in it if its level allows, so that
        # what the listener set for that transaction alone still holds.
        begun = driver.info.transaction_status != TransactionStatus.IDLE
        if not (begun and _isolation(connection) == "read committed"):
            connection.commit()
            connection.execution_options(isolation_level="READ COMMITTED")
            _isolation(connection)  # any statement shows whether the connection is alive
        yield connection
        connection.commit()


def _connect(engine: Engine) -> Connection:
    try:
        return engine.connect()
    except TypeError as error:
        if "bytes-like" not in str(error):
            raise
        # There psycopg returns text as bytes, and SQLAlchemy fails to read the server's version.
        raise SchemaError(NOT_UTF8.format("SQL_ASCII")) from None


def _isolation(connection: Connection) -> object:
    return connection.scalar(text("SHOW transaction_isolation"))


def schema_state(connection: Connection, schema: str | None) -> SchemaState:
    schema, tables = connection.execute(_TABLES, {"schema": schema}).first() or (schema, [])
    revision = None
    if VERSION_TABLE in tables:
        revision = connection.scalar(select(table(VERSION_TABLE, column("version_num"), schema=schema)))
    return SchemaState(schema, tables, revision)
