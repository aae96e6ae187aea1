"""The life of a job call: it is numbered, answered from the journal or performed, and given its turn."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, NoReturn

from chamvi_store_db import limits
from chamvi_store_db.errors import FatalError, JobStopped, StepError, ValidationError, invalid, quoted
from chamvi_store_db.records.runs import RunError, StepKind
from chamvi_store_db.worker import results, tracing
from chamvi_store_db.worker.attempt import Attempt, HandBack
from chamvi_store_db.worker.failures import described, first, log, whereabouts
from chamvi_store_db.worker.journal import Record, shown
from chamvi_store_db.worker.runtime import Flight, Outcome, Work, branch, is_cancelled
from chamvi_store_db.worker.scope import Call, Scope, current_scope
from chamvi_store_db.worker.turns import Turns

Performed = tuple[Record, BaseException | None]
"""What was stored, and the exception behind it."""
Perform = Callable[..., Awaitable[Performed]]


class Calls:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.journal = attempt.journal
        self.lease = attempt.lease
        self.store = attempt.store

    @property
    def scope(self) -> Scope:
        """A thread that was started without the caller's context counts as the agent's own."""
        scope = current_scope.get()
        return scope if scope is not None and scope.job._calls is self else self.attempt.root

    def open(self, kind: str, name: str, key: object = None, arguments: tuple[object, ...] = ()) -> Call:
        scope = self.scope
        if self.attempt.is_draining and scope.step is None:
            self.attempt.release()
        if key is not None:
            return scope.open(kind, name, limits.spelling(key, "key"), "")
        return scope.open(kind, name, None, results.fingerprint(arguments))

    async def answer(self, call: Call, perform: Perform, *args: Any) -> Any:
        """The call's result, from the journal or else from `perform(call, *args)`."""
        scope, journal = call.scope, self.journal
        try:
            call.began_in_company |= branch() is not scope.owner
            self.require_open(scope)
            if not journal.is_loaded or scope.unnoted:
                await self._prepare(scope)
            cause, is_in_doubt = None, False
            if call.series.lock is not None:
                record = journal.records.get(call.id)
            elif record := journal.records.pop(call.id, None):
                is_in_doubt = self._check(call, record)
            if call.series.is_in_doubt and call.series.is_shared:
                self._mismatch(call)
            is_replay = record is not None
            if record is None:
                record, cause = await perform(call, *args)
            if call.is_parallel or (is_replay and not record.was_alone):
                await self._turns(scope).take(record.index, is_in_doubt=is_in_doubt)
            elif is_replay:
                self._turns(scope).skip(record.index)
            self.require_open(scope)
        finally:
            scope.leave(call)
        call.retries = record.retries
        if record.error is None:
            return record.output if call.series.lock is None else results.stored_form(record.output, "result")
        error = StepError(call.name, record.error)
        error.final = record.is_final or record.index in journal.made_final
        if not error.final:
            scope.hand_failure(call, error, record.index)
        raise error from cause

    def step(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kind: StepKind,
        returns: Any,
        timeout: timedelta | None,
        key: object,
    ) -> Work[Any]:
        name, kind = limits.string(name, "name"), limits.choice(kind, "kind", ("llm", "tool", "wait"))
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise invalid(
                "function", "must be the function itself, followed by its arguments, and not a call"
            )
        if timeout is not None:
            limits.duration(timeout, "timeout")
        bound = (
            (*function.args, *function.keywords.values()) if isinstance(function, functools.partial) else ()
        )
        call = self.open("step", name, key, (*bound, *args))
        work = self.answer(call, self.fly, self._try, function, args, kind, timeout)
        return work if returns is None else _built(work, returns, name)

    async def fly(self, call: Call, perform: Perform, *args: Any) -> Performed:
        """Takes `perform(call, flight, *args)` to its end, whatever becomes of the caller."""
        attempt = self.attempt
        self.require_open(call.scope)
        flight = attempt.take_off()
        outcome = await attempt.runtime.shielded(
            self._once(call, flight, perform, args), attempt.land, flight
        )
        if isinstance(outcome, JobStopped):
            call.scope.close_outwards(str(outcome))
            raise outcome
        return outcome

    async def pause(self, call: Call, hand_back: HandBack) -> NoReturn:
        """The other branches first get what is stored for them, and start the steps that come next."""
        await self._turns(call.scope).take(float("inf"))
        self.require_open(call.scope)
        self.attempt.stop("the run is paused", hand_back)
        self._stop(call.scope, "the run is paused")

    def fail(self, scope: Scope, error: RunError) -> NoReturn:
        self.attempt.fail(error)
        self._stop(scope, "the run has failed")

    def require_open(self, scope: Scope, *, has_begun: bool = False) -> None:
        if aborted := self.attempt.aborted:
            self._stop(scope, aborted)
        if scope.closed and not has_begun:
            raise JobStopped(scope.closed)

    def _stop(self, scope: Scope, reason: str) -> NoReturn:
        scope.close_outwards(reason)
        raise JobStopped(reason)

    def _turns(self, scope: Scope) -> Turns:
        with scope.lock:
            if scope.turns is None:
                scope.turns = Turns(self.attempt.runtime, self.journal.order[scope.id])
            return scope.turns

    async def _once(
        self, call: Call, flight: Flight, perform: Perform, args: tuple[Any, ...]
    ) -> Performed | JobStopped:
        try:
            if call.series.lock is None:
                self.require_open(call.scope, has_begun=True)
                return await perform(call, flight, *args)
            async with call.series.lock:
                if record := self.journal.records.get(call.id):  # by another call with this key
                    return record, None
                self.require_open(call.scope, has_begun=True)
                performed = await perform(call, flight, *args)
                self.journal.records[call.id] = performed[0]
                return performed
        except JobStopped as stopped:  # a task whose caller has gone would log it
            return stopped

    async def _prepare(self, scope: Scope) -> None:
        await self.journal.load()
        if scope.unnoted:
            await self.journal.make_final(indexes := scope.unnoted)
            with scope.lock:
                scope.unnoted -= indexes

    def _check(self, call: Call, record: Record) -> bool:
        """Fails the run if the record is another branch's. `True` if that cannot be told yet."""
        if record.tag.arguments == call.arguments:
            return False
        if call.series.is_shared or call.id[:2] in self.journal.shared:
            self._mismatch(call)
        is_in_doubt = call.is_parallel or record.tag.is_parallel
        call.series.is_in_doubt |= is_in_doubt
        return is_in_doubt

    def _mismatch(self, call: Call) -> NoReturn:
        message = (
            f"step {quoted(call.name)} was called with other arguments than on an earlier attempt, and"
            " branches share its name: put each branch's item in the name"
        )
        self.fail(call.scope, RunError("replay_mismatch", message))

    async def _try(
        self,
        call: Call,
        flight: Flight,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kind: StepKind,
        timeout: timedelta | None,
    ) -> Performed:
        attempt, started_at = self.attempt, await self.lease.now()
        await self.lease.confirm(started_at)
        self.require_open(call.scope, has_begun=True)
        with tracing.step_span(attempt.span, attempt.run, shown(call.name), kind) as span:
            inner = Scope(call.scope.job, attempt.runtime, call)
            output, error = await self._call(inner, flight, function, args, timeout)
            is_fatal = error is not None and first(FatalError, error) is not None
            if error is None:
                try:
                    output = results.stored_form(output, "result")
                except ValidationError as refusal:
                    problem = f"of step {quoted(call.name)} cannot be stored: {refusal}"
                    output, error, is_fatal = None, invalid("the result", problem), True
            tracing.report(span, error, inner.usage)
            stored_error = None if error is None else described(error)
            record = await self.journal.write(
                call.tag, call.name, kind, started_at, output, stored_error, inner.usage
            )
        if error is not None and stored_error is not None:
            log.info("run %r: step %s raised %s", attempt.run.id, quoted(call.name), whereabouts(error))
            if is_fatal:
                self.fail(call.scope, stored_error)
        return record, error

    async def _call(
        self,
        inner: Scope,
        flight: Flight,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        timeout: timedelta | None,
    ) -> Outcome:
        """Raises `JobStopped` if the function was interrupted, even if it has caught that and returned."""
        attempt, runtime = self.attempt, self.attempt.runtime
        seconds = (timeout or attempt.settings.step_timeout).total_seconds()
        if apart := timeout is not None and not runtime.is_async:
            function = functools.partial(_as_owner, inner, function)
        token = current_scope.set(inner)
        try:
            outcome = await runtime.call(flight, function, args, seconds, apart)
        finally:
            current_scope.reset(token)
        interruption, inner.closed = inner.closed, "its step has ended"
        if flight.was_cancelled or is_cancelled(outcome.error):
            attempt.interrupt()
            interruption = attempt.aborted
        elif outcome.error is not None and (stopped := first(JobStopped, outcome.error)):
            interruption = str(stopped)
        if interruption is not None:
            raise JobStopped(interruption)
        return outcome


def _as_owner(scope: Scope, function: Callable[..., Any], *args: Any) -> Any:
    scope.owner = branch()
    return function(*args)


async def _built(work: Work[Any], kind: Any, name: str) -> Any:
    return results.build(await work, kind, name)
