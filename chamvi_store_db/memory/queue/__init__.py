"""`queue` in memory."""

from datetime import datetime, timedelta

from chamvi_store_db.memory.base import POLL_INTERVAL, Data, HoldsData, MemoryRepository, locked
from chamvi_store_db.memory.checkpoints import MemoryCheckpointTable
from chamvi_store_db.memory.expiry import live
from chamvi_store_db.memory.queue.claim import live_claims, take
from chamvi_store_db.memory.run_table import MemoryRunTable
from chamvi_store_db.memory.steps import append_steps
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.records.runs import UNFINISHED, Progress
from chamvi_store_db.repositories.checkpoints import CheckpointWriter, Written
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
from chamvi_store_db.repositories.queue.progress import has_run_out
from chamvi_store_db.repositories.queue.transitions import ADVANCED, STILLBORN, WOKEN, Cancel, owned_by
from chamvi_store_db.repositories.run_table import ANY_TIES
from chamvi_store_db.repositories.waiting import SharedPoll
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.guards import Change, passes
from chamvi_store_db.rows.idempotency import KeyRow
from chamvi_store_db.rows.runs import RunColumns, RunRow, to_progress
from chamvi_store_db.transcripts.deltas import Delta


class MemoryQueueTable(HoldsData, QueueTable):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self.runs = MemoryRunTable(data)
        self.checkpoints = MemoryCheckpointTable(data)

    @locked
    def enqueue(self, row: RunRow, key: KeyRow | None, now: datetime) -> IdempotencyClaim:
        if self._data.binds_to_unknown_scope(row):
            raise unknown_scope()
        if key and (first := live(self._data.keys, key["digest"], now)):
            return IdempotencyClaim(False, first["run_id"])
        parent = self.runs.get(row["parent_id"]) if row["is_child"] else None
        if parent and (parent["status"] == "cancelled" or parent["cancel_requested"]):
            row = {**row, **STILLBORN, "finished_at": now}
        if (created := self.runs.insert(row)) and key:
            self._data.keys[key["digest"]] = key
        return IdempotencyClaim(created, row["id"])

    @locked
    def enqueue_many(self, shared: RunRow, runs: list[Submission], now: datetime) -> dict[str, str]:
        claims = {
            run.id: self.enqueue({**shared, "id": run.id, "trigger": run.trigger}, run.key, now)
            for run in runs
        }
        return {id: claim.run_id for id, claim in claims.items() if not claim.created}

    @locked
    def claim(self, request: ClaimRequest) -> list[RunRow]:
        return take(self._data, self.runs, request)

    def outlook(self, agents: list[str] | None, now: datetime) -> Outlook:
        """A look costs next to nothing here, so the waiter may as well take one."""
        return Outlook(False, now + timedelta(seconds=POLL_INTERVAL))

    @locked
    def record(self, write: ProgressWrite, delta: Delta | None) -> Progress | None:
        id, guard = write.run_id, owned_by(write.owner)
        row, advanced = self.runs.get(id), False
        if row is None or not passes(row, guard) or (write.needs_room and self._needs_room(row, write.now)):
            return None
        if write.checkpoint and delta:
            before = self.checkpoints.head(id)
            if self.checkpoints.write(write.checkpoint, delta) is not Written.SAVED:
                return None
            advanced = before is None or before.step_index < write.checkpoint["step_index"]
        added = append_steps(self._data, id, write.steps)
        columns: RunColumns = {"updated_at": write.now}
        if write.expires_at is not None:
            columns["claim_expires_at"] = write.expires_at
        if write.usage is not None and (added or not write.steps):
            columns["usage"] = write.usage
        if advanced or any(step["key"] is not None and step["error"] is None for step in added):
            columns |= ADVANCED
        changed = self.runs.try_change(id, Change(guard, columns, write.now), ANY_TIES)
        return None if changed is None else to_progress(changed)

    @locked
    def renew(self, claims: list[tuple[str, str]], lease: Change) -> dict[tuple[str, str], Renewal]:
        renewals = {}
        for id, owner in claims:
            if (row := self.runs.get(id)) and passes(row, owned_by(owner)):
                needs_room = self._needs_room(row, lease.now)
                renewed = None if needs_room else self.runs.try_change(id, lease, ANY_TIES)
                renewals[id, owner] = Renewal(to_progress(renewed or row), needs_room)
        return renewals

    @locked
    def has_room_for(self, row: RunRow, now: datetime) -> bool:
        most = self._data.limits.get(row["agent"])
        return most is None or live_claims(self._data, row["agent"], now) < most

    @locked
    def pause_for(self, id: str, change: Change, awaited: list[str]) -> RunRow | None:
        row, data = self.runs.get(id), self._data
        unfinished = [run for run in map(self.runs.get, awaited) if run and run["status"] in UNFINISHED]
        if row is None or not passes(row, change.guard) or any(_share_a_key(row, run) for run in unfinished):
            return None
        data.awaited_ids.setdefault(id, set()).update(awaited)
        for run in unfinished:
            data.runs.put({**run, "awaited": True})
            data.waiters.setdefault(run["id"], {})[id] = change.columns["wait_id"]
        columns: RunColumns = {
            **change.columns,
            **({} if unfinished else WOKEN),
            "waits_left": len(unfinished),
        }
        return self.runs.change(id, change._replace(columns=columns)).changed

    @locked
    def cancel(self, id: str | None, cancel: Cancel) -> tuple[RunRow | None, list[str]]:
        family = self._data.runs.descendants([id]) if id is not None and self.runs.get(id) else []
        for member in family:
            for change in cancel:
                self.runs.change(member, change)
        return self.runs.get(id), family

    @locked
    def set_limit(self, agent: str, running: int | None) -> None:
        if running is None:
            self._data.limits.pop(agent, None)
        else:
            self._data.limits[agent] = running
            self.runs.wakeups.saw_limits = True
        self.runs.announce()

    @locked
    def limits(self) -> dict[str, int]:
        return dict(sorted(self._data.limits.items()))

    @locked
    def sightings(self, expectations: list[Expectation]) -> dict[Expectation, Sighting]:
        seen = {each: self.runs.get(each.run_id) for each in expectations}
        return {
            each: Sighting(row) for each, row in seen.items() if row is None or row["status"] in each.statuses
        }

    def _needs_room(self, row: RunRow, now: datetime) -> bool:
        return row["agent"] in self._data.limits and has_run_out(row, now)


def _share_a_key(one: RunRow, other: RunRow) -> bool:
    key = one["concurrency_key"]
    return key is not None and (one["agent"], key) == (other["agent"], other["concurrency_key"])


class MemoryQueue(MemoryRepository, Queue):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._queue = table = MemoryQueueTable(data)
        self._runs = table.runs
        self._writer = CheckpointWriter(table.checkpoints, self._hints)
        self._poll = SharedPoll(table.sightings, POLL_INTERVAL)
