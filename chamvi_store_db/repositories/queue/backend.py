"""What the queue's rules ask of a backend, beyond its `RunTable`."""

import secrets
from abc import ABC, abstractmethod
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct

from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.records.runs import Progress
from chamvi_store_db.repositories.queue.transitions import Cancel
from chamvi_store_db.rows.checkpoints import CheckpointRow
from chamvi_store_db.rows.guards import Change
from chamvi_store_db.rows.idempotency import KeyRow
from chamvi_store_db.rows.runs import RunRow
from chamvi_store_db.rows.steps import StepRow
from chamvi_store_db.transcripts.deltas import Delta


class ClaimRequest(NamedTuple):
    worker: str
    now: datetime
    expires_at: datetime
    agents: list[str] | None
    limit: int

    def new_owner(self) -> str:
        """No other claim has it. The backend appends a number for each run."""
        return f"{self.worker}#{secrets.token_hex(12)}."


class Outlook(NamedTuple):
    """What a claim that got nothing can expect."""

    overdue: bool
    """A run is due, but was locked or over its agent's limit."""
    next_due: datetime | None


class Submission(Struct):
    """One run of `submit_many`. They all share the rest of their row."""

    id: str
    trigger: bytes
    key: KeyRow | None


class ProgressWrite(Struct):
    """What one `record_progress` writes, all or nothing."""

    run_id: str
    owner: str
    now: datetime
    expires_at: datetime | None
    """The new end of the lease, if it is renewed."""
    usage: str | None
    steps: list[StepRow]
    size: int
    """The bytes of the steps' values."""
    checkpoint: CheckpointRow | None
    needs_room: bool
    """Refuse it if the claim has run out and the run's agent has a limit."""


class Renewal(NamedTuple):
    progress: Progress
    needs_room: bool = False
    """Not renewed, since the claim has run out and the run's agent has a limit."""


class Expectation(NamedTuple):
    """What a caller of `queue.wait` waits for."""

    run_id: str
    statuses: tuple[str, ...]


class Sighting(NamedTuple):
    row: RunRow | None
    """`None` if the run is gone."""


class QueueTable(ABC):
    @abstractmethod
    def enqueue(self, row: RunRow, key: KeyRow | None, now: datetime) -> IdempotencyClaim:
        """Stores a cancelled parent's child as cancelled. Raises `unknown_scope()`, with nothing written."""

    @abstractmethod
    def enqueue_many(self, shared: RunRow, runs: list[Submission], now: datetime) -> dict[str, str]:
        """The keys are distinct. For each id that was not stored, gives the run that its live key names."""

    @abstractmethod
    def claim(self, request: ClaimRequest) -> list[RunRow]: ...

    @abstractmethod
    def outlook(self, agents: list[str] | None, now: datetime) -> Outlook: ...

    @property
    def neighbourhood(self) -> object:
        """Equal for the tables that one call of `any_due` can look at."""
        return self

    def any_due(self, tables: list[Any], agents: list[str], now: datetime) -> list[bool]:
        """Whether each of those tables may have a due run. By default, only a claim tells."""
        return [True] * len(tables)

    @abstractmethod
    def record(self, write: ProgressWrite, delta: Delta | None) -> Progress | None:
        """`None`, with nothing written, if the fence, the limit or the checkpoint refuses."""

    @abstractmethod
    def renew(self, claims: list[tuple[str, str]], lease: Change) -> dict[tuple[str, str], Renewal]:
        """Renews each (run id, owner) that passes the fence, and leaves the others out of the result."""

    @abstractmethod
    def has_room_for(self, row: RunRow, now: datetime) -> bool:
        """Whether the run's agent may have one more live claim. In a transaction, it stays true."""

    @abstractmethod
    def pause_for(self, id: str, change: Change, awaited: list[str]) -> RunRow | None:
        """Applies the change, and wakes the run at once if none of the awaited is unfinished.

        `None` if the guard fails, or if one of them is unfinished and has the run's concurrency key.
        """

    @abstractmethod
    def cancel(self, id: str | None, cancel: Cancel) -> tuple[RunRow | None, list[str]]:
        """Applies it to the run and its descendants of kind "child". Gives the run, and all their ids."""

    @abstractmethod
    def set_limit(self, agent: str, running: int | None) -> None: ...

    @abstractmethod
    def limits(self) -> dict[str, int]: ...
