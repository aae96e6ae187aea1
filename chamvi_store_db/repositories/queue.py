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
    Step,
    Usage,
    WaitPoint,
)
from chamvi_store_db.repositories.checkpoints import CheckpointAccess
from chamvi_store_db.repositories.runs import RunAccess
from chamvi_store_db.rows.checkpoints import checkpoint_row
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.guards import Branch, Change, Test, passes, refusal
from chamvi_store_db.rows.idempotency import key_row
from chamvi_store_db.rows.runs import Row, run_columns, run_row, to_run
from chamvi_store_db.rows.steps import step_row
from chamvi_store_db.rows.times import utc
from chamvi_store_db.transcripts.deltas import Delta

STARTED: Final = {"status": "running", "available_at": None, "in_backlog": False}
"""What `claim_next` sets, beside the claim, the times and `attempts`."""
ADVANCED: Final = {"waiting": None, "approval_id": None, "answer": None, "attempts": 0}
"""What `record_progress` sets when it saves a first or a later checkpoint."""

_UNCLAIMED: Final = {"claim_owner": None, "claim_expires_at": None}
_ENDED: Final = {
    **_UNCLAIMED,
    **dict.fromkeys(("waiting", "approval_id", "answer", "available_at", "output", "error")),
    **dict.fromkeys(("holds_key", "in_backlog"), False),
}


class Turn(NamedTuple):
    """What one `record_progress` writes, all or nothing."""

    run_id: str
    change: Change
    steps: list[Row]
    checkpoint: Row | None


def _ending(status: str, now: datetime) -> Row:
    return {**_ENDED, "status": status, "finished_at": now}


def _fence(run: Run) -> tuple[str, tuple[Test, ...]]:
    limits.instance(run, Run, "run")
    if not isinstance(run.claim, Claim):
        raise invalid("run", "has no claim; pass the run that queue.claim_next() returned")
    owner = limits.text(run.claim.owner, "claim.owner", limits.NAME)
    return limits.text(run.id, "id", limits.ID), (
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


class Queue(RunAccess, CheckpointAccess):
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
            row["concurrency_key"] = limits.optional_text(
                run.trigger.concurrency_key, "trigger.concurrency_key", limits.NAME
            )
        limits.duration(ttl, "ttl")
        scope = limits.optional_text(scope, "scope", limits.SCOPE)
        key = run.trigger.idempotency_key if key is None else key
        if key is None or key == "":  # as a key, a missing header would make all such runs duplicates
            inserted = self._insert(row)
            claim = None if inserted is None else IdempotencyClaim(inserted, row["id"])
        else:
            scope = _default_scope(run) if scope is None else scope
            claim = self._enqueue(row, key_row(scope, key, run.id, now, ttl), now)
        if claim is None:
            raise unknown_scope()
        return claim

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
        """Stores one turn, all or nothing, behind the fence. With `renew` alone it is a heartbeat."""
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

        if checkpoint is None:
            result = self._record(Turn(id, Change(guard, columns), step_rows, None), None)
        else:
            row = checkpoint_row(checkpoint)
            if row["run_id"] != id:
                raise invalid("checkpoint", "must belong to the run")
            turn = Turn(id, Change(guard, columns), step_rows, row)
            result = self._save(row, checkpoint, lambda delta: self._record(turn, delta))
        if result is None:
            stored = self._get(id)
            if checkpoint and stored and passes(stored, guard) and (error := self._refusal(row, checkpoint)):
                raise error
            raise refusal(id, guard, stored)
        return Progress(bool(result["cancel_requested"]), utc(result["claim_expires_at"]))

    def release(self, run: Run, *, delay: timedelta | None = None) -> Run:
        """Hands the run back, for a drain or, with `delay`, a backoff. A requested cancel ends it."""
        now = self._now()
        columns: Row = {"status": "interrupted"}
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

    def finish(self, run: Run, status: str, *, output: Any = None, error: RunError | None = None) -> Run:
        """Ends the run as completed, failed or cancelled, whether or not a cancel was requested."""
        now = self._now()
        ending = _ending(limits.choice(status, "status", TERMINAL), now)
        return self._fenced(run, {**ending, **run_columns({"output": output, "error": error})}, now)

    def resume(self, run_id: str, approval_id: str, answer: Any) -> Run:
        """Answers exactly the approval that the run is waiting on, unless that has timed out."""
        if answer is None:
            raise invalid("answer", "cannot be None, which is how a worker sees a timeout")
        now = self._now()
        guard: tuple[Test, ...] = (
            ("status", "in", ("waiting",)),
            ("approval_id", "is", limits.lookup(approval_id, "approval_id", limits.NAME)),
            ("available_at", "unset or after", now),
        )
        columns = run_columns(
            {"status": "interrupted", "answer": answer, "available_at": None, "updated_at": now}
        )
        if row := self._change(limits.lookup(run_id, "run_id", limits.ID), Change(guard, columns)):
            return to_run(row)
        raise refusal(run_id, guard, self._get_or_fail(run_id))

    def cancel(self, run_id: str) -> Run:
        """Asks a live worker to stop, or ends any other unfinished run at once."""
        id, now = limits.lookup(run_id, "run_id", limits.ID), self._now()
        working: tuple[Test, ...] = (("status", "in", ("running",)), ("claim_expires_at", "after", now))
        branch = Branch(working, {"cancel_requested": True}, _ending("cancelled", now))
        change = Change((("status", "in", UNFINISHED),), {"updated_at": now}, branch)
        while not (row := self._change(id, change)):
            row = self._get_or_fail(run_id)
            if row["status"] in TERMINAL:  # otherwise it was inserted or revived between the two looks
                break
        return to_run(row)

    def _hand_back(self, run: Run, columns: Row, now: datetime) -> Run:
        # The backend takes the branch under the row's lock, so a cancel at the same moment is not lost.
        branch = Branch((("cancel_requested", "is", True),), _ending("cancelled", now), columns)
        return self._fenced(run, _UNCLAIMED, now, branch)

    def _fenced(self, run: Run, columns: Row, now: datetime, branch: Branch | None = None) -> Run:
        id, guard = _fence(run)
        self._hints.let_go(id)
        if row := self._change(id, Change(guard, {**columns, "updated_at": now}, branch)):
            return to_run(row)
        raise refusal(id, guard, self._get(id))

    @abstractmethod
    def _enqueue(self, row: Row, key: Row, now: datetime) -> IdempotencyClaim | None:
        """`None` if the run's scope is unknown."""

    @abstractmethod
    def _claim_next(
        self, owner: str, now: datetime, expires_at: datetime, agents: list[str] | None, limit: int
    ) -> list[Row]: ...

    @abstractmethod
    def _record(self, turn: Turn, delta: Delta | None) -> Row | None:
        """`cancel_requested`, `claim_expires_at` and, with a checkpoint, `saved`. `None` if refused."""
