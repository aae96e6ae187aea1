"""What a worker and each of its agents were given."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Final

from chamvi_store_db.records.runs import Run
from chamvi_store_db.worker.runtime import Runtime
from chamvi_store_db.worker.schedule import Schedule

_LONGEST_BACKOFF: Final = timedelta(hours=1)


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    store: Any
    """A sync or an async store. `runtime.result` gives what a call of it returns."""
    runtime: Runtime
    name: str
    concurrency: int
    lease: timedelta
    step_timeout: timedelta
    grace: timedelta
    notify: Callable[[Run], object] | None


@dataclass(frozen=True, slots=True)
class Agent:
    function: Callable[..., Any]
    max_attempts: int
    backoff: timedelta
    schedule: Schedule | None

    def delay(self, attempts: int) -> timedelta:
        """The backoff after that many fruitless attempts. A first one of over an hour stays as given."""
        seconds = self.backoff.total_seconds() * 2 ** min(max(attempts - 1, 0), 40)
        longest = max(self.backoff, _LONGEST_BACKOFF).total_seconds()
        return timedelta(seconds=min(seconds, longest) * random.uniform(0.75, 1))
