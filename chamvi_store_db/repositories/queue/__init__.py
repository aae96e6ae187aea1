"""`store.queue`: the states of a run, and the fence around its worker."""

import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Final

from msgspec.structs import replace

from chamvi_store_db import limits, values
from chamvi_store_db.concurrency import Signal
from chamvi_store_db.errors import InvalidRunStateError, invalid, quoted
from chamvi_store_db.limits import Id
from chamvi_store_db.protocols import Statuses
from chamvi_store_db.records.conversations import ConversationBinding
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.records.runs import (
    TERMINAL,
    Checkpoint,
    CheckpointAppend,
    Progress,
    Run,
    RunError,
    RunStatus,
    Step,
    TerminalStatus,
    Usage,
    WaitPoint,
)
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.repositories.checkpoints import CheckpointWriter
from chamvi_store_db.repositories.queue import submissions, transitions
from chamvi_store_db.repositories.queue.backend import (
    ClaimRequest,
    Expectation,
    ProgressWrite,
    QueueTable,
    Sighting,
)
from chamvi_store_db.repositories.queue.progress import at_limit, has_run_out, progress_write
from chamvi_store_db.repositories.run_table import RunTable, Ties, lookup_id, not_found
from chamvi_store_db.repositories.runs import statuses
from chamvi_store_db.repositories.waiting import BACKSTOP, SharedPoll
from chamvi_store_db.rows.guards import Change, Guard, passes, refusal
from chamvi_store_db.rows.idempotency import key_row
from chamvi_store_db.rows.runs import RunColumns, RunRow, joining_place, run_columns, run_row, to_run

KEY_TTL: Final = timedelta(days=7)
_FIRST_RETRY: Final = 0.005
"""The seconds after which a waiting claim tries again for a run that it had to pass over. They double."""


class Queue(Repository):
    _runs: RunTable
    _queue: QueueTable
    _writer: CheckpointWriter
    _poll: SharedPoll[Expectation, Sighting]

    def submit(
        self,
        agent: str,
        payload: Any = None,
        *,
        id: Id | None = None,
        key: Id | None = None,
        ttl: timedelta = KEY_TTL,
        concurrency_key: Id | None = None,
        priority: int = 0,
        delay: timedelta | None = None,
        at: datetime | None = None,
        labels: Mapping[str, str] | None = None,
        parent: Run | None = None,
        conversation: ConversationBinding | None = None,
        address: Id | None = None,
    ) -> IdempotencyClaim:
        """Queues a new run of the agent. While `key` lives, a repeat only gets the first run's id."""
        now, key = self._now(), submissions.optional_key(key)
        id = submissions.new_run_ids(now)[0] if id is None else limits.identifier(id, "id", limits.ID)
        agent = limits.text(agent, "agent", limits.AGENT)
        row = submissions.queued_row(
            id,
            agent,
            now,
            priority,
            concurrency_key=concurrency_key,
            address=address,
            available_at=submissions.start_time(now, delay, at),
            labels=labels,
            conversation=conversation,
        )
        submissions.give_trigger(row, payload, key, None if parent is None else submissions.child_of(parent))
        scope = None if key is None else submissions.submit_scope(agent, row["conversation_scope_id"])
        return self._enqueue(row, scope, key, ttl, now)

    def submit_many(
        self,
        agent: str,
        payloads: Iterable[Any],
        *,
        keys: Iterable[Id | None] | None = None,
        priority: int = 0,
        labels: Mapping[str, str] | None = None,
    ) -> list[IdempotencyClaim]:
        """Queues a run for each payload, all or nothing. A key that is repeated starts one run."""
        now = self._now()
        batch = submissions.Batch(agent, payloads, keys, priority, labels, now, KEY_TTL)
        return batch.claims(self._queue.enqueue_many(batch.shared, batch.runs, now) if batch.runs else {})

    def enqueue(
        self, run: Run, *, scope: Id | None = None, key: Id | None = None, ttl: timedelta = KEY_TTL
    ) -> IdempotencyClaim:
        """Claims the idempotency key and inserts the run, or does neither.

        `key` and an unset concurrency key default to the trigger's. `scope` defaults to the agent, the
        channel and the invoker, so that two senders' keys never meet.
        """
        now = self._now()
        row = run_row(run, now)
        if row["status"] != "queued" or run.claim is not None:
            raise invalid("run", "must be queued and unclaimed to be enqueued")
        if run.concurrency_key is None:
            row["concurrency_key"] = limits.optional_identifier(
                run.trigger.concurrency_key, "trigger.concurrency_key", limits.NAME
            )
            row["key_place"] = joining_place(row, now)
        scope = limits.optional_identifier(scope, "scope", limits.SCOPE)
        key = submissions.optional_key(run.trigger.idempotency_key if key is None else key)
        if key is not None and scope is None:
            scope = submissions.enqueue_scope(run)
        return self._enqueue(row, scope, key, ttl, now)

    def claim_next(
        self,
        worker: str,
        ttl: timedelta,
        *,
        agent: str | Collection[str] | None = None,
        limit: int = 1,
        wait: timedelta | None = None,
        unless: Callable[[], bool] | None = None,
    ) -> list[Run]:
        """Takes due runs, by priority and then by age. With `wait`, blocks that long for one to be due.

        Pass each returned run, as it is, to the fenced calls: its claim names this one attempt.
        `unless` is asked before each look of a wait, and ends it with no run by giving `True`.
        """
        worker, agents = limits.text(worker, "worker", limits.WORKER), None
        if agent is not None:
            agents = limits.lookups([agent] if isinstance(agent, str) else agent, "agent", limits.AGENT)
        limits.duration(ttl, "ttl")
        if wait is not None:
            self._runs.require_no_transaction("wait")
        deadline = _deadline(timedelta(0) if wait is None else wait, "wait")
        if not limits.integer(limit, "limit", limits.INT64):
            return []
        if not wait:
            return self._claim(worker, ttl, agents, int(limit))
        signal, retry = Signal(), _FIRST_RETRY
        with self._runs.wakeups.listening(signal):  # before the claim, so that nothing falls between the two
            while not (unless and unless()):
                runs = self._claim(worker, ttl, agents, int(limit))
                if runs or (pause := deadline - time.monotonic()) <= 0:
                    return runs
                overdue, next_due = self._queue.outlook(agents, now := self._now())
                if next_due:
                    pause = min(pause, (next_due - now).total_seconds())
                if overdue:
                    pause = min(pause, retry)
                retry = min(retry * 2, BACKSTOP) if overdue else _FIRST_RETRY
                self._runs.wakeups.sleep(signal, pause)
        return []

    def record_progress(
        self,
        run: Run,
        *,
        steps: Iterable[Step] = (),
        checkpoint: Checkpoint | CheckpointAppend | None = None,
        usage: Usage | None = None,
        renew: timedelta | None = None,
    ) -> Progress:
        """Stores a run's progress, all or nothing, behind the fence. With `renew` alone it is a heartbeat."""
        return self._record(progress_write(run, steps, checkpoint, usage, renew, self._now()), checkpoint)

    def renew(self, runs: Iterable[Run], ttl: timedelta) -> list[Progress | None]:
        """One heartbeat for many claims. Gives `None` for each run that is no longer the caller's."""
        now, given = self._now(), list(limits.several(runs, "runs"))
        lease = Change((), {"claim_expires_at": limits.deadline(now, ttl, "ttl"), "updated_at": now}, now)
        claims = [transitions.claim_of(run) for run in given]
        renewals = self._queue.renew(list(dict.fromkeys(claims)), lease) if claims else {}
        results: dict[tuple[str, str], Progress] = {}
        for claim, run in dict(zip(claims, given, strict=True)).items():
            if (renewal := renewals.get(claim)) is not None:
                with suppress(InvalidRunStateError):
                    results[claim] = (
                        self.record_progress(run, renew=ttl) if renewal.needs_room else renewal.progress
                    )
        return [results.get(claim) for claim in claims]

    def release(self, run: Run, *, delay: timedelta | None = None, error: RunError | None = None) -> Run:
        """Hands the run back, for a drain or, with `delay`, a backoff. A requested cancel ends it.

        `error` says why, and stays in `Run.error` until the run advances or ends.
        """
        now = self._now()
        columns = {} if error is None else run_columns({"error": error})
        if delay is None:
            columns["attempts"] = 0
        else:
            columns["available_at"] = limits.deadline(now, delay, "delay", zero=True)
        id, change = transitions.handing_back(run, {**columns, "status": "interrupted"}, now)
        row, found = self._runs.change(id, change)
        return self._let_go(row) if row else self._stop(run, found, now)

    def pause(self, run: Run, waiting: WaitPoint) -> Run:
        """Waits for `resume`, or for the wait's expiry. A requested cancel ends the run instead.

        Pause before notifying anyone, and use a new approval id each time.
        """
        now = self._now()
        limits.instance(waiting, WaitPoint, "waiting")
        columns = run_columns({"waiting": waiting, "available_at": waiting.expires_at})
        id, change = transitions.handing_back(run, {**transitions.PAUSED, **columns}, now)
        row, found = self._runs.change(id, change)
        return self._let_go(row) if row else self._stop(run, found, now)

    def pause_for(self, run: Run, run_ids: Collection[Id], *, timeout: timedelta | None = None) -> Run:
        """Waits until each of those runs has ended or is gone, or until the timeout, and is then due."""
        now, awaited = self._now(), limits.lookups(run_ids, "run_ids", limits.ID)
        until = None if timeout is None else limits.deadline(now, timeout, "timeout", zero=True)
        columns: RunColumns = {"available_at": until, "wait_id": secrets.randbits(63)}
        id, change = transitions.handing_back(run, {**transitions.PAUSED, **columns}, now)
        if id in awaited:
            raise invalid("run_ids", "must not name the run itself, which would wait for ever")
        if row := self._queue.pause_for(id, change, sorted(awaited)):
            return self._let_go(row)
        if (found := self._runs.get(id)) and passes(found, change.guard):
            raise invalid("run_ids", "names a run behind this one on its concurrency key, which cannot start")
        return self._stop(run, found, now)

    def finish(
        self,
        run: Run,
        status: TerminalStatus | RunStatus,
        *,
        output: Any = None,
        error: RunError | None = None,
    ) -> Run:
        """Ends the run as completed, failed or cancelled, whether or not a cancel was requested."""
        now = self._now()
        ending = transitions.ended(limits.choice(status, "status", TERMINAL), now)
        return self._end(run, {**ending, **run_columns({"output": output, "error": error})}, now)

    def resume(self, run_id: Id, approval_id: Id, answer: Any) -> Run:
        """Answers exactly the approval that the run is waiting on, unless that has timed out."""
        if answer is None:
            raise invalid("answer", "cannot be None, which is how a worker sees a timeout")
        now, text = self._now(), values.encode(answer, "answer")
        guard: Guard = (
            ("status", "in", ("waiting",)),
            ("approval_id", "is", limits.lookup(approval_id, "approval_id", limits.NAME)),
            ("available_at", "unset or after", now),
        )
        columns: RunColumns = {
            "status": "interrupted",
            "answer": text,
            "available_at": None,
            "updated_at": now,
        }
        change = Change(guard + transitions.among_options(text), columns, now)
        row, found = self._runs.change(lookup_id(run_id, "run_id"), change)
        if row:
            return self._let_go(row)
        if found and passes(found, guard) and (waiting := to_run(found).waiting):
            options = ", ".join(quoted(option.id) for option in waiting.options or ())
            raise invalid("answer", f"must be among the wait's options: {options}")
        raise refusal(found["id"], guard, found) if found else not_found(run_id)

    def cancel(self, run_id: Id) -> Run:
        """Asks a live worker to stop, or ends any other unfinished run at once. Likewise its children."""
        row, family = self._queue.cancel(lookup_id(run_id, "run_id"), transitions.cancellation(self._now()))
        if row is None:
            raise not_found(run_id)
        for id in family:
            self._hints.let_go(id)
        return self._let_go(row)

    def retry(self, run_id: Id) -> Run:
        """Queues a failed or cancelled run again, at the end of its key's line, with all that it stored."""
        now = self._now()
        guard: Guard = (("status", "in", ("failed", "cancelled")),)
        change = Change(guard, transitions.retried(now), now, moves=True, is_retry=True)
        row, found = self._runs.change(lookup_id(run_id, "run_id"), change)
        if row:
            return self._let_go(row)
        raise refusal(found["id"], guard, found) if found else not_found(run_id)

    def set_limit(self, agent: str, running: int | None) -> None:
        """Allows that many live claims on the agent's runs in the whole fleet. `None` removes the limit."""
        most = None if running is None else limits.integer(running, "running")
        self._queue.set_limit(limits.text(agent, "agent", limits.AGENT), most)

    def wait(self, run_id: Id, *, until: Statuses = TERMINAL, timeout: timedelta | None = None) -> Run:
        """Blocks until the run has ended, or is seen in such a status. Raises the built-in `TimeoutError`."""
        self._runs.require_no_transaction("queue.wait")
        wanted, id = (*statuses(until, "until"), *TERMINAL), lookup_id(run_id, "run_id")
        deadline = float("inf") if timeout is None else _deadline(timeout, "timeout")
        # Only a look of the caller's own says that the run is gone: the shared one may not see its rows.
        while row := self._runs.get(id):
            if row["status"] in wanted:
                return to_run(row)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"run {quoted(id)} is still {row['status']}")
            seen = self._poll.wait(row["id"], Expectation(row["id"], wanted), deadline)
            if seen and seen.row:
                return to_run(seen.row)
        raise not_found(run_id)

    def limits(self) -> dict[str, int]:
        """The limit of each agent that has one."""
        return self._queue.limits()

    def _enqueue(
        self, row: RunRow, scope: str | None, key: str | None, ttl: object, now: datetime
    ) -> IdempotencyClaim:
        limits.duration(ttl, "ttl")
        return self._queue.enqueue(
            row, None if key is None else key_row(scope, key, row["id"], now, ttl), now
        )

    def _claim(self, worker: str, ttl: timedelta, agents: list[str] | None, limit: int) -> list[Run]:
        now = self._now()
        request = ClaimRequest(worker, now, limits.deadline(now, ttl, "ttl"), agents, limit)
        return [] if agents == [] else [to_run(row) for row in self._queue.claim(request)]

    def _record(self, write: ProgressWrite, checkpoint: Checkpoint | CheckpointAppend | None) -> Progress:
        id, head, now = write.run_id, write.checkpoint, write.now
        for delta in self._writer.deltas(head, checkpoint) if head and checkpoint else [None]:
            if progress := self._queue.record(write, delta):
                if delta:
                    self._hints.put(id, delta.hint)
                return progress
        found, guard = self._runs.get(id), transitions.owned_by(write.owner)
        if found and passes(found, guard):
            if write.needs_room and has_run_out(found, now):
                return self._atomically(lambda queue: queue._record_if_room(found, write, checkpoint))
            if head and checkpoint and (error := self._writer.refusal(head, checkpoint)):
                raise error
        raise refusal(id, guard, found)

    def _record_if_room(
        self, row: RunRow, write: ProgressWrite, checkpoint: Checkpoint | CheckpointAppend | None
    ) -> Progress:
        if not self._queue.has_room_for(row, write.now):
            raise at_limit(row)
        return self._record(replace(write, needs_room=False), checkpoint)

    def _stop(self, run: Run, found: RunRow | None, now: datetime) -> Run:
        """Ends a run that could not be handed back, unless the cause was the fence and not a cancel."""
        id, guard = transitions.fence(run)
        self._hints.let_go(id)
        if found is None or not found["cancel_requested"] or not passes(found, guard):
            raise refusal(id, guard, found)
        return self._end(run, transitions.ended("cancelled", now), now)

    def _end(self, run: Run, columns: RunColumns, now: datetime) -> Run:
        id, guard = transitions.fence(run)
        ties = Ties(keyed=run.concurrency_key is not None, awaited=run.trigger.parent is not None)
        self._hints.let_go(id)
        row, found = self._runs.change(id, Change(guard, columns, now, moves=True), ties)
        if row is None:
            raise refusal(id, guard, found)
        return self._let_go(row)

    def _let_go(self, row: RunRow) -> Run:
        """Frees the messages of a run that has left its worker, and tells those here who wait for it."""
        self._hints.let_go(row["id"])
        if not self._runs.in_transaction:
            self._poll.offer(
                row["id"], lambda want: Sighting(row) if row["status"] in want.statuses else None
            )
        return to_run(row)


def _deadline(span: object, field: str) -> float:
    return time.monotonic() + limits.duration(span, field, zero=True).total_seconds()
