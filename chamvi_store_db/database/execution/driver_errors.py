"""Driver errors as the caller gets them: SQLAlchemy's own classes, with no stored content."""

from typing import Final

import psycopg
from psycopg import errors
from psycopg.pq import DiagnosticField
from sqlalchemy.exc import DBAPIError

from chamvi_store_db.database.execution import internals
from chamvi_store_db.errors import SchemaError, quoted

DRIVER_ERRORS: Final = (psycopg.Error, DBAPIError)
_UNMIGRATED: Final = (errors.UndefinedTable, errors.UndefinedColumn, errors.InvalidSchemaName)
# The classes of SQLSTATE whose first line can quote a value: bad data, and errors raised by a trigger.
_QUOTING: Final = ("22", "P0")
_HARMLESS: Final = {
    DiagnosticField[name.upper()]: name
    for name in ("severity", "sqlstate", "schema_name", "table_name", "column_name", "constraint_name")
}


class NoAnswer(psycopg.OperationalError):
    """The server has been silent for too long."""

    @classmethod
    def within(cls, seconds: float | None) -> "NoAnswer":
        return cls(f"the server did not answer within the store's timeout of {seconds:g} seconds")


def blank(error: psycopg.Error) -> psycopg.Error:
    """Removes what can quote a row, such as the DETAIL and CONTEXT lines."""
    if error.sqlstate:
        message = error.diag.message_primary
        if not message or error.sqlstate.startswith(_QUOTING):
            message = f"the server refused a value (SQLSTATE {error.sqlstate})"
        error.args = (message,)
        kept = {field: getattr(error.diag, name) for field, name in _HARMLESS.items()}
        kept[DiagnosticField.MESSAGE_PRIMARY] = message
        internals.replace_diagnostics(error, {field: text.encode() for field, text in kept.items() if text})
    return error


def translate(error: Exception, schema: str | None, *, lost: bool = False) -> Exception:
    """Also blanks `error`, which can stay chained to the result."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    if not isinstance(cause, psycopg.Error):
        return error
    blank(cause)
    if isinstance(error, DBAPIError):
        error.args, error.params = cause.args, None
    result: Exception
    if isinstance(cause, _UNMIGRATED):
        where = "this database" if schema is None else f"the schema {quoted(schema)}"
        naming = "" if schema is None else ", naming that schema (-x schema=, --schema or schema=)"
        result = SchemaError(
            f"the store's tables in {where} are missing or out of date. Run `chamvi-store migrate` or"
            f" `alembic upgrade head`, or call migrate_store(engine){naming}"
        )
    else:
        lost = lost or getattr(error, "connection_invalidated", False)
        result = DBAPIError.instance(
            None, None, cause, psycopg.Error, hide_parameters=True, connection_invalidated=lost
        )
    result.__cause__ = cause
    return result


def is_outdated(error: BaseException) -> bool:
    """Whether fresh connections may do better: after a failover, or a migration under a cached plan."""
    return isinstance(error, DBAPIError) and isinstance(
        error.orig, errors.ReadOnlySqlTransaction | errors.FeatureNotSupported
    )


def is_conflict(error: DBAPIError) -> bool:
    return isinstance(error.orig, errors.SerializationFailure | errors.DeadlockDetected)


def is_duplicate(error: DBAPIError) -> bool:
    return isinstance(error.orig, errors.UniqueViolation)


def is_forgotten(cause: BaseException | None) -> bool:
    """Whether the session has other prepared statements than were thought. The statement did not run."""
    return isinstance(cause, errors.InvalidSqlStatementName | errors.DuplicatePreparedStatement)


def is_stale_statement(cause: psycopg.Error) -> bool:
    """Whether statements must be prepared anew, as also after a column has changed its type."""
    return is_forgotten(cause) or isinstance(cause, errors.FeatureNotSupported)
