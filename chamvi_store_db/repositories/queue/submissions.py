"""The runs that `submit` builds, and the scopes of their idempotency keys."""

import os
import threading
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, Final
from urllib.parse import quote

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from chamvi_store_db import limits
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.data import IdempotencyClaim
from chamvi_store_db.records.runs import Run, Trigger, TriggerParent, Usage
from chamvi_store_db.repositories.queue.backend import Submission
from chamvi_store_db.rows import json_records
from chamvi_store_db.rows.building import builder
from chamvi_store_db.rows.idempotency import key_row
from chamvi_store_db.rows.runs import RunRow, new_row


class _RunIds:
    """UUIDs of version 7. Those of one instant are numbered, so they sort in the order of their making."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._instant = self._count = 0

    def new(self, now: datetime) -> str:
        instant = int(now.timestamp() * 4_096_000)  # milliseconds, with a fraction of 12 bits
        with self._lock:
            count = self._count = self._count + 1 if instant == self._instant else 0
            self._instant = instant
        instant, count = (instant + (count >> 14)) % 2**60, count % 2**14
        time = f"{instant:015x}"
        return f"{time[:8]}-{time[8:12]}-7{time[12:]}-{0x8000 | count:x}-{os.urandom(6).hex()}"


new_run_id = _RunIds().new
_build_trigger: Final = builder(Trigger)
_QUEUED: Final = {"status": "queued", "usage": Usage(), "attempts": 0}


def submitted_row(
    id: str,
    agent: str,
    payload: object,
    now: datetime,
    key: str | None = None,
    parent: TriggerParent | None = None,
    **fields: Any,
) -> RunRow:
    carrier: dict[str, str] = {}
    if trace.get_current_span() is not trace.INVALID_SPAN:
        TraceContextTextMapPropagator().inject(carrier)
    trigger = _build_trigger(
        id=id,
        agent=agent,
        trigger="submit",
        channel="queue",
        payload=payload,
        received_at=now,
        idempotency_key=key,
        concurrency_key=fields.get("concurrency_key"),
        address=fields.get("address"),
        attachments=None,
        invoker=None,
        parent=parent,
        traceparent=carrier.get("traceparent"),
    )
    fields.update(_QUEUED, agent=agent, trigger=trigger, created_at=now, updated_at=now)
    return new_row(id, fields, now)


def child_of(parent: object) -> TriggerParent:
    run = limits.instance(parent, Run, "parent")
    depth = run.trigger.parent.depth if run.trigger.parent else 0
    id = limits.identifier(run.id, "parent.id", limits.ID)
    return TriggerParent(kind="child", run_id=id, agent=run.agent, depth=depth + 1)


def start_time(now: datetime, delay: object, at: object) -> datetime | None:
    if delay is None:
        return limits.optional_moment(at, "at")
    if at is not None:
        raise invalid("delay", "and at cannot both be given")
    return limits.deadline(now, delay, "delay", zero=True)


def optional_key(key: object, field: str = "key") -> str | None:
    """An empty key is no key: a missing header would otherwise make all such runs duplicates."""
    return limits.optional_identifier(key, field, limits.KEY) or None


def _escaped(part: object) -> str:
    return quote(limits.spelling(part, "scope"), safe="!'()*", errors="surrogatepass")


def submit_scope(agent: str, scope_id: str | None) -> str:
    """It has no colon, so it is never one of `enqueue`'s. A redelivery after a reset is still a duplicate."""
    return _escaped(agent) if scope_id is None else f"{_escaped(agent)}/{scope_id}"


def enqueue_scope(run: Run) -> str:
    invoker = run.trigger.invoker
    parts = [run.agent, run.trigger.channel, *((invoker.kind, invoker.id) if invoker else ())]
    scope = ":".join(map(_escaped, parts))
    if len(scope) > limits.SCOPE:
        raise invalid(
            "scope",
            f"must be given: the default, made from the agent, channel and invoker, is longer "
            f"than {limits.SCOPE:,} characters",
        )
    return scope


class Batch:
    """The checked arguments of `submit_many`."""

    def __init__(
        self,
        agent: str,
        payloads: object,
        keys: object,
        priority: int,
        labels: Mapping[str, str] | None,
        now: datetime,
        ttl: timedelta,
    ) -> None:
        if isinstance(payloads, Mapping):
            raise invalid("payloads", "must be a collection of payloads, not a mapping")
        given = list(limits.several(payloads, "payloads"))
        names = (
            [None] * len(given)
            if keys is None
            else [optional_key(key, "keys") for key in limits.several(keys, "keys")]
        )
        if len(names) != len(given):
            raise invalid("keys", f"must have one key for each payload: {len(given):,}, not {len(names):,}")
        agent = limits.text(agent, "agent", limits.AGENT)
        self.shared = submitted_row("", agent, None, now, priority=priority, labels=labels)
        trigger_like = json_records.trigger_series(self.shared["trigger"])
        self.runs: list[Submission] = []
        self._answers: list[IdempotencyClaim] = []
        scope, size = submit_scope(agent, None), 0
        first: dict[str | None, str] = {}
        for index, (payload, key) in enumerate(zip(given, names, strict=True)):
            id = new_run_id(now)
            text = trigger_like(id, key, payload, f"payloads[{index}]")
            size = limits.call_size((text,), "payloads", size)
            if is_new := key is None or first.setdefault(key, id) == id:
                self.runs.append(
                    Submission(id, text, None if key is None else key_row(scope, key, id, now, ttl))
                )
            self._answers.append(IdempotencyClaim(is_new, id if is_new else first[key]))

    def claims(self, duplicates: dict[str, str]) -> list[IdempotencyClaim]:
        """The answer for each payload, given the run that stands for each id that was not stored."""
        return [
            IdempotencyClaim(False, duplicates[answer.run_id]) if answer.run_id in duplicates else answer
            for answer in self._answers
        ]
