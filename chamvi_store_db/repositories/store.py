"""What the two built-in stores share."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from datetime import datetime
from functools import cached_property
from typing import Any, Final, Self

from chamvi_store_db.clock import Clock
from chamvi_store_db.protocols import Store
from chamvi_store_db.records.data import PurgeResult
from chamvi_store_db.repositories.agent_revisions import AgentRevisions
from chamvi_store_db.repositories.artifacts import Artifacts
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.repositories.checkpoints import Checkpoints
from chamvi_store_db.repositories.conversations import Conversations
from chamvi_store_db.repositories.effects import Effects
from chamvi_store_db.repositories.idempotency import Idempotency
from chamvi_store_db.repositories.locks import Locks
from chamvi_store_db.repositories.queue import Queue
from chamvi_store_db.repositories.retention import Retention
from chamvi_store_db.repositories.runs import Runs
from chamvi_store_db.repositories.state import State
from chamvi_store_db.repositories.steps import Steps
from chamvi_store_db.repositories.streams import Streams


@dataclass(frozen=True, kw_only=True)
class StoreFields(Store):
    """The fields as `dataclasses.replace` takes them: any repository that fits its protocol."""

    queue: Queue
    retention: Retention
    streams: Streams
    _expiring: tuple[Idempotency, Locks] = field(repr=False)
    """The backend's own, even if `dataclasses.replace` puts others in the public fields."""


_PARTS: Final = frozenset(each.name for each in fields(StoreFields))


class BuiltInStore(StoreFields, ABC):
    """All ten repositories, and what needs the backend's own data.

    This and its subclasses are not decorated as dataclasses, or `replace` would demand these very classes.
    """

    runs: Runs
    steps: Steps
    checkpoints: Checkpoints
    idempotency: Idempotency
    locks: Locks
    effects: Effects
    state: State
    artifacts: Artifacts
    agent_revisions: AgentRevisions
    conversations: Conversations

    @property
    def clock(self) -> Clock:
        """Where this store gets the time."""
        return self._expiring[0]._clock

    @abstractmethod
    def transaction(self) -> AbstractContextManager[Self]:
        """A view whose calls are kept together, or not at all if the block raises. It can be nested."""

    def _moved(self, kind: type[Repository], backend: object, **changes: Any) -> Self:
        """The store with each repository of that kind made anew on `backend`. A user's own stays as it is."""

        def move(name: str) -> Any:
            if name == "_expiring":
                return tuple(type(part)(backend) for part in self._expiring)  # type: ignore[call-arg]
            part = getattr(self, name)
            return type(part)(backend) if isinstance(part, kind) else part  # type: ignore[call-arg]

        view = object.__new__(type(self))
        vars(view).update({name: value for name, value in vars(self).items() if name not in _PARTS})
        vars(view).update(changes, _move=move)
        return view

    def purge_expired(self, now: datetime | None = None, *, dry_run: bool = False) -> PurgeResult:
        """Deletes the idempotency keys and locks that have expired by `now`, or by the clock."""
        return PurgeResult(*(own.purge_expired(now, dry_run=dry_run) for own in self._expiring))


def _made_on_first_use(name: str) -> cached_property[Any]:
    """For a view, which as a rule uses one or two of its repositories. A store itself has them all."""
    part: cached_property[Any] = cached_property(lambda view: view._move(name))
    part.__set_name__(BuiltInStore, name)
    return part


for _name in _PARTS:
    setattr(BuiltInStore, _name, _made_on_first_use(_name))
