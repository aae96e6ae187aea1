"""`run_graph`. A call is one step of its run, whose result says which checkpoint the graph ended at."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, Final, NoReturn, overload

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, GraphRecursionError
from langgraph.pregel import Pregel
from langgraph.runtime import RunControl
from langgraph.types import Command, Interrupt, PregelTask, StateSnapshot

from chamvi_store_db import limits, values
from chamvi_store_db.asyncio.worker import Job as AsyncJob
from chamvi_store_db.errors import FatalError, JobStopped, ValidationError, quoted
from chamvi_store_db.integrations.langgraph.recorder import Recorder
from chamvi_store_db.integrations.langgraph.saver import ChamviSaver
from chamvi_store_db.integrations.langgraph.thread import CALLER, Caller, is_same_store
from chamvi_store_db.limits import Id
from chamvi_store_db.records.streams import StreamEntry
from chamvi_store_db.worker.attempt import Attempt
from chamvi_store_db.worker.failures import described
from chamvi_store_db.worker.job import Job
from chamvi_store_db.worker.runtime import Overdue, complete
from chamvi_store_db.worker.scope import Call, Scope, current_scope

Graph = Pregel[Any, Any, Any, Any]

_UNLIMITED: Final = timedelta(days=365)
"""The worker's `step_timeout` is for each node, and not for the graph."""
_TITLE: Final = 200
_UNSAVED: Final = 'compile the subgraph without checkpointer=False, or invoke it with durability="async"'
_BREAKPOINTS: Final = (
    "run_graph cannot stop at interrupt_before or interrupt_after: call interrupt() in a node"
)


@overload
def run_graph(
    job: Job,
    graph: Graph,
    input: Any,
    *,
    thread_id: Id | None = None,
    config: RunnableConfig | None = None,
    context: Any = None,
) -> Any: ...


@overload
def run_graph(
    job: AsyncJob,
    graph: Graph,
    input: Any,
    *,
    thread_id: Id | None = None,
    config: RunnableConfig | None = None,
    context: Any = None,
) -> Coroutine[Any, Any, Any]: ...


def run_graph(
    job: Job | AsyncJob,
    graph: Graph,
    input: Any,
    *,
    thread_id: Id | None = None,
    config: RunnableConfig | None = None,
    context: Any = None,
) -> Any:
    """Runs a graph that was compiled with a `ChamviSaver` to its end, and gives the final state's values.

    Await it in an async worker. Each node is a step, each `interrupt` pauses the run, and after a crash the
    graph goes on from its checkpoint. The thread is the run's id unless given, and `<run id>/2` for a second
    call. Such a thread is deleted with the run.
    """
    if not isinstance(job, Job | AsyncJob):
        raise FatalError(f"run_graph takes the agent's job first, not a {type(job).__name__}")
    run = _GraphRun(job, graph, config or {}, context)
    if isinstance(job, AsyncJob):
        return run.state_at(job.step("graph", run.to_end, input, thread_id, timeout=_UNLIMITED))
    step = job.step("graph", lambda *args: complete(run.to_end(*args)), input, thread_id, timeout=_UNLIMITED)
    return complete(run.state_at(step))


class _InNode(Scope):
    """A graph resumes from its checkpoint, so job calls in its nodes would be numbered wrongly."""

    attempt: Attempt

    def open(self, kind: str, name: str, key: str | None, arguments: str) -> NoReturn:
        error = FatalError(
            "a graph's node cannot make job calls: use LangGraph's interrupt() to ask, and @task for a step"
        )
        self.closed = "the run has failed"
        self.attempt.fail(described(error))  # even if the node catches it
        raise error


class _GraphRun:
    def __init__(self, job: Job | AsyncJob, graph: Graph, config: RunnableConfig, context: Any) -> None:
        self._job = job
        self._attempt = job._calls.attempt
        self._is_async = self._attempt.runtime.is_async
        self._graph = graph
        self._config = config
        self._context = context
        self._caller = Caller(job)
        self._ended: StateSnapshot | None = None
        saver = getattr(graph, "checkpointer", None)
        if not isinstance(saver, ChamviSaver) or saver._is_async != self._is_async:
            raise FatalError("run_graph needs a graph that was compiled with ChamviSaver(the worker's store)")
        if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
            raise FatalError(_BREAKPOINTS)
        self._saver = saver

    async def state_at(self, step: Any) -> Any:
        """A replay gives this call's own final state, however far the thread has gone on."""
        end = await self._attempt.runtime.result(step)
        return (self._ended or await self._state(end["thread_id"], end["checkpoint_id"])).values

    async def to_end(self, input: Any, thread_id: Id | None) -> dict[str, str]:
        scope = current_scope.get()
        assert scope
        assert scope.step
        recorder = self._recorder(scope.step, thread_id)
        self._caller = Caller(self._job, recorder)
        mark = await self._with_saver(self._recover, recorder)
        if mark is None:
            state = await self._invoke(recorder, scope.step, input, is_first=True)
        else:
            state = await self._resume(recorder, scope.step, mark)
        while questions := _questions(state):
            answers = {asked.id: await self._ask(task, asked) for task, asked in questions}
            state = await self._invoke(recorder, scope.step, Command(resume=answers))
        if state.next:
            raise FatalError(_BREAKPOINTS)
        self._ended = state
        return {"thread_id": recorder.thread_id, "checkpoint_id": _id_of(state)}

    def _recorder(self, call: Call, thread_id: object) -> Recorder:
        run_id = self._job.run.id
        if thread_id is None:
            thread_id = self._config.get("configurable", {}).get("thread_id")
        if thread_id is not None:
            return Recorder(self._attempt, call, limits.spelling(thread_id, "thread_id"), None)
        if call.id.scope:  # inside a step, whose calls are numbered from the start again
            return Recorder(self._attempt, call, f"{run_id}/{self._job.step_key}", run_id)
        return Recorder(
            self._attempt, call, f"{run_id}/{call.id.number + 1}" if call.id.number else run_id, run_id
        )

    def _recover(self, recorder: Recorder) -> StreamEntry | None:
        store = self._saver._store
        if not is_same_store(store, self._job.store) and not recorder.call(
            store.runs.find_one, self._job.run.id
        ):
            raise FatalError("run_graph needs a ChamviSaver on the database and schema that hold the run")
        return recorder.recover(self._saver._thread(recorder.thread_id, self._caller))

    async def _resume(self, recorder: Recorder, call: Call, mark: StreamEntry) -> StateSnapshot:
        """Goes on from where an earlier attempt got to."""
        thread_id, id = recorder.thread_id, mark.data.decode()
        if call.series.is_shared and mark.tag != call.arguments:
            raise FatalError(
                "parallel calls of run_graph came in another order than before: start them together"
            )
        latest = state = await self._state(thread_id)
        while (
            _id_of(state) != id and state.parent_config and (state.metadata or {}).get("source") == "update"
        ):
            state = await self._state(thread_id, state.parent_config["configurable"]["checkpoint_id"])
        if _id_of(state) != id:
            if (state := await self._state(thread_id, id)).tasks:
                raise FatalError(
                    f"thread {quoted(thread_id)} has gone on without this run, which cannot finish there."
                    " Runs that share a thread need it as their concurrency_key"
                )
            return state
        # After anything but a pause, a stored question may have had its answer. Only its node can tell.
        waiting = self._job.run.waiting
        if waiting and any(asked.id == waiting.tool_call_id for _, asked in _questions(latest)):
            return latest
        return await self._invoke(recorder, call, None) if latest.tasks else latest

    async def _ask(self, task: PregelTask, asked: Interrupt[Any]) -> Any:
        """LangGraph makes the id from the task and its number of answers."""
        value, title, body = asked.value, task.name, None
        if isinstance(value, str) and len(value) <= _TITLE:
            title = value
        else:
            body = value if isinstance(value, str) else _as_json(value)
        answer = self._job.ask(
            title, body=body, key=f"{task.id} {asked.id}", tool_name=task.name, tool_call_id=asked.id
        )
        return await self._attempt.runtime.result(answer)

    async def _invoke(
        self, recorder: Recorder, call: Call, input: Any, *, is_first: bool = False
    ) -> StateSnapshot:
        attempt, control, inside = self._attempt, RunControl(), _InNode(self._job, self._attempt.runtime)
        inside.attempt, recorder.has_command = attempt, isinstance(input, Command)
        invoke = self._graph.ainvoke if self._is_async else self._graph.invoke
        config = self._configured(recorder, call, is_first)
        async with self._timed() as renew:

            def on_progress() -> None:
                renew()
                if attempt.aborted or attempt.is_draining or inside.closed:
                    control.request_drain()

            recorder.on_progress = on_progress
            token = current_scope.set(inside)
            try:
                await attempt.runtime.result(
                    invoke(input, config, context=self._context, durability="sync", control=control)
                )
            except GraphDrained:
                attempt.release()  # unless it has a weightier reason to stop
                raise JobStopped(attempt.root.closed) from None
            except GraphRecursionError as error:  # each further attempt would get the whole limit again
                raise FatalError("the graph has reached its recursion_limit") from error
            except AttributeError as error:
                if error.name != "_put_checkpoint_fut":  # LangGraph waits for a write that it never made
                    raise
                raise FatalError(_UNSAVED) from error
            finally:
                current_scope.reset(token)
        return await self._state(recorder.thread_id)

    def _configured(self, recorder: Recorder, call: Call, is_first: bool) -> RunnableConfig:
        config = self._config.copy()
        config["configurable"] = {**config.get("configurable", {}), "thread_id": recorder.thread_id}
        config["configurable"][CALLER] = self._caller
        if not is_first:
            config["configurable"].pop("checkpoint_id", None)
        marks = {"chamvi_run_id": self._job.run.id, "chamvi_call": call.id.number + 1}
        config["metadata"] = {**config.get("metadata", {}), **marks}
        if isinstance(callbacks := config.get("callbacks"), BaseCallbackManager):
            config["callbacks"] = callbacks = callbacks.copy()
            callbacks.add_handler(recorder.nodes)
        else:
            config["callbacks"] = [*(callbacks or ()), recorder.nodes]
        return config

    @asynccontextmanager
    async def _timed(self) -> AsyncIterator[Callable[[], None]]:
        """Holds the graph to `step_timeout`, and gives a function that starts the count again."""
        attempt, seconds = self._attempt, self._attempt.settings.step_timeout.total_seconds()
        if not self._is_async:
            flight = attempt.take_off()

            def renew() -> None:
                flight.deadline = time.monotonic() + seconds

            try:
                renew()
                yield renew
            finally:
                attempt.land(flight)
            return
        loop, is_open = asyncio.get_running_loop(), True

        def reschedule() -> None:
            if is_open and not timeout.expired():
                timeout.reschedule(loop.time() + seconds)

        try:
            async with asyncio.timeout(seconds) as timeout:
                yield reschedule
        except TimeoutError:
            if timeout.expired():
                raise Overdue(seconds) from None
            raise
        finally:
            is_open = False

    async def _state(self, thread_id: str, checkpoint_id: str | None = None) -> StateSnapshot:
        config: RunnableConfig = {
            "configurable": {"thread_id": thread_id, "checkpoint_id": checkpoint_id, CALLER: self._caller}
        }
        get = self._graph.aget_state if self._is_async else self._graph.get_state
        state: StateSnapshot = await self._attempt.runtime.result(get(config))
        if state.created_at is None:
            raise FatalError(
                f"this run's checkpoint in thread {quoted(thread_id)} has been deleted or pruned"
            )
        return state

    async def _with_saver(self, work: Callable[..., StreamEntry | None], *args: Any) -> StreamEntry | None:
        return await self._saver._await(work, *args) if self._is_async else work(*args)


def _id_of(state: StateSnapshot) -> str:
    id: str = state.config["configurable"]["checkpoint_id"]
    return id


def _questions(state: StateSnapshot) -> list[tuple[PregelTask, Interrupt[Any]]]:
    return [(task, asked) for task in state.tasks for asked in task.interrupts]


def _as_json(value: object) -> str:
    try:
        return values.encode_bytes(value, "value").decode()
    except ValidationError:
        return repr(value)
