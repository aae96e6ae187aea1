"""`store.queue`: the states of a run, and the fence around its worker."""

import secrets
from abc import abstractmethod
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from typing import Any, Final, NamedTuple
from urllib.parse import quote

from chamvi_store_db import limits
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.records.runs import (
    TERMINAL,
    UNFINISHED,
    Checkpoint,
    CheckpointAppend,
    Claim,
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
from chamvi_store_db.repositories.runs import RunTable
from chamvi_store_db.rows.checkpoints import CheckpointRow, checkpoint_row
from chamvi_store_db.rows.guards import Branch, Change, Condition, passes, refusal
from chamvi_store_db.rows.idempotency import KeyRow, key_row
from chamvi_store_db.rows.runs import RunColumns, RunRow, run_columns, run_row, to_run
from chamvi_store_db.rows.steps import StepRow, step_row
from chamvi_store_db.transcripts.deltas import Delta

STARTED: Final[RunColumns] = {"status": "running", "available_at": None, "in_backlog": False}
"""What `claim_next` sets, beside the claim, the times and `attempts`."""
ADVANCED: Final[RunColumns] = {"waiting": None, "approval_id": None, "answer": None, "attempts": 0}
"""What `record_progress` sets when it saves a first or a later checkpoint."""

_UNCLAIMED: Final[RunColumns] = {"claim_owner": None, "claim_expires_at": None}
_ENDED: Final[RunColumns] = {
    **_UNCLAIMED,
    "waiting": None,
    "approval_id": None,
    "answer": None,
    "available_at": None,
    "output": None,
    "error": None,
    "holds_key": False,
    "in_backlog": False,
}


class ProgressWrite(NamedTuple):
    """What one `record_progress` writes, all or nothing."""

    run_id: str
    change: Change
    steps: list[StepRow]
    checkpoint: CheckpointRow | None


class Recorded(NamedTuple):
    progress: Progress
    saved: bool
    """False for a write with no checkpoint, or with one older than the stored one."""


def _ending(status: str, now: datetime) -> RunColumns:
    return {**_ENDED, "status": status, "finished_at": now}


def _fence(run: Run) -> tuple[str, tuple[Condition, ...]]:
    limits.instance(run, Run, "run")
    if not isinstance(run.claim, Claim):
        raise invalid("run", "has no claim; pass the run that queue.claim_next() returned")
    owner = limits.identifier(run.claim.owner, "claim.owner", limits.NAME)
    return limits.identifier(run.id, "id", limits.ID), (
        ("status", "in", ("running",)),
        ("claim_owner", "is", owner),
    )


def _default_scope(run: Run) -> str:
    invoker = run.trigger.invoker
    parts = [run.agent, run.trigger.channel, *((invoker.kind, invoker.id) if invoker else ())]
    scope = ":".join(quote(part, safe="!'()*", errors="surrogatepass") for part in parts)
    if len(scope) > limits.SCOPE:
        raise invalid(
            "scope",
            f"must be given: the default, made from the agent, channel and invoker, is longer "
            f"than {limits.SCOPE:,} characters",
        )
    return scope


class Queue(Repository):
    _runs: RunTable
    _writer: CheckpointWriter

    def enqueue(
        self,
        run: Run,
        *,
        scope: str | None = None,
        key: str | None = None,
        ttl: timedelta = timedelta(days=7),
    ) -> IdempotencyClaim:
        """Claims the idempotency key and inserts the run, or does neither.

        `key` and an unset concurrency key default to the trigger's. `scope` defaults to the agent, the
        channel and the invoker, so that two senders' keys never meet.
        """
        row, now = run_row(run), self._now()
        if row["status"] != "queued" or run.claim is not None:
            raise invalid("run", "must be queued and unclaimed to be enqueued")
        if run.concurrency_key is None:
            row["concurrency_key"] = limits.optional_identifier(
                run.trigger.concurrency_key, "trigger.concurrency_key", limits.NAME
            )
        limits.duration(ttl, "ttl")
        scope = limits.optional_identifier(scope, "scope", limits.SCOPE)
        key = run.trigger.idempotency_key if key is None else key
        if key is None or key == "":  # as a key, a missing header would make all such runs duplicates
            return IdempotencyClaim(self._runs.insert(row), row["id"])
        scope = _default_scope(run) if scope is None else scope
        return self._enqueue(row, key_row(scope, key, run.id, now, ttl), now)

    def claim_next(
        self, worker: str, ttl: timedelta, *, agent: str | Collection[str] | None = None, limit: int = 1
    ) -> list[Run]:
        """Takes the runs that have been due longest, without waiting for other workers.

        Pass each returned run, as it is, to the fenced calls: its claim names this one attempt.
        """
        now = self._now()
        # The backend appends a number for each run.
        owner = f"{limits.text(worker, 'worker', limits.WORKER)}#{secrets.token_hex(12)}."
        expires_at = limits.deadline(now, ttl, "ttl")
        agents = None
        if agent is not None:
            agents = limits.lookups([agent] if isinstance(agent, str) else agent, "agent", limits.AGENT)
        if not limits.integer(limit, "limit", limits.INT64) or agents == []:
            return []
        return [to_run(row) for row in self._claim_next(owner, now, expires_at, agents, int(limit))]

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
        (id, guard), now = _fence(run), self._now()
        columns = {} if usage is None else run_columns({"usage": usage})
        columns["updated_at"] = now
        if renew is not None:
            columns["claim_expires_at"] = limits.deadline(now, renew, "renew")
        step_rows, size = [], 0
        for index, step in enumerate(limits.several(steps, "steps")):
            row = step_row(step, f"steps[{index}].")
            if row["run_id"] != id:
                raise invalid("steps", "must all belong to the run")
            size = limits.call_size((row["input"], row["output"], row["error"]), "steps", size)
            step_rows.append(row)

        write = ProgressWrite(id, Change(guard, columns), step_rows, None)
        if checkpoint is None:
            if recorded := self._record(write, None):
                return recorded.progress
            raise refusal(id, guard, self._runs.get(id))

        head = checkpoint_row(checkpoint)
        if head["run_id"] != id:
            raise invalid("checkpoint", "must belong to the run")
        for delta in self._writer.deltas(head, checkpoint):
            if recorded := self._record(write._replace(checkpoint=head), delta):
                if recorded.saved:
                    self._hints.put(id, delta.hint)
                return recorded.progress
        stored = self._runs.get(id)
        if stored and passes(stored, guard) and (error := self._writer.refusal(head, checkpoint)):
            raise error
        raise refusal(id, guard, stored)

    def release(self, run: Run, *, delay: timedelta | None = None) -> Run:
        """Hands the run back, for a drain or, with `delay`, a backoff. A requested cancel ends it."""
        now = self._now()
        columns: RunColumns = {"status": "interrupted"}
        if delay is None:
            columns["attempts"] = 0
        else:
            columns["available_at"] = limits.deadline(now, delay, "delay", zero=True)
        return self._hand_back(run, columns, now)

    def pause(self, run: Run, waiting: WaitPoint) -> Run:
        """Waits for `resume`, or for the wait's expiry. A requested cancel ends the run instead.

        Pause before notifying anyone, and use a new approval id each time.
        """
        limits.instance(waiting, WaitPoint, "waiting")
        columns = run_columns(
            {"status": "waiting", "waiting": waiting, "available_at": waiting.expires_at, "answer": None}
        )
        return self._hand_back(run, {**columns, "attempts": 0}, self._now())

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
        ending = _ending(limits.choice(status, "status", TERMINAL), now)
        return self._fenced(run, {**ending, **run_columns({"output": output, "error": error})}, now)

    def resume(self, run_id: str, approval_id: str, answer: Any) -> Run:
        """Answers exactly the approval that the run is waiting on, unless that has timed out."""
        if answer is None:
            raise invalid("answer", "cannot be None, which is how a worker sees a timeout")
        now = self._now()
        guard: tuple[Condition, ...] = (
            ("status", "in", ("waiting",)),
            ("approval_id", "is", limits.lookup(approval_id, "approval_id", limits.NAME)),
            ("available_at", "unset or after", now),
        )
        columns = run_columns(
            {"status": "interrupted", "answer": answer, "available_at": None, "updated_at": now}
        )
        if row := self._runs.change(limits.lookup(run_id, "run_id", limits.ID), Change(guard, columns)):
            return to_run(row)
        raise refusal(run_id, guard, self._runs.get_or_fail(run_id))

    def cancel(self, run_id: str) -> Run:
        """Asks a live worker to stop, or ends any other unfinished run at once."""
        id, now = limits.lookup(run_id, "run_id", limits.ID), self._now()
        working: tuple[Condition, ...] = (("status", "in", ("running",)), ("claim_expires_at", "after", now))
        branch = Branch(working, {"cancel_requested": True}, _ending("cancelled", now))
        change = Change((("status", "in", UNFINISHED),), {"updated_at": now}, branch)
        while not (row := self._runs.change(id, change)):
            row = self._runs.get_or_fail(run_id)
            if row["status"] in TERMINAL:  # otherwise it was inserted or revived between the two looks
                break
        return to_run(row)

    def _hand_back(self, run: Run, columns: RunColumns, now: datetime) -> Run:
        # The backend takes the branch under the row's lock, so a cancel at the same moment is not lost.
        branch = Branch((("cancel_requested", "is", True),), _ending("cancelled", now), columns)
        return self._fenced(run, _UNCLAIMED, now, branch)

    def _fenced(self, run: Run, columns: RunColumns, now: datetime, branch: Branch | None = None) -> Run:
        id, guard = _fence(run)
        self._hints.let_go(id)
        if row := self._runs.change(id, Change(guard, {**columns, "updated_at": now}, branch)):
            return to_run(row)
        raise refusal(id, guard, self._runs.get(id))

    @abstractmethod
    def _enqueue(self, row: RunRow, key: KeyRow, now: datetime) -> IdempotencyClaim:
        """Raises `unknown_scope()`, with nothing written."""

    @abstractmethod
    def _claim_next(
        self, owner: str, now: datetime, expires_at: datetime, agents: list[str] | None, limit: int
    ) -> list[RunRow]: ...

    @abstractmethod
    def _record(self, write: ProgressWrite, delta: Delta | None) -> Recorded | None:
        """`None`, with nothing written, if the fence or the checkpoint refuses."""
