"""The checkpointer. Each method is written once, as sync code, and then given to the right thread or loop."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from sqlalchemy.util import await_only

from chamvi_store_db import limits
from chamvi_store_db.asyncio import AsyncMemoryStore, AsyncStore
from chamvi_store_db.errors import invalid
from chamvi_store_db.greenlets import bridged
from chamvi_store_db.integrations.langgraph import history, layout, upkeep
from chamvi_store_db.integrations.langgraph.recent import Recent
from chamvi_store_db.integrations.langgraph.rides import Rides
from chamvi_store_db.integrations.langgraph.thread import CALLER, Caller, Ending, Thread
from chamvi_store_db.limits import Id
from chamvi_store_db.repositories.store import BuiltInStore
from chamvi_store_db.worker import current_job

T = TypeVar("T")


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _namespace(config: RunnableConfig) -> str:
    return config["configurable"].get("checkpoint_ns") or ""


def _is_invoke(config: RunnableConfig) -> bool:
    """Only a running graph writes in the background. `update_state` waits for each write."""
    return "__pregel_runtime" in config.get("configurable", ())


def _end_of_task(config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str) -> Ending:
    return Ending(_namespace(config), config["configurable"]["checkpoint_id"], task_id, writes)


def _place(found: CheckpointTuple) -> tuple[str, str]:
    return _namespace(found.config), found.checkpoint["id"]


class ChamviSaver(BaseCheckpointSaver[str]):
    """Keeps LangGraph's threads in a store, sync or async. In a job, it writes behind the run's fence."""

    def __init__(
        self, store: BuiltInStore | AsyncStore[Any], *, serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__(serde=serde)
        if not isinstance(store, BuiltInStore | AsyncStore):
            raise invalid("store", f"must be a database store or a memory store, not {type(store).__name__}")
        self.store = store
        self._is_async = isinstance(store, AsyncStore)
        self._store: BuiltInStore = store._sync if isinstance(store, AsyncStore) else store
        self._recent = Recent()
        self._rides = Rides()
        self._loops = [_running_loop()]
        """The loop that last used the store. The list shares it with LangGraph's copies of this saver."""

    def get_next_version(self, current: str | None, channel: None) -> str:
        """The random part keeps forks apart, in any saver that a thread is later moved to."""
        number = 0 if current is None else int(str(current).partition(".")[0])
        return f"{number + 1:032}.{random.getrandbits(48)}"

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._block(self._get, config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._await(self._get, config)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._block(self._put, config, checkpoint, metadata, new_versions)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._await(self._put, config, checkpoint, metadata, new_versions)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        thread, ending = self._thread_of(config), _end_of_task(config, writes, task_id)
        draft = thread.draft_writes(ending, task_path)
        rides = _is_invoke(config) and thread.can_ride(draft, ending)
        if not (rides and self._block(self._rides.ride, thread.route, draft)):
            self._block(thread.write, draft, ending)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        thread, ending = self._thread_of(config), _end_of_task(config, writes, task_id)
        draft = thread.draft_writes(ending, task_path)
        rides = _is_invoke(config) and thread.can_ride(draft, ending)
        if not (rides and await self._rides.aride(thread.route, draft)):
            await self._await(thread.write, draft, ending)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._block(self._delta_history, config, channels)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._await(self._delta_history, config, channels)

    def delete_thread(self, thread_id: Id) -> None:
        self._block(self._thread(thread_id).delete)

    async def adelete_thread(self, thread_id: Id) -> None:
        await self._await(self._thread(thread_id).delete)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """By the `run_id` in the metadata. It looks through every thread."""
        self._block(self._delete_for_runs, run_ids)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._await(self._delete_for_runs, run_ids)

    def copy_thread(self, source_thread_id: Id, target_thread_id: Id) -> None:
        self._block(upkeep.copy, self._thread(source_thread_id), self._thread(target_thread_id))

    async def acopy_thread(self, source_thread_id: Id, target_thread_id: Id) -> None:
        await self._await(upkeep.copy, self._thread(source_thread_id), self._thread(target_thread_id))

    def prune(self, thread_ids: Sequence[Id], *, strategy: str = "keep_latest") -> None:
        """`"keep_latest"` also keeps the ancestors that a `DeltaChannel` is rebuilt from."""
        self._block(self._prune, thread_ids, strategy)

    async def aprune(self, thread_ids: Sequence[Id], *, strategy: str = "keep_latest") -> None:
        await self._await(self._prune, thread_ids, strategy)

    def import_thread(self, source: BaseCheckpointSaver[Any], thread_id: Id) -> int:
        """Copies a thread from another saver, with its history, subgraphs and pending interrupts.

        Gives the number of checkpoints that were new, so it can be repeated after a failure.
        """
        thread = self._thread(thread_id)
        places = list(map(_place, source.list({"configurable": {"thread_id": thread.id}})))
        return self._block(upkeep.bring, thread, places, source.get_tuple)

    async def aimport_thread(self, source: BaseCheckpointSaver[Any], thread_id: Id) -> int:
        """`import_thread` through the source's async methods."""
        thread, loop = self._thread(thread_id), asyncio.get_running_loop()

        def load(config: RunnableConfig) -> CheckpointTuple | None:
            found = source.aget_tuple(config)
            return (
                await_only(found)
                if self._is_async
                else asyncio.run_coroutine_threadsafe(found, loop).result()
            )

        places = [_place(found) async for found in source.alist({"configurable": {"thread_id": thread.id}})]
        return await self._await(upkeep.bring, thread, places, load)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        step = self._listing(config, filter, before, limit)
        while found := await self._await(step):
            yield found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """The newest first. With no `config`, it gives one thread after another."""
        step = self._listing(config, filter, before, limit)
        while found := self._block(step):
            yield found

    def _block(self, work: Callable[..., T], *args: Any) -> T:
        """A sync node that invokes a subgraph calls the sync methods, from a thread, in any graph."""
        if not self._is_async:
            return work(*args)
        loop = self._loops[0]
        if loop is not None and loop.is_running() and _running_loop() is not loop:
            return asyncio.run_coroutine_threadsafe(bridged(work, *args), loop).result()
        if isinstance(self.store, AsyncMemoryStore) and _running_loop() is None:
            return work(*args)
        raise invalid(
            "store",
            "is async: await the graph's async methods, such as ainvoke, or give ChamviSaver a sync store",
        )

    async def _await(self, work: Callable[..., T], *args: Any) -> T:
        if not self._is_async:
            return await asyncio.to_thread(work, *args)
        self._loops[0] = asyncio.get_running_loop()
        return await bridged(work, *args)

    def _thread(self, id: object, caller: Caller | None = None) -> Thread:
        return Thread(self._store, self.serde, self._recent, self._rides, id, caller or Caller(current_job()))

    def _thread_of(self, config: RunnableConfig) -> Thread:
        if (id := config.get("configurable", {}).get("thread_id")) is None:
            raise invalid("config", 'must name a thread, as in {"configurable": {"thread_id": "chat-7"}}')
        return self._thread(id, config["configurable"].get(CALLER))

    def _threads(self) -> Iterator[Thread]:
        find, after = partial(self._store.streams.find_streams, prefix=layout.STREAM_PREFIX), None
        while page := find(after=after, limit=history.PAGE):
            yield from (self._thread(stream.id.removeprefix(layout.STREAM_PREFIX)) for stream in page)
            after = page[-1].id

    def _get(self, config: RunnableConfig) -> CheckpointTuple | None:
        # An invoke begins here, with LangGraph's own copy of the config, from which it makes every later one.
        if (job := current_job()) and _is_invoke(config):
            config["configurable"].setdefault(CALLER, Caller(job))
        return self._thread_of(config).get(_namespace(config), get_checkpoint_id(config))

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new: ChannelVersions,
    ) -> RunnableConfig:
        metadata = get_checkpoint_metadata(config, metadata)
        return self._thread_of(config).put(
            _namespace(config), get_checkpoint_id(config), checkpoint, metadata, new
        )

    def _delta_history(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> dict[str, DeltaChannelHistory]:
        thread = self._thread_of(config)
        return history.delta_history(thread, _namespace(config), get_checkpoint_id(config), channels)

    def _listing(
        self,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> Callable[[], CheckpointTuple | None]:
        """A function that gives the next checkpoint, or `None` at the end."""
        where = config["configurable"] if config else {}
        limit = None if limit is None else max(limit, 0)
        first = history.PAGE if filter else min(limit or history.PAGE, history.PAGE)

        def of(thread: Thread) -> Iterator[CheckpointTuple]:
            namespace, id = where.get("checkpoint_ns"), where.get("checkpoint_id")
            pages = history.pages(thread, namespace, id, get_checkpoint_id(before) if before else None, first)
            return history.listed(thread, pages, filter or {}, limit)

        threads = [self._thread_of(config)] if config else self._threads()
        return partial(next, islice((found for thread in threads for found in of(thread)), limit), None)

    def _delete_for_runs(self, run_ids: Sequence[str]) -> None:
        ids = {*limits.several(run_ids, "run_ids")}
        for thread in self._threads() if ids else ():
            upkeep.delete_runs(thread, ids)

    def _prune(self, thread_ids: Sequence[Id], strategy: str) -> None:
        keeps = limits.choice(strategy, "strategy", ("keep_latest", "delete")) == "keep_latest"
        for thread in [self._thread(id) for id in limits.several(thread_ids, "thread_ids")]:
            (upkeep.keep_latest if keeps else Thread.delete)(thread)
