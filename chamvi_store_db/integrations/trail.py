"""What the adapters that replay through a job share: keys for steps, failures and approvals."""

from collections import Counter
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, Self

from chamvi_store_db.asyncio.worker import Job
from chamvi_store_db.errors import FatalError, StepError
from chamvi_store_db.records.runs import StepKind


def make_fatal(error: Exception) -> None:
    """Has a framework's exception fail the run at once, unless the agent catches it under its own class."""
    if not isinstance(error, FatalError):
        kind: type = type(error)
        error.__class__ = _fatal_kind(kind)


@cache
def _fatal_kind(kind: type) -> type:
    return type(kind.__name__, (kind, FatalError), {"code": kind.__name__})


class Trail:
    """The job calls of one run of a framework's agent.

    A framework makes them from tasks of its own, in any order. So each is keyed by what it is, such as a
    tool call's id, and by how often this run has made it.
    """

    def __init__(self, job: Job, id: str, *, is_replay: bool = False) -> None:
        self.job = job
        self.id = id
        self.is_replay = is_replay
        self.is_failing = False
        """Whether a step's failure may be passing through the framework, which has not gone on to a model."""
        self._counts: Counter[tuple[object, ...]] = Counter()

    @classmethod
    async def begin(
        cls, job: object, agent: str, *inputs: object, read: Callable[[], Awaitable[Any]] | None = None
    ) -> tuple[Self, Any]:
        """Stores a step that tells this run from the job's others, with what `read` gives the first time.

        The inputs are its arguments, so that the worker notices branches that have changed places.
        """
        if not isinstance(job, Job):
            raise FatalError("this adapter needs the job of an async worker: chamvi_store_db.asyncio.Worker")
        is_replay = True

        async def first(*_: object) -> dict[str, Any]:
            nonlocal is_replay
            is_replay = False
            return {"id": job.step_key} | ({"read": await read()} if read else {})

        stored = await job.step(f"{agent} starts", first, *inputs)
        return cls(job, stored["id"], is_replay=is_replay), stored.get("read")

    def key(self, *identity: object) -> str:
        """The key of the next call with that identity."""
        self._counts[identity] += 1
        return repr((self.id, *identity, self._counts[identity]))

    async def step(
        self, name: str, key: str, function: Callable[[], Awaitable[Any]], kind: StepKind = "tool"
    ) -> Any:
        """The framework gets the function's own exception. Only a replay of a failure raises `StepError`."""
        self.is_failing &= kind != "llm"
        try:
            return await self.job.step(name, function, kind=kind, key=key)
        except StepError as error:
            self.is_failing = True
            cause = error.__cause__
            failure = cause if isinstance(cause, Exception) else error
        raise failure

    async def approves(self, tool: str, call_id: str, arguments: str) -> bool:
        """Pauses the run until a person answers. A timeout is a no."""
        answer = await self.job.ask(
            f"Allow {tool}?",
            options=["yes", "no"],
            body=arguments,
            key=self.key("approval", tool, call_id),
            tool_name=tool,
            tool_call_id=call_id,
        )
        return bool(answer == "yes")
