"""What an agent is given."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Final, Generic, TypeVar

from chamvi_store_db import limits
from chamvi_store_db.errors import invalid
from chamvi_store_db.limits import Id
from chamvi_store_db.records.runs import ApprovalOption, Run, StepKind, Usage
from chamvi_store_db.repositories.store import BuiltInStore
from chamvi_store_db.worker.attempt import Attempt
from chamvi_store_db.worker.runtime import complete
from chamvi_store_db.worker.scope import Call, Scope, current_scope
from chamvi_store_db.worker.waits import Waits

S = TypeVar("S")

ASK_TIMEOUT: Final = timedelta(days=7)


class BaseJob(Generic[S]):
    def __init__(self, attempt: Attempt) -> None:
        self.run: Run = attempt.run
        """The run as it was claimed. Pass it to the store's fenced calls."""
        self.store: S = attempt.store
        self._calls = Waits(attempt)

    @property
    def step_key(self) -> str:
        """Inside a step's function: a key that is the same on each try, and that no other step has."""
        return self._calls.journal.unique(self._step("job.step_key")[1].id)

    def add_usage(self, usage: Usage) -> None:
        """Inside a step's function: stores the usage with that step, and adds it to the run's."""
        limits.instance(usage, Usage, "usage")
        limits.integer(usage.input_tokens, "usage.input_tokens", limits.INT64)
        limits.integer(usage.output_tokens, "usage.output_tokens", limits.INT64)
        self._step("job.add_usage")[0].add_usage(usage)

    def _step(self, what: str) -> tuple[Scope, Call]:
        scope = self._calls.scope
        if scope.step is None:
            raise invalid(what, "works only inside a step's function, or a thread that has its context")
        return scope, scope.step


class Job(BaseJob[BuiltInStore]):
    """One run in the hands of a sync worker."""

    def step(
        self,
        name: str,
        function: Callable[..., Any],
        *args: Any,
        kind: StepKind = "tool",
        returns: Any = None,
        timeout: timedelta | None = None,
        key: Id | None = None,
    ) -> Any:
        """Calls the function unless its result is stored. Gives the stored form, or a `returns` of it."""
        return complete(self._calls.step(name, function, args, kind, returns, timeout, key))

    def ask(
        self,
        title: str,
        *,
        options: Iterable[str | ApprovalOption] | None = None,
        body: str | None = None,
        timeout: timedelta = ASK_TIMEOUT,
        key: Id | None = None,
        **fields: Any,
    ) -> Any:
        """Pauses the run. Gives the answer of `queue.resume`, or `None` after the timeout."""
        return complete(self._calls.ask(title, options, body, timeout, key, fields))

    def sleep(self, duration: timedelta) -> None:
        """Pauses the run for that long, counted from the first call."""
        complete(self._calls.sleep(duration))

    def start(self, agent: str, payload: Any = None, **options: Any) -> str:
        """Submits a child run, once, and gives its id. The options are those of `queue.submit`."""
        return complete(self._calls.start(agent, payload, options))

    def wait(self, *run_ids: Id) -> list[Run]:
        """Pauses the run until those have all ended."""
        return complete(self._calls.wait(run_ids))

    def call(self, agent: str, payload: Any = None, **options: Any) -> Any:
        """Starts a child and gives its output. Raises `StepError` if it fails or is cancelled."""
        return complete(self._calls.call(agent, payload, options))


def current_job() -> Any:
    """The `Job` of the agent or step that is running, sync or async, or `None`."""
    scope = current_scope.get()
    return None if scope is None else scope.job
