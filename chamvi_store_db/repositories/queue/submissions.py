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
from chamvi_store_db.records.runs import Run, TriggerParent, Usage
from chamvi_store_db.repositories.queue.backend import Submission
from chamvi_store_db.rows import json_records
from chamvi_store_db.rows.idempotency import key_row
from chamvi_store_db.rows.runs import RunColumns, RunRow, new_row, run_columns


class _RunIds:
    """UUIDs of version 7. Those of one instant are numbered, so they sort in the order of their making."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._instant = self._count = 0

    def new(self, now: datetime, number: int = 1) -> list[str]:
        instant = int(now.timestamp() * 4_096_000)  # milliseconds, with a fraction of 12 bits
        with self._lock:
            first = self._count if instant == self._instant else 0
            self._instant, self._count = instant, first + number
        ids, noise = [], os.urandom(6 * number).hex(" ", 6).split()
        for count, tail in enumerate(noise, first):
            if count == first or not count % 2**14:
                time = f"{(instant + (count >> 14)) % 2**60:015x}"
                start = f"{time[:8]}-{time[8:12]}-7{time[12:]}"
            ids.append(f"{start}-{0x8000 | count % 2**14:x}-{tail}")
        return ids


new_run_ids = _RunIds().new
_QUEUED: Final[RunColumns] = run_columns({"status": "queued", "usage": Usage(), "attempts": 0}) | {
    "is_child": False
}


def traceparent() -> str | None:
    if trace.get_current_span() is trace.INVALID_SPAN:
        return None
    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


def queued_row(id: str, agent: str, now: datetime, priority: int, **fields: Any) -> RunRow:
    """The row of a new run with those further fields. It lacks its trigger."""
    given = {field: value for field, value in fields.items() if value is not None}
    columns = run_columns({"priority": priority, **given})
    return new_row(id, {**_QUEUED, "agent": agent, "created_at": now, "updated_at": now, **columns}, now)


def give_trigger(row: RunRow, payload: object, key: str | None, parent: TriggerParent | None) -> None:
    row["trigger"] = json_records.encode_submitted(
        payload,
        "trigger.payload",
        parent,
        id=row["id"],
        agent=row["agent"],
        received_at=row["created_at"],
        idempotency_key=key,
        concurrency_key=row["concurrency_key"],
        address=row["thread"],
        traceparent=traceparent(),
    )
    if parent is not None:
        row["parent_id"], row["is_child"] = parent.run_id, True


def child_of(parent: object) -> TriggerParent:
    run = limits.instance(parent, Run, "parent")
    depth = run.trigger.parent.depth if run.trigger.parent else 0
    id = limits.identifier(run.id, "parent.id", limits.ID)
    return TriggerParent(
        kind="child", run_id=id, agent=limits.text(run.agent, "trigger.parent.agent"), depth=depth + 1
    )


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
        self.shared = queued_row("", agent, now, priority, labels=labels)
        context = traceparent()
        self.runs: list[Submission] = []
        self._answers: list[IdempotencyClaim] = []
        scope, size = submit_scope(agent, None), 0
        first: dict[str | None, str] = {}
        for index, (id, payload, key) in enumerate(
            zip(new_run_ids(now, len(given)), given, names, strict=True)
        ):
            text = json_records.encode_submitted(
                payload,
                f"payloads[{index}].payload",
                None,
                id=id,
                agent=agent,
                received_at=now,
                idempotency_key=key,
                traceparent=context,
            )
            size = limits.call_size((text,), "payloads", size)
            if is_new := key is None or first.setdefault(key, id) == id:
                self.runs.append(
                    Submission(id, text, None if key is None else key_row(scope, key, id, now, ttl))
                )
            self._answers.append(IdempotencyClaim(is_new, id if is_new else first[key]))

    def claims(self, duplicates: dict[str, str]) -> list[IdempotencyClaim]:
        """The answer for each payload, given the run that stands for each id that was not stored."""
        if not duplicates:
            return self._answers
        return [
            IdempotencyClaim(False, duplicates[answer.run_id]) if answer.run_id in duplicates else answer
            for answer in self._answers
        ]
