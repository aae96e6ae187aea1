"""Every name of psycopg's and SQLAlchemy's that the store uses and that they do not promise to keep."""

import logging
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import errors, waiting
from psycopg.pq.abc import PGresult
from sqlalchemy import Connection, Engine, Pool, QueuePool
from sqlalchemy.util import await_only, queue

Steps = Generator[Any, Any, Any]
"""Work on a socket. It yields what it waits for, and is sent what is ready, or 0 after an interval."""

READABLE = waiting.Wait.R
READABLE_OR_WRITABLE = waiting.Wait.RW


def drive(steps: Steps, socket: int, interval: float, is_async: bool) -> None:
    if is_async:
        await_only(waiting.wait_async(steps, socket, interval))
    else:
        waiting.wait(steps, socket, interval)


def error_of(result: PGresult) -> psycopg.Error:
    return errors.error_from_result(result)


def replace_diagnostics(error: psycopg.Error, fields: dict[Any, bytes]) -> None:
    """Sets what `diag` reads, and what a pickle of the error would carry."""
    error._info = fields  # type: ignore[assignment]


def intercept_waits(driver: Any, change: Callable[[Steps], Steps]) -> None:
    """Passes all that psycopg itself does on a connection through `change`."""
    if "wait" not in vars(driver):
        wait = driver.wait
        driver.wait = lambda steps, *args, **options: wait(change(steps), *args, **options)


def deallocate_by_name(driver: Any) -> None:
    """After a rollback, makes psycopg drop the statements that it prepared, and not the store's too."""
    theirs = driver._prepared
    clear = theirs.clear

    def clear_by_name() -> bool:
        names = [*theirs._to_flush, *theirs._names.values()]
        cleared: bool = clear()
        theirs._to_flush.clear()
        theirs._to_flush.extend(names)
        return cleared

    if psycopg.capabilities.has_send_close_prepared():  # or else a name that is gone already is an error
        theirs.clear = clear_by_name


def is_observed(target: Engine | Connection) -> bool:
    """Whether echo, event listeners or tracing expect to see statements.

    Otherwise SQLAlchemy's `Connection` would only add its cost, which about equals a small read's.
    """
    return has_listeners(target) or target.engine.logger.isEnabledFor(logging.INFO)


def has_listeners(target: Engine | Connection) -> bool:
    return target._has_events or target.engine._has_events or target.dialect._has_events


def capacity(pool: QueuePool) -> int | None:
    return None if pool._max_overflow < 0 else pool.size() + pool._max_overflow


def is_exhausted(pool: QueuePool) -> bool:
    return pool._overflow >= pool._max_overflow >= 0 and not pool.checkedin()


def await_return(pool: QueuePool, seconds: float | None) -> bool:
    """Waits in the pool's own line until it has a connection to give, and leaves that one in it."""
    with suppress(queue.Empty):
        pool._do_return_conn(pool._pool.get(True, seconds))
        return True
    return False


def intercept_connects(pool: Pool, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Has the pool open each connection through `around`."""
    create = pool._invoke_creator
    pool._invoke_creator = lambda record: around(lambda: create(record))


def repeat_checkout_event(pool: Pool, pooled: Any) -> None:
    pool.dispatch.checkout(pooled.dbapi_connection, pooled._connection_record, pooled)


def return_idle(pooled: Any) -> None:
    """`close`, without the rollback that a connection in no transaction does not need."""
    pooled._close_special(transaction_reset=True)


def renew(pool: Pool, pooled: Any) -> None:
    """Has the pool replace every connection that is as old as this one."""
    pool._invalidate(pooled, _checkin=False)
