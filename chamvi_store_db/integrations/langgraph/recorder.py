"""Ties the writes of one call of `run_graph` to its run: each outlasts an outage, and each node is a step.

The saver replays a node, and its step only tells of it. Since the two cannot be written together, the write
that ends a node also holds a `Report` of it, from which a later attempt stores any step that is missing.
"""

import time
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Final, TypeVar

import msgspec
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT
from sqlalchemy.util import await_only

from chamvi_store_db.greenlets import bridged
from chamvi_store_db.integrations.langgraph import layout
from chamvi_store_db.integrations.langgraph.draft import Draft
from chamvi_store_db.integrations.langgraph.nodes import Node, Nodes
from chamvi_store_db.integrations.langgraph.thread import Ending, Thread
from chamvi_store_db.records.runs import RunError, StepKind, Usage
from chamvi_store_db.records.streams import KeyRange, StreamEntry
from chamvi_store_db.worker.attempt import Attempt
from chamvi_store_db.worker.failures import described
from chamvi_store_db.worker.journal import CallId, Tag, shown
from chamvi_store_db.worker.results import digest
from chamvi_store_db.worker.runtime import Work, complete
from chamvi_store_db.worker.scope import Call

T = TypeVar("T")

_INPUT_TASK: Final = "00000000-0000-0000-0000-000000000000"
"""LangGraph stores the writes of a `Command` that it was given under this id."""


class Report(msgspec.Struct, array_like=True):
    task_id: str
    name: str
    kind: StepKind
    started_at: datetime
    usage: Usage | None


class Recorder:
    def __init__(self, attempt: Attempt, call: Call, thread_id: str, owner_id: str | None) -> None:
        self.thread_id = thread_id
        self.owner_id = owner_id
        self.nodes = Nodes()
        self.has_command = False
        """Whether the input is a `Command`, which is stored with no checkpoint of its own."""
        self.on_progress: Callable[[], None] = lambda: None
        self._attempt = attempt
        self._arguments = call.arguments
        self._id = attempt.journal.unique(call.id)
        self._turn = attempt.runtime.lock()
        self._stored: set[CallId] = set()
        self._spent: list[str] = []
        """The keys of reports that have become steps."""

    def recover(self, thread: Thread) -> StreamEntry | None:
        """Stores the steps that an earlier attempt missed. Gives its mark, if it stored its input."""
        marks, reports = thread.read(layout.exactly(f"m/{self._id}"), KeyRange(f"n/{self._id}/"))
        for entry in reports:
            self._wait(self._store_step(msgspec.msgpack.decode(entry.data, type=Report)))
            self._spent.append(entry.key)
        return marks[0] if marks else None

    def call(self, method: Callable[..., T], *args: Any, **options: Any) -> T:
        fitted = partial(bridged, method) if self._attempt.runtime.is_async else method
        result: T = self._wait(self._attempt.lease.call(fitted, *args, **options))
        return result

    def write(self, draft: Draft, ending: Ending, store: Callable[[], bool]) -> bool:
        """One at a time, so that each node is reported by exactly one."""
        self._wait(self._turn.__aenter__())
        try:
            return self._write(draft, ending, store)
        finally:
            self._wait(self._turn.__aexit__(None, None, None))

    def _write(self, draft: Draft, ending: Ending, store: Callable[[], bool]) -> bool:
        nodes, error = self.nodes.ended_by(ending), _error_in(ending)
        now = self._wait(self._attempt.lease.now())
        reports = [_report(node, now) for node in nodes]
        keys = [] if error else [f"n/{self._id}/{digest(node.task_id)}" for node in nodes]
        for key, report in zip(keys, reports, strict=False):
            draft.add(StreamEntry(key, layout.encode(report)))
        draft.delete = [key for key in self._spent if key not in keys]
        holds_input = ending.task_id is None or (self.has_command and ending.task_id == _INPUT_TASK)
        if holds_input and not ending.namespace:
            draft.add(StreamEntry(f"m/{self._id}", ending.checkpoint_id.encode(), self._arguments))
        if not store():
            return False
        for node, report in zip(nodes, reports, strict=True):
            self.nodes.drop(node)
            # A try that is only cut off is no part of the story, unless it has cost something.
            is_cut_off = error is _INTERRUPTED or self._attempt.aborted
            if not error or not is_cut_off or report.usage:
                self._wait(self._store_step(report, error))
        self._spent = keys
        self.on_progress()
        return True

    async def _store_step(self, report: Report, error: RunError | None = None) -> None:
        journal, id = self._attempt.journal, CallId(self._id, digest(report.task_id), 0)
        if error or not (id in self._stored or id in journal.records):
            tag = Tag(id, "", False, False)
            await journal.write(tag, report.name, report.kind, report.started_at, None, error, report.usage)
        if not error:
            self._stored.add(id)

    def _wait(self, work: Work[T]) -> T:
        return await_only(work) if self._attempt.runtime.is_async else complete(work)


_INTERRUPTED: Final = RunError("interrupted", "it has asked a question, and starts again after the answer")


def _error_in(ending: Ending) -> RunError | None:
    for channel, value in ending.writes:
        if channel in (ERROR, INTERRUPT):
            return described(value) if channel == ERROR else _INTERRUPTED
    return None


def _report(node: Node, now: datetime) -> Report:
    started_at = now - timedelta(seconds=time.monotonic() - node.began)
    return Report(node.task_id, shown(node.name), "llm" if node.has_model else "tool", started_at, node.usage)
