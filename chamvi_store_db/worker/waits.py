"""The job calls that can pause a run: questions, sleeps and children."""

import dataclasses
import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Final

from chamvi_store_db import limits
from chamvi_store_db.errors import (
    ChamviError,
    InvalidRunStateError,
    RunNotFoundError,
    StepError,
    ValidationError,
    invalid,
)
from chamvi_store_db.records.runs import TERMINAL, ApprovalOption, Run, RunError, WaitPoint
from chamvi_store_db.worker import results
from chamvi_store_db.worker.attempt import Attempt
from chamvi_store_db.worker.calls import Calls, Performed
from chamvi_store_db.worker.failures import described
from chamvi_store_db.worker.journal import CallId, Journal, Tag
from chamvi_store_db.worker.runtime import Flight, Work
from chamvi_store_db.worker.scope import Call

_WAIT_FIELDS: Final = frozenset(field.name for field in dataclasses.fields(WaitPoint))
_SUBMIT_OPTIONS: Final = frozenset(
    {"id", "key", "ttl", "concurrency_key", "priority", "delay", "at", "labels", "conversation", "address"}
)


def _question(journal: Journal, waiting: WaitPoint) -> str:
    """The topic of a question's note. No step is stored between a pause and its answer."""
    return f"question {journal.next_index} {limits.spelled(waiting.approval_id)}"


async def store_answer(attempt: Attempt) -> None:
    """It comes before the agent, whose first stored step would clear the answer."""
    journal, run = attempt.journal, attempt.run
    if run.waiting is None:
        return
    await journal.load()
    if note := await journal.noted(_question(journal, run.waiting)):
        id, *rest = note["tag"]
        tag, asked_at = Tag(CallId(*id), *rest), datetime.fromisoformat(note["at"])
        journal.expect(await journal.write(tag, run.waiting.title, "wait", asked_at, run.answer))


def _require_known(given: Iterable[str], known: frozenset[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise invalid(name, f"is not {what}, which are: {', '.join(sorted(known))}")


class Waits(Calls):
    def ask(
        self,
        title: str,
        options: Any,
        body: str | None,
        timeout: timedelta,
        key: object,
        fields: dict[str, Any],
    ) -> Work[Any]:
        title = limits.string(title, "title")
        limits.duration(timeout, "timeout")
        _require_known(fields, _WAIT_FIELDS, "among the fields of a WaitPoint")
        if options is not None:
            options = [
                ApprovalOption(id=each, label=each) if isinstance(each, str) else each
                for each in limits.several(options, "options")
            ]
        call = self.open("ask", title, key, (body, options, fields.get("tool_call_id")))

        async def hand_back() -> Run | None:
            now, id = await self.lease.now(), self.journal.unique(call.id)
            defaults: dict[str, Any] = {
                "approval_id": id,
                "tool_name": "ask",
                "tool_call_id": id,
                "expires_at": now + timeout,
            }
            waiting = WaitPoint(title=title, body=body, options=options, **defaults | fields)
            await self.journal.note(_question(self.journal, waiting), {"tag": call.tag, "at": now})
            return await self.attempt.move(self.store.queue.pause, waiting)

        return self.answer(call, self.pause, hand_back)

    def sleep(self, duration: timedelta) -> Work[None]:
        if not isinstance(duration, timedelta) or duration > timedelta(0):  # a time that has passed is fine
            limits.duration(duration, "duration")
        call = self.open("sleep", "sleep")

        async def perform(call: Call, flight: Flight) -> Performed:
            now, id = await self.lease.now(), self.journal.unique(call.id)
            if noted := await self.journal.noted(f"sleep {id}"):
                began, until = map(datetime.fromisoformat, noted)
            else:
                began, until = now, now + max(duration, timedelta(0))
                await self.journal.note(f"sleep {id}", [began, until])
            if now < until:
                ids: dict[str, Any] = {"approval_id": id, "tool_name": "sleep", "tool_call_id": id}
                waiting = WaitPoint(kind="sleep", title="Sleeping", expires_at=until, **ids)
                await self.pause(call, partial(self.attempt.move, self.store.queue.pause, waiting))
            return await self.journal.write(call.tag, "sleep", "wait", began), None

        return self.answer(call, self.fly, perform)

    def start(self, agent: str, payload: Any, options: dict[str, Any]) -> Work[str]:
        return self._start(self._open_start(agent, payload, options), payload, options)

    def wait(self, run_ids: tuple[object, ...]) -> Work[list[Run]]:
        ids = [limits.identifier(id, "each of run_ids", limits.ID) for id in run_ids]
        call = self.open(f"wait {results.digest(*ids)}", "wait")

        async def perform(call: Call) -> Performed:
            try:
                runs = await self._ended(call, ids)
            except RunNotFoundError as error:
                return await self._store(call, error=described(error))
            return await self._store(call, runs)

        async def work() -> list[Run]:
            return [results.to_run(stored) for stored in await self.answer(call, perform)]

        return work()

    def call(self, agent: str, payload: Any, options: dict[str, Any]) -> Work[Any]:
        start = self._open_start(agent, payload, options)

        async def work() -> Any:
            id = await self._start(start, payload, options)
            # The wait takes its identity from the start, and not from the order in which children begin.
            call = self.open("call", start.name, self.journal.unique(start.id))
            try:
                return await self.answer(call, self._outcome, id, start.retries)
            except StepError as error:
                error.final = True  # the child has had its own attempts
                raise

        return work()

    def _open_start(self, agent: str, payload: Any, options: dict[str, Any]) -> Call:
        _require_known(options, _SUBMIT_OPTIONS, "among the options for a child")
        return self.open("start", limits.text(agent, "agent", limits.AGENT), None, (payload,))

    def _start(self, call: Call, payload: Any, options: dict[str, Any]) -> Work[str]:
        async def perform(call: Call, flight: Flight) -> Performed:
            run, started_at = self.attempt.run, await self.lease.now()
            await self.lease.confirm(started_at)
            self.require_open(call.scope, has_begun=True)
            # With an id of its own making, a second submit after a crash starts nothing.
            given = {"id": uuid.UUID(self.journal.unique(call.id)), "priority": run.priority}
            given |= {name: value for name, value in options.items() if value is not None}
            try:
                labels = {**(run.labels or {}), **limits.mapping(given.pop("labels", {}), "labels")}
                submit = partial(self.store.queue.submit, labels=labels or None, parent=run, **given)
                child = await self.lease.call(submit, call.name, payload)
            except ChamviError as error:
                record = await self.journal.write(
                    call.tag, call.name, "tool", started_at, error=described(error)
                )
                return record, error
            return await self.journal.write(call.tag, call.name, "tool", started_at, child.run_id), None

        return self.answer(call, self.fly, perform)

    async def _outcome(self, call: Call, id: str, started_in: int) -> Performed:
        retries = self.attempt.run.retries
        if started_in < retries and not await self.journal.noted(topic := f"retry {retries} {id}"):
            await self.lease.record()  # only the run's own worker may retry its child
            self.require_open(call.scope)
            with suppress(InvalidRunStateError, RunNotFoundError):  # it has not failed, or is gone
                await self.lease.call(self.store.queue.retry, id)
            await self.journal.note(topic, True)
        try:
            (child,) = await self._ended(call, [id])
        except RunNotFoundError as error:
            return await self._store(call, error=described(error))
        if child.status == "completed":
            return await self._store(call, child.output)
        return await self._store(
            call, error=child.error or RunError(str(child.status), f"the child was {child.status}")
        )

    async def _ended(self, call: Call, ids: list[str]) -> list[Run]:
        """The runs, if they have all ended. Otherwise it pauses this one."""
        runs: list[Run] = []
        for id in ids:
            run = await self.lease.call(self.store.runs.find_one, id)
            if run is None:
                raise RunNotFoundError(id)
            if run.status not in TERMINAL:
                await self.pause(
                    call, partial(self.attempt.move, self.store.queue.pause_for, ids[len(runs) :])
                )
            runs.append(run)
        return runs

    async def _store(self, call: Call, output: Any = None, error: RunError | None = None) -> Performed:
        try:
            output = results.stored_form(output, "the result of wait")
        except ValidationError as refusal:
            self.fail(call.scope, described(refusal))

        async def write(call: Call, flight: Flight) -> Performed:
            return await self.journal.write(
                call.tag, call.name, "wait", await self.lease.now(), output, error
            ), None

        return await self.fly(call, write)
