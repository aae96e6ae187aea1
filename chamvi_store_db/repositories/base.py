"""What every repository has."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import datetime
from typing import Self, TypeVar

from chamvi_store_db import limits
from chamvi_store_db.clock import Clock
from chamvi_store_db.transcripts.hints import Hints

T = TypeVar("T")


class Repository(ABC):
    _clock: Clock
    _hints: Hints

    def _now(self) -> datetime:
        return limits.moment(self._clock.now(), "clock.now()")

    @abstractmethod
    def _atomically(self, work: Callable[[Self], T]) -> T:
        """Runs `work` as one transaction, on a repository that is bound to it.

        `work` decides before it writes, since a refusal must not undo a caller's transaction.
        It may be run again after a rollback.
        """
