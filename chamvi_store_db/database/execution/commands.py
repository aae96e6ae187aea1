"""What goes on the wire: the store's statements with their values, and the SQL that frames them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, Final, NamedTuple

from chamvi_store_db.database.execution.arrays import dump
from chamvi_store_db.database.execution.patience import Patience
from chamvi_store_db.database.execution.statements import NUMBERS, Compiled
from chamvi_store_db.database.planner import PLANNER_SETTINGS, value_of

Tuples = list[tuple[Any, ...]]


class Command(NamedTuple):
    sql: bytes
    repeats: bool = False
    """Whether it is worth preparing."""
    values: Sequence[Any] | None = None
    formats: Sequence[int] | None = None
    size: int = 0
    runs: bool = True
    """If not, it is only parsed, for a later command with no SQL to run."""
    may_fail: bool = False


Afterwards = Callable[[], Command | None]
"""Gives what to send after a write's commit, in the same round trip. If that fails, the write stands."""

LARGE: Final = 1_000_000
"""A write of more bytes than this leaves the pool's last connection to others."""
ONE_WRITE: Final = 64_000
"""A socket takes this many bytes at once, so a process cannot freeze with only some of them sent."""

_IDLE: Final = "idle_in_transaction_session_timeout"

BEGIN: Final = Command(b"BEGIN ISOLATION LEVEL READ COMMITTED")
BEGIN_READ_ONLY: Final = Command(BEGIN.sql + b" READ ONLY")
COMMIT: Final = Command(b"COMMIT")
ROLLBACK: Final = Command(b"ROLLBACK")
SAVEPOINT: Final = Command(b"SAVEPOINT chamvi")
RELEASE: Final = Command(b"RELEASE chamvi")
UNDO: Final = (Command(b"ROLLBACK TO chamvi"), RELEASE)
SHOW_ISOLATION: Final = Command(b"SHOW transaction_isolation")


def bind(sql: Compiled, params: Mapping[str, object]) -> Command:
    given: list[Any] = list(map(params.__getitem__, sql.parameters))
    for index, field in sql.fields:
        given[index] = _column(tuple(map(field, given[index])))
    return _bound(sql, given)


def bind_many(sql: Compiled, calls: Sequence[Mapping[str, object]]) -> Command:
    """For a statement that serves them all."""
    names, place = list(sql.parameters), sql.parameters.index(NUMBERS)
    del names[place]
    columns = zip(*map(itemgetter(*names, names[0]), calls), strict=True)  # always tuples
    given: list[Any] = list(map(_column, columns))[:-1]
    given.insert(place, range(1, len(calls) + 1))
    for index, field in sql.fields:
        given[index] = _column(tuple(map(field, chain.from_iterable(given[index]))))
    return _bound(sql, given)


def _column(values: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """One null does for an array of them, whether it is subscripted or unnested beside others."""
    return None if values[0] is None and values.count(None) == len(values) else values


def _bound(sql: Compiled, given: list[Any]) -> Command:
    """The values go without types, which the statement's casts give, so it is prepared only once."""
    for index, pack in sql.arrays:
        if given[index] is not None:
            given[index] = pack(given[index])
    values = dump(given, sql.dump_formats)
    return Command(sql.text, True, values, sql.formats, sum(map(len, filter(None, values))))


def begin_like(driver: Any) -> Command:
    """The BEGIN that psycopg would send on the caller's connection."""
    words = ["BEGIN"]
    if driver.isolation_level is not None:
        words += "ISOLATION LEVEL", driver.isolation_level.name.replace("_", " ")
    if driver.read_only is not None:
        words.append("READ ONLY" if driver.read_only else "READ WRITE")
    if driver.deferrable is not None:
        words.append("DEFERRABLE" if driver.deferrable else "NOT DEFERRABLE")
    return Command(" ".join(words).encode())


class Settings(NamedTuple):
    """Statements that set the planner and the server's timeouts, until the transaction ends."""

    plain: Command
    impatient: Command
    """Also has the server end the transaction if this process stops in the middle of it."""
    borrow: Command
    """For a caller's transaction: notes its own settings first, for `restore`."""
    restore: Command


@functools.lru_cache(64)
def _settings(for_lock: float, for_answer: float) -> Settings:
    names = [*PLANNER_SETTINGS, "lock_timeout"]
    ours = [_set(name, value_of(name)) for name in PLANNER_SETTINGS]
    ours += _at_most("lock_timeout", for_lock)
    silent = _at_most(_IDLE, for_answer)
    if for_answer < math.inf:  # for a client that stops reading, which does not count as idle
        silent.append(_set("tcp_user_timeout", _milliseconds(for_answer)))
    return Settings(
        _select(ours),
        _select(ours + silent),
        _select([_set(f"chamvi.{name}", f"current_setting('{name}')") for name in names] + ours),
        _select([_set(name, f"current_setting('chamvi.{name}')") for name in names]),
    )


def settings(patience: Patience, for_lock: float = math.inf) -> Settings:
    return _settings(min(for_lock, patience.for_lock), patience.for_answer)


def allow_idling(seconds: float) -> Command:
    return Command(f"SELECT {_set(_IDLE, _milliseconds(seconds))}".encode())


def _milliseconds(seconds: float) -> str:
    return f"'{math.ceil(min(seconds * 1000, 2**31 - 1))}ms'"


def _set(name: str, value: str) -> str:
    return f"set_config('{name}', {value}, true)"


def _at_most(name: str, seconds: float) -> list[str]:
    """Sets a timeout, unless the application has set a shorter one."""
    if seconds == math.inf:
        return []
    limit = _milliseconds(seconds)
    theirs = f"nullif(current_setting('{name}'), '0')::interval"
    return [f"CASE WHEN {theirs} < {limit} THEN '' ELSE {_set(name, limit)} END"]


def _select(expressions: list[str]) -> Command:
    """Evaluates them in order, and returns no row."""
    return Command(f"SELECT WHERE ARRAY[{', '.join(expressions)}] IS NULL".encode(), True)
