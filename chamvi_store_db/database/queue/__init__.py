"""`queue` on PostgreSQL. `statements.sql` shows its statements as the server gets them."""

from datetime import datetime
from typing import Any, Final

from sqlalchemy import func, or_, select, true

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.checkpoints import DatabaseCheckpointTable
from chamvi_store_db.database.execution.batches import Call
from chamvi_store_db.database.execution.commands import Tuples
from chamvi_store_db.database.execution.executor import Executor, Params
from chamvi_store_db.database.execution.statements import Statement, read
from chamvi_store_db.database.queue import agent_limits, claim, intake, progress
from chamvi_store_db.database.queue.cancelling import cancel_family
from chamvi_store_db.database.queue.claimer import Claimer
from chamvi_store_db.database.runs import key_lines, waits
from chamvi_store_db.database.runs.results import RUN_COLUMNS
from chamvi_store_db.database.runs.table import DatabaseRunTable, new_token
from chamvi_store_db.database.runs.updates import bind
from chamvi_store_db.database.sql import IDS, RUNS, array_param, readables
from chamvi_store_db.database.wakeups import POLL_INTERVAL
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.records.runs import Progress
from chamvi_store_db.repositories.checkpoints import CheckpointWriter
from chamvi_store_db.repositories.queue import Queue
from chamvi_store_db.repositories.queue.backend import (
    ClaimRequest,
    Expectation,
    Outlook,
    ProgressWrite,
    QueueTable,
    Renewal,
    Sighting,
    Submission,
)
from chamvi_store_db.repositories.queue.transitions import Cancel
from chamvi_store_db.repositories.waiting import SharedPoll
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.guards import Change
from chamvi_store_db.rows.idempotency import KeyRow
from chamvi_store_db.rows.runs import RunRow
from chamvi_store_db.rows.times import utc
from chamvi_store_db.transcripts.deltas import Delta

_PAUSES: Final = (0.002, 0.01, 0.04)
"""The seconds before each further try to renew a claim whose row is locked, as by its own turn."""


def _sightings() -> Any:
    """The number of each expectation that is met, with the run unless it is gone."""
    arrays = func.unnest(IDS, array_param(RUNS.c.status, "statuses"))
    given = arrays.table_valued("id", "statuses", with_ordinality="number").render_derived("given")
    wanted = (RUNS.c[column.name] for column in RUN_COLUMNS)
    run = select(*wanted).where(RUNS.c.id == given.c.id).limit(1).lateral("run")
    is_met = or_(run.c.id.is_(None), func.strpos(given.c.statuses, run.c.status) > 0)
    return select(given.c.number, *readables(run)).outerjoin_from(given, run, true()).where(is_met)


_SIGHTINGS: Final = read(_sightings)


def _run_poll(executor: Executor) -> SharedPoll[Expectation, Sighting]:
    def look(expectations: list[Expectation]) -> dict[Expectation, Sighting]:
        params = {
            "ids": [each.run_id for each in expectations],
            "statuses": [" ".join(each.statuses) for each in expectations],
        }
        rows = executor.rows(_SIGHTINGS, params)
        return {expectations[row["number"] - 1]: Sighting(None if row["id"] is None else row) for row in rows}

    return SharedPoll(look, POLL_INTERVAL)


class DatabaseQueueTable(QueueTable):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._claimer = Claimer(executor)
        self.runs = DatabaseRunTable(executor)
        self._notice = self.runs.wakeups.notice

    def enqueue(self, row: RunRow, key: KeyRow | None, now: datetime) -> IdempotencyClaim:
        keyed, bound = row["key_place"] is not None, bool(row["conversation_scope_id"])
        shape = keyed, bound, row["is_child"], key is not None
        params: dict[str, object] = {**row, **(key or {}), "now": now}
        batch = [intake.enqueue_each(*shape)]
        if keyed:
            params["token"], batch = new_token(), key_lines.around("the new run's", batch, True)

        def alone() -> Tuples | None:
            statement = intake.enqueue(*shape)
            while (found := self.runs.join_line(statement, params, unless_duplicate=key is not None)) == []:
                pass
            return found

        call = Call(params, (row["id"], key["digest"]) if key else (row["id"],), self._notice)
        found = self._executor.run_grouped(tuple(batch), call, alone)
        created, run_id = (False, row["id"]) if found is None else found[0]
        if run_id is None:
            raise unknown_scope()
        if created:
            self.runs.announce()
        return IdempotencyClaim(created, run_id)

    def enqueue_many(self, shared: RunRow, runs: list[Submission], now: datetime) -> dict[str, str]:
        keys = [run.key for run in runs if run.key]
        params = {
            **shared,
            "now": now,
            "ids": [run.id for run in runs],
            "triggers": [run.trigger for run in runs],
        }
        calls: list[tuple[Statement[Any], Params]] = [(intake.enqueue_many(bool(keys)), params)]
        if keys:
            params["digests"] = [run.key and run.key["digest"] for run in runs]
            arrays = {
                "key_digests": [key["digest"] for key in keys],
                "keys": [key["key"] for key in keys],
                "key_run_ids": [key["run_id"] for key in keys],
            }
            calls.insert(0, (intake.CLAIM_KEYS, {**keys[0], **arrays, "now": now}))
        duplicates: dict[str, str] = dict(self._executor.run_together(*calls, then=self._notice)[-1])
        self.runs.announce()
        return duplicates

    def claim(self, request: ClaimRequest) -> list[RunRow]:
        return self._claimer.take(request)

    def outlook(self, agents: list[str] | None, now: datetime) -> Outlook:
        return self._claimer.outlook(agents, now)

    @property
    def neighbourhood(self) -> object:
        return self._executor.engine

    def any_due(self, tables: list[Any], agents: list[str], now: datetime) -> list[bool]:
        schemas = [table._executor.schema for table in tables]
        return self._executor.value_in_each(schemas, claim.ANY_DUE, {"agents": agents, "now": now})

    def record(self, write: ProgressWrite, delta: Delta | None) -> Progress | None:
        return progress.record(self._executor, write, delta)

    def renew(self, claims: list[tuple[str, str]], lease: Change) -> dict[tuple[str, str], Renewal]:
        """It waits for no lock, so one run in a long transaction cannot cost the others their leases."""
        params: dict[str, object] = {}
        statement, renewals = progress.renew(bind(lease, params)), {}
        for pause in (*_PAUSES, None):
            params.update(ids=[id for id, _ in claims], owners=[owner for _, owner in claims])
            (row,) = statement.named(self._executor.run_urgently(statement, params))
            cancelled, needs_room = set(row["cancelled"] or ()), set(row["needs_room"] or ())
            locked = dict(zip(row["locked"] or (), row["expiries"] or (), strict=True))
            for number in row["fenced"] or ():
                if number not in locked or pause is None:
                    expires_at = utc(locked.get(number, lease.columns["claim_expires_at"]))
                    renewals[claims[number - 1]] = Renewal(
                        Progress(number in cancelled, expires_at), number in needs_room
                    )
            if not (claims := [claims[number - 1] for number in locked]) or pause is None:
                break
            Signal().wait(pause)
        return renewals

    def has_room_for(self, row: RunRow, now: datetime) -> bool:
        params = {"agent": row["agent"], "now": now, "token": new_token()}
        _, rooms = self._executor.run_together((agent_limits.LOCK, params), (agent_limits.ROOM, params))
        return all(room > 0 for (room,) in rooms)

    def pause_for(self, id: str, change: Change, awaited: list[str]) -> RunRow | None:
        params: dict[str, object] = {"id": id, "ids": awaited}
        statement = waits.pause_for(bind(change, params))
        _, rows = self._executor.run_together((waits.MARK, params), (statement, params), then=self._notice)
        self.runs.announce()
        return self.runs.whole(statement.named(rows), change.columns)

    def cancel(self, id: str | None, cancel: Cancel) -> tuple[RunRow | None, list[str]]:
        rows, family = cancel_family(self._executor, id, cancel, self._notice)
        self.runs.announce()
        return self.runs.whole(rows, {}), family

    def set_limit(self, agent: str, running: int | None) -> None:
        statement = agent_limits.REMOVE if running is None else agent_limits.SET
        self._executor.run(statement, {"agent": agent, "running": running, "locked_by": 0}, self._notice)
        self.runs.announce()

    def limits(self) -> dict[str, int]:
        return dict(self._executor.run(agent_limits.LIST, {}))


class DatabaseQueue(DatabaseRepository, Queue):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._queue = table = DatabaseQueueTable(executor)
        self._runs = table.runs
        self._writer = CheckpointWriter(DatabaseCheckpointTable(executor), self._hints)
        self._poll = executor.kept(_run_poll)
