"""One thread, for the length of one call of the saver. This is sync code, which a loop runs in a greenlet."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, NamedTuple, Protocol, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol

from chamvi_store_db import limits
from chamvi_store_db.errors import ChamviError, InvalidRunStateError, quoted
from chamvi_store_db.integrations.langgraph import layout
from chamvi_store_db.integrations.langgraph.draft import Draft
from chamvi_store_db.integrations.langgraph.items import Items
from chamvi_store_db.integrations.langgraph.layout import Link, Saved, Value, Write
from chamvi_store_db.integrations.langgraph.recent import Head, Recent
from chamvi_store_db.integrations.langgraph.rides import Rides
from chamvi_store_db.records.runs import Order
from chamvi_store_db.records.streams import KeyRange, StreamEntry
from chamvi_store_db.repositories.store import BuiltInStore

T = TypeVar("T")
Chains = dict[str, list[StreamEntry]]

DELTAS: Final = "counters_since_delta_snapshot"
"""In the metadata, this has each `DeltaChannel` that the checkpoint holds no value of."""
_LONGEST_ID: Final = limits.STREAM - len(layout.STREAM_PREFIX)


class Ending(NamedTuple):
    """What a write ends: a task that has written to those channels, or else a round of its namespace."""

    namespace: str
    checkpoint_id: str
    task_id: str | None = None
    writes: Sequence[tuple[str, Any]] = ()


class Escort(Protocol):
    """A call of `run_graph`, which has a part in each read and write of its thread."""

    thread_id: str
    owner_id: str | None

    def call(self, method: Callable[..., T], *args: Any, **options: Any) -> T: ...

    def write(self, draft: Draft, ending: Ending, store: Callable[[], bool]) -> bool: ...


class Caller(NamedTuple):
    job: Any
    escort: Escort | None = None


CALLER: Final = "__pregel_chamvi_caller"
"""Its key in a config. LangGraph saves a parallel node's writes from a thread that has no context of ours."""


def is_same_store(one: BuiltInStore, other: Any) -> bool:
    """Views and the async face count as the store that they come from."""
    return one.streams._hints is getattr(other, "_sync", other).streams._hints


class Thread:
    def __init__(
        self,
        store: BuiltInStore,
        serde: SerializerProtocol,
        recent: Recent,
        rides: Rides,
        id: object,
        caller: Caller,
    ) -> None:
        self.store = store
        self.serde = serde
        self.recent = recent
        self.rides = rides
        self.id = limits.identifier(id, "thread_id", _LONGEST_ID)
        self.stream = layout.STREAM_PREFIX + self.id
        self._job, escort = caller
        self._escort = escort if escort and escort.thread_id == self.id else None
        self.route = self.id, self._job
        """Writes that have the same one can be stored together."""

    def on(self, store: BuiltInStore) -> "Thread":
        """In a transaction, whose calls cannot be repeated one by one."""
        return Thread(store, self.serde, self.recent, self.rides, self.id, Caller(self._job))

    def config(self, namespace: str, id: str) -> RunnableConfig:
        return {"configurable": {"thread_id": self.id, "checkpoint_ns": namespace, "checkpoint_id": id}}

    def read(self, *ranges: KeyRange, order: Order = "asc", data: bool = True) -> list[list[StreamEntry]]:
        find = self.store.streams.find_ranges
        if self._escort:
            return self._escort.call(find, self.stream, ranges, order=order, data=data)
        return find(self.stream, ranges, order=order, data=data)

    def change(self, method: Callable[..., bool], *args: Any, **options: Any) -> bool:
        """Behind the fence of the job in hand, unless that job's run is in another database."""
        job = self._job
        if self._escort:
            return self._escort.call(method, self.stream, *args, fence=job.run, **options)
        try:
            return method(self.stream, *args, fence=job and job.run, **options)
        except InvalidRunStateError:
            if is_same_store(self.store, job.store) or self.store.runs.find_one(job.run.id):
                raise
        return method(self.stream, *args, **options)

    def find(self, namespace: str, id: str | None) -> Saved | None:
        """That checkpoint, or the latest."""
        prefix = layout.checkpoints_of(namespace)
        (found,) = self.read(layout.exactly(prefix + id) if id else KeyRange(prefix, limit=1), order="desc")
        return layout.to_saved(found[0]) if found else None

    def get(self, namespace: str, id: str | None) -> CheckpointTuple | None:
        """The checkpoint is read again with its parts, so that all are of one moment.

        It is most likely the one that this process wrote last, and then that one read is enough.
        """
        saved = None if id else self.recent.last_written(self.id, namespace)
        is_guess, saved = saved is not None, saved or self.find(namespace, id)
        while saved is not None:
            later = KeyRange(layout.checkpoints_of(namespace), saved.key, limit=int(is_guess))
            again, newer, writes, *parts = self.read(
                layout.exactly(saved.key), later, saved.writes, *(link.keys for link in saved.links)
            )
            if again and not newer and layout.to_saved(again[0]) == saved:
                chains = {link.chain: part for link, part in zip(saved.links, parts, strict=True)}
                if not is_whole(saved.links, chains):
                    raise self.damaged(saved)
                loaded = self.build(saved, layout.to_writes(writes), chains)
                if not id:
                    self._remember(saved, loaded.checkpoint["channel_values"], chains)
                return loaded
            is_guess, saved = False, self.find(namespace, id)
        return None

    def parts(self, checkpoints: list[Saved], links: Iterable[Link]) -> tuple[list[list[Write]], Chains]:
        """The pending writes of each checkpoint, and the entries of each chain."""
        longest = {link.chain: link for link in sorted(links, key=lambda link: link.length)}
        found = self.read(*(saved.writes for saved in checkpoints), *(link.keys for link in longest.values()))
        count = len(checkpoints)
        return list(map(layout.to_writes, found[:count])), dict(zip(longest, found[count:], strict=True))

    def value(self, value: Value, chains: Chains) -> Any:
        if (link := value.link) is None:
            assert value.small
            return self.serde.loads_typed(value.small)
        entries = chains[link.chain][: link.length]
        parts = [self.serde.loads_typed((tag.partition(" ")[2], data)) for _, data, tag in entries]
        return [item for part in parts for item in part] if link.is_list else parts[0]

    def pending(self, writes: Iterable[Write]) -> list[tuple[str, str, Any]]:
        return [(write.task_id, write.channel, self.serde.loads_typed(write.value)) for write in writes]

    def build(self, saved: Saved, writes: list[Write], chains: Chains) -> CheckpointTuple:
        values = {channel: self.value(value, chains) for channel, value in saved.values.items()}
        return CheckpointTuple(
            self.config(saved.namespace, saved.id),
            cast(Checkpoint, {**self.serde.loads_typed(saved.checkpoint), "channel_values": values}),
            self.serde.loads_typed(saved.metadata),
            self.config(saved.namespace, saved.parent_id) if saved.parent_id else None,
            self.pending(writes),
        )

    def damaged(self, saved: Saved) -> ChamviError:
        return ChamviError(
            f"checkpoint {quoted(saved.id)} has lost a part: it was pruned meanwhile, or edited"
        )

    def put(
        self,
        namespace: str,
        parent_id: str | None,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: ChannelVersions,
        pending: Sequence[tuple[str, str, Sequence[tuple[str, Any]]]] = (),
    ) -> RunnableConfig:
        """`pending` has the path, the id and the writes of tasks, to store in the same breath."""
        id, heads = checkpoint["id"], self.recent.take(self.id, namespace)
        rest = self.serde.dumps_typed(
            {key: part for key, part in checkpoint.items() if key != "channel_values"}
        )
        typed_metadata = self.serde.dumps_typed(metadata)
        self.rides.note((self.id, namespace), parent_id, waits_for_writes=DELTAS in metadata)

        def store(parent: Saved | None, heads: list[Head]) -> bool:
            draft = Draft(self.serde)
            values = draft.add_values(checkpoint, changed, parent, heads)
            saved = Saved(namespace, id, parent_id, rest, typed_metadata, values)
            draft.add(StreamEntry(saved.key, layout.encode(saved), layout.run_tag(metadata.get("run_id"))))
            for task_path, task_id, writes in pending:
                draft.add_writes(saved.writes.prefix, writes, task_id, task_path)
            if is_stored := self.write(draft, Ending(namespace, id)):
                self.recent.keep(self.id, Head(saved, draft.lists), was_read=False)
            return is_stored

        def stored_parent() -> Saved | None:
            return self.find(namespace, parent_id) if parent_id else None

        # Each try builds on less, since a fork or a deletion has changed what the one before it built on.
        parent = next((head.saved for head in heads if head.saved.id == parent_id), None) or stored_parent()
        if not store(parent, heads) and not store(stored_parent(), []):
            store(None, [])
        return self.config(namespace, id)

    def draft_writes(self, ending: Ending, task_path: str) -> Draft:
        assert ending.task_id is not None
        draft, prefix = Draft(self.serde), layout.writes_of(ending.namespace, ending.checkpoint_id)
        draft.add_writes(prefix, ending.writes, ending.task_id, task_path)
        return draft

    def can_ride(self, draft: Draft, ending: Ending) -> bool:
        """Whether a task's writes should wait for a checkpoint. None follows a question or an error."""
        place = self.id, ending.namespace
        return not (self._escort or draft.entries) and self.rides.is_coming(place, ending.checkpoint_id)

    def write(self, draft: Draft, ending: Ending) -> bool:
        if self._escort:
            return self._escort.write(draft, ending, lambda: self._store(draft))
        return self.rides.drive(self.route, draft, self._store)

    def delete(self) -> None:
        self.change(self.store.streams.delete)
        self.recent.forget(self.id)

    def _store(self, draft: Draft) -> bool:
        return self.change(
            self.store.streams.write,
            list(draft.entries.values()),
            if_absent=list(draft.if_absent.values()),
            delete=draft.delete,
            requires=draft.requires,
            run_id=self._escort and self._escort.owner_id,
        )

    def _remember(self, saved: Saved, values: dict[str, Any], chains: Chains) -> None:
        """A graph goes on with these very objects, so its next checkpoint can leave them out."""
        head = Head(saved)
        for channel, value in saved.values.items():
            if (link := value.link) and link.is_list and (items := Items()).watch(values[channel]):
                items.count, items.link = len(values[channel]), link
                items.size = sum(len(entry.data) for entry in chains[link.chain])
                head.lists[channel] = items
        self.recent.keep(self.id, head, was_read=True)


def is_whole(links: Iterable[Link], chains: Chains) -> bool:
    return all(
        len(entries := chains[link.chain]) >= link.length and entries[link.length - 1].tag == link.tag
        for link in links
    )
