"""Driver errors as the caller gets them: SQLAlchemy's own classes, with no stored content."""

from typing import Final

import psycopg
from psycopg import errors
from psycopg.pq import DiagnosticField
from sqlalchemy.exc import DBAPIError

from chamvi_store_db.errors import SchemaError, quoted

DRIVER_ERRORS: Final = (psycopg.Error, DBAPIError)
_UNMIGRATED: Final = (errors.UndefinedTable, errors.UndefinedColumn, errors.InvalidSchemaName)
_POOLER: Final = (errors.InvalidSqlStatementName, errors.DuplicatePreparedStatement)
_POOLER_ADVICE: Final = (
    ". If a pooler without prepared statements is in between, create the engine with"
    ' connect_args={"prepare_threshold": None}'
)
# The classes of SQLSTATE whose first line can quote a value: bad data, and errors raised by a trigger.
_QUOTING: Final = ("22", "P0")
_HARMLESS: Final = {
    DiagnosticField[name.upper()]: name
    for name in ("severity", "sqlstate", "schema_name", "table_name", "column_name", "constraint_name")
}


def translate(error: Exception, schema: str | None, *, lost: bool = False) -> Exception:
    """Also blanks `error`, which can stay chained to the result."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    if not isinstance(cause, psycopg.Error):
        return error
    if cause.sqlstate:  # the DETAIL and CONTEXT lines quote rows
        message = cause.diag.message_primary
        if not message or cause.sqlstate.startswith(_QUOTING):
            message = f"the server refused a value (SQLSTATE {cause.sqlstate})"
        cause.args = (message + (_POOLER_ADVICE if isinstance(cause, _POOLER) else ""),)
        # What `diag` reads, and what a pickle of the error would carry.
        kept = {field: getattr(cause.diag, name) for field, name in _HARMLESS.items()}
        kept[DiagnosticField.MESSAGE_PRIMARY] = message
        cause._info = {field: text.encode() for field, text in kept.items() if text}
    if isinstance(error, DBAPIError):
        error.args, error.params = cause.args, None
    result: Exception
    if isinstance(cause, _UNMIGRATED):
        where = "this database" if schema is None else f"the schema {quoted(schema)}"
        naming = "" if schema is None else ", naming that schema (-x schema=, --schema or schema=)"
        result = SchemaError(
            f"the store's tables in {where} are missing or out of date. Run `alembic upgrade head` or"
            f" `chamvi-store migrate`, or call migrate_store(engine){naming}"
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


def violates(error: DBAPIError, constraint: str) -> bool:
    return isinstance(error.orig, errors.UniqueViolation) and error.orig.diag.constraint_name == constraint
