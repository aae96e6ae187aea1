"""The executor of a store itself, as against one of its views."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Final, TypeVar

from sqlalchemy.exc import DBAPIError

from chamvi_store_db.clock import Clock
from chamvi_store_db.database.execution import driver_errors
from chamvi_store_db.database.execution.batches import Batches, Call, Send, still_wanted
from chamvi_store_db.database.execution.checkout import Checkout, Span
from chamvi_store_db.database.execution.commands import (
    LARGE,
    ONE_WRITE,
    Afterwards,
    Command,
    Tuples,
    bind,
    bind_many,
)
from chamvi_store_db.database.execution.connection import Terms
from chamvi_store_db.database.execution.executor import Executor, Params
from chamvi_store_db.database.execution.statements import Statement, compiled
from chamvi_store_db.transcripts.hints import Hints

T = TypeVar("T")

_TRIES: Final = 5
_FRAMING: Final = 12
"""The most bytes that a parameter adds to an array, beyond its `Call.size`."""
_BATCH_LOCK_WAIT: Final = 0.1
"""The seconds that a batch waits for a lock that it cannot pass over, as on a key that is being inserted."""


class PoolExecutor(Executor):
    """Borrows a connection for each call, and hands it back as it was."""

    def __init__(self, terms: Terms, clock: Clock | None, hints: Hints) -> None:
        super().__init__(terms, clock, hints)
        self._batch_terms = Terms(terms.engine, terms.schema, terms.patience.seconds, _BATCH_LOCK_WAIT)
        self._batches = Batches(terms)

    def _run(self, commands: Sequence[Command], reads: bool, then: Afterwards | None = None) -> list[Tuples]:
        if not commands:
            return []
        size = commands[0].size if len(commands) == 1 else sum(command.size for command in commands)
        span = _span(len(commands), size)
        work = partial(_send, commands, span)
        return _retrying(work, self.terms, span, reads=reads, large=size > LARGE, then=then and then())

    def run_urgently(self, statement: Statement[Any], params: Params) -> Tuples:
        command = bind(compiled(statement, self.schema), params)
        return _retrying(
            lambda connection: connection.run([command])[0], self.terms, "statement", urgent=True
        )

    def run_grouped(
        self, what: Hashable, call: Call, alone: Callable[[], T], send: Send | None = None
    ) -> T | list[Any]:
        return self._batches.run(what, send or partial(self._send_batch, what), call, alone)

    def transact(self, work: Callable[[Executor], T], *, size: int = 0, then: Afterwards | None = None) -> T:
        return _retrying(
            lambda connection: work(self.joining(connection.still_open)),
            self.terms,
            "call",
            large=size > LARGE,
            then=then and then(),
        )

    @contextmanager
    def transaction(self) -> Iterator[Executor]:
        with Checkout(self.terms, "block") as connection:
            yield self.joining(connection.still_open)

    def _send_batch(self, what: Any, calls: list[Call]) -> None:
        statements = what if isinstance(what, tuple) else (what,)
        span = _span(len(statements), sum([call.size + _FRAMING * len(call.params) for call in calls]))

        def work(connection: Checkout) -> list[tuple[Call, tuple[Any, ...]]]:
            if not (wanted := still_wanted(calls)):
                return []
            params = [call.params for call in wanted]
            commands = [bind_many(compiled(statement, self.schema), params) for statement in statements]
            return [
                (wanted[row[-1] - 1], row[:-1]) for rows in _send(commands, span, connection) for row in rows
            ]

        reads = all(statement.reads for statement in statements)
        then = next((call.then for call in calls if call.then), None)
        for call, row in _retrying(work, self._batch_terms, span, reads=reads, then=then and then()):
            call.rows = call.rows or []
            call.rows.append(row)


def _span(count: int, size: int) -> Span:
    """No timeout runs in the middle of a flight, so one must be small."""
    return "statement" if count == 1 else "call" if size > ONE_WRITE else "flight"


def _send(commands: Sequence[Command], span: Span, connection: Checkout) -> list[Tuples]:
    return [connection.run([each])[0] for each in commands] if span == "call" else connection.run(commands)


def _retrying(
    work: Callable[[Checkout], T],
    terms: Terms,
    span: Span,
    *,
    reads: bool = False,
    large: bool = False,
    urgent: bool = False,
    then: Command | None = None,
) -> T:
    """Repeats only what is known to have had no effect. A write that got no answer may have committed."""
    tries, renewed = 0, False
    while True:
        tries += 1
        try:
            with Checkout(terms, span, large=large, urgent=urgent, then=then) as connection:
                return work(connection)
        except DBAPIError as error:
            if tries == _TRIES or isinstance(error.orig, driver_errors.NoAnswer):
                raise
            if driver_errors.is_conflict(error):
                span = "flight" if span == "statement" else span
            elif not driver_errors.is_forgotten(error.orig):
                if renewed or not (
                    driver_errors.is_outdated(error) or (reads and error.connection_invalidated)
                ):
                    raise
                renewed = True
