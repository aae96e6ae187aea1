"""What a run's job calls have stored: a `Step` for each outcome, and notes in `store.effects`.

A step's key says which call it belongs to. A note holds what is no part of the run's story: that a failure
is final, when a sleep began, which call a question came from, and that a child was retried.
"""

import re
from collections import defaultdict, deque
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Final, NamedTuple

from chamvi_store_db import limits, values
from chamvi_store_db.records.runs import RunError, Step, StepKind, Usage
from chamvi_store_db.worker.lease import Lease
from chamvi_store_db.worker.results import digest
from chamvi_store_db.worker.settings import Settings

_KEY: Final = re.compile(r"job:(\w*):(\w+):(\d+):(\w*):(p?)(s?):(\d+):\d+")
_GROUP_BYTES: Final = 2**20
_STEP_BYTES: Final = 1000
"""About what a step takes beside its result."""


class CallId(NamedTuple):
    scope: str
    """Stands for the step that the call was made in. It is empty in the agent itself."""
    series: str
    """Stands for the kind of call, with its name or its key."""
    number: int


class Tag(NamedTuple):
    """What a replay must know of a call."""

    id: CallId
    arguments: str
    is_parallel: bool
    is_shared: bool


@dataclass(slots=True)
class Record:
    tag: Tag
    index: int
    retries: int
    """The run's, when this was stored."""
    output: Any
    error: RunError | None
    is_final: bool = False
    was_alone: bool = False
    """Whether no other call of its scope can have come between this one and its result."""


@dataclass(slots=True, eq=False)
class _Draft:
    """A step on its way to the store."""

    tag: Tag
    name: str
    kind: StepKind
    started_at: datetime
    output: Any
    error: RunError | None
    usage: Usage | None
    step: Step | None = None
    """It keeps its index if its write has to be repeated."""
    record: Record | None = None
    """Set once it is stored."""

    def size(self) -> int:
        message = self.error.message if self.error else ""
        return _STEP_BYTES + len(values.encode_bytes(self.output, "result")) + len(message)


def shown(name: str) -> str:
    """As much of a name as a step can hold."""
    if limits.storable(name, limits.NAME):
        return name
    return name[: limits.NAME].replace("\0", "\\0").encode(errors="backslashreplace").decode()[: limits.NAME]


class Journal:
    def __init__(self, settings: Settings, lease: Lease) -> None:
        self._store = settings.store
        self._lease = lease
        self._run = lease.run
        self._usage = lease.run.usage
        self._lock = settings.runtime.lock()
        """One write goes at a time, since it carries its steps' places and the run's whole usage."""
        self._drafts: list[_Draft] = []
        self._on_threads = not settings.runtime.is_async
        self.is_loaded = False
        self.next_index = 0
        self.has_advanced = False
        self.made_final: set[int] = set()
        self.records: dict[CallId, Record] = {}
        """The calls that a replay answers: those that ended well, and the final failures."""
        self.order: dict[str, deque[int]] = defaultdict(deque)
        """For each scope, the indexes of the records that are yet to have their turn."""
        self.shared: set[tuple[str, str]] = set()
        """The scope and the series of each name that branches have shared."""

    @cached_property
    def _seed(self) -> str:
        """An id can be used again once its run is deleted."""
        return digest(self._run.id, self._run.created_at.isoformat(), size=16)

    def unique(self, id: CallId) -> str:
        """32 hexadecimal digits that no other call of any run has."""
        return digest(self._seed, id.scope, id.series, str(id.number), size=16)

    async def load(self) -> None:
        if not self.is_loaded:
            async with self._lock:
                if not self.is_loaded:
                    await self._read(await self._lease.call(self._store.steps.find, self._run.id))
                    self.is_loaded = True

    async def write(
        self,
        tag: Tag,
        name: str,
        kind: StepKind,
        started_at: datetime,
        output: Any = None,
        error: RunError | None = None,
        usage: Usage | None = None,
    ) -> Record:
        """The steps that branches bring while a write is under way all go in the next one."""
        self._drafts.append(draft := _Draft(tag, name, kind, started_at, output, error, usage))
        try:
            async with self._lock:
                if draft.record is None:
                    await self._store_group([draft] if len(self._drafts) == 1 else self._group_of(draft))
        finally:
            self._drafts.remove(draft)
        assert draft.record is not None
        return draft.record

    def expect(self, record: Record) -> None:
        """Adds a record to those that this attempt replays."""
        self.records[record.tag.id] = record
        self.order[record.tag.id.scope].append(record.index)

    async def make_final(self, indexes: frozenset[int]) -> None:
        async with self._lock:
            if new := indexes - self.made_final:
                await self._lease.record()  # a note has no fence of its own
            for index in new:
                await self.note(f"final {index}", True)
                self.made_final.add(index)

    async def note(self, topic: str, value: Any) -> None:
        key = f"job:{self._seed}:{digest(topic)}"
        await self._lease.call(self._store.effects.save, key, value, run_id=self._run.id)

    async def noted(self, topic: str) -> Any:
        effect = await self._lease.call(self._store.effects.find_one, f"job:{self._seed}:{digest(topic)}")
        return effect and effect.result

    def _group_of(self, first: _Draft) -> list[_Draft]:
        group, room = [first], _GROUP_BYTES
        for draft in self._drafts.copy():
            if draft.record is None and draft is not first:
                if (room := room - draft.size()) < 0:
                    break
                group.append(draft)
        return group

    async def _store_group(self, group: list[_Draft]) -> None:
        now, steps, total = await self._lease.now(), [], None
        for draft in group:
            draft.step = draft.step or self._next_step(draft, now)
            steps.append(draft.step)
            if draft.usage:
                total = added(total or self._usage, draft.usage)
        await self._lease.record(steps=steps, usage=total)
        self._usage = total or self._usage
        for draft, step in zip(group, steps, strict=True):
            draft.record = Record(draft.tag, step.index, self._run.retries, draft.output, draft.error)
            self.has_advanced |= draft.error is None
            if self._on_threads and draft.tag.is_parallel:  # unlike tasks, they get the lock in any order
                self.order[draft.tag.id.scope].append(step.index)

    def _next_step(self, draft: _Draft, now: datetime) -> Step:
        (scope, series, number), arguments, is_parallel, is_shared = draft.tag
        index, flags = self.next_index, "p" * is_parallel + "s" * is_shared
        self.next_index += 1
        return Step(
            run_id=self._run.id,
            index=index,
            kind=draft.kind,
            name=shown(draft.name),
            started_at=draft.started_at,
            finished_at=now,
            output=draft.output,
            error=draft.error and {"code": draft.error.code, "message": draft.error.message},
            usage=draft.usage,
            key=f"job:{scope}:{series}:{number}:{arguments}:{flags}:{self._run.retries}:{index}",
        )

    async def _read(self, steps: list[Step]) -> None:
        latest: dict[CallId, Record] = {}
        last_good: dict[int, int] = {}
        previous: dict[str, Record] = {}
        for step in steps:
            self.next_index = step.index + 1
            if (record := _record(step)) is None:
                continue
            id, tag = record.tag.id, record.tag
            latest[id] = record
            if record.error is None:
                last_good[record.retries] = record.index
            if tag.is_shared:
                self.shared.add((id.scope, id.series))
            if before := previous.get(id.scope):
                before.was_alone = not (before.tag.is_parallel or tag.is_parallel)
            previous[id.scope] = record
        self.order.clear()
        for record in sorted(latest.values(), key=lambda record: record.index):
            if record.error is not None:
                # `queue.retry` goes on from the last good step, so it opens the failures after that again.
                stands = record.retries == self._run.retries or record.index < last_good.get(
                    record.retries, 0
                )
                record.is_final = stands and bool(await self.noted(f"final {record.index}"))
            if record.error is None or record.is_final:
                self.expect(record)


def added(one: Usage, other: Usage) -> Usage:
    return Usage(one.input_tokens + other.input_tokens, one.output_tokens + other.output_tokens)


def _record(step: Step) -> Record | None:
    """`None` for a step that the application has stored itself."""
    if not (match := _KEY.fullmatch(step.key or "")):
        return None
    scope, series, number, arguments, parallel, shared, retries = match.groups()
    tag = Tag(CallId(scope, series, int(number)), arguments, bool(parallel), bool(shared))
    return Record(tag, step.index, int(retries), step.output, step.error and RunError(**step.error))
