"""Runs as rows."""

from collections.abc import Callable, Mapping
from datetime import datetime
from operator import attrgetter, itemgetter
from typing import Any, Final, Literal, TypedDict, cast

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.conversations import (
    ConversationBinding,
    ConversationIdentity,
    ConversationScope,
)
from chamvi_store_db.records.runs import (
    TERMINAL,
    Claim,
    Progress,
    Run,
    RunError,
    RunStatus,
    Taint,
    Trigger,
    Usage,
    WaitPoint,
)
from chamvi_store_db.rows import conversation_checks as checks
from chamvi_store_db.rows import json_records
from chamvi_store_db.rows.building import builder
from chamvi_store_db.rows.run_references import artifact_ids, checked_labels, digest, label_digests
from chamvi_store_db.rows.times import utc

MOST_PRIORITY: Final = 100
STATUSES: Final = tuple(status.value for status in RunStatus)
_STATUS: Final = {status.value: status for status in RunStatus}
_IDENTITY_COLUMNS: Final = tuple(f"conversation_{name}" for name in checks.IDENTITY_FIELDS)


class RunColumns(TypedDict, total=False):
    """Some columns of a run. `RunModel` explains those that are no field of `Run`."""

    agent: str
    status: str
    trigger: values.Text
    usage: values.Text
    created_at: datetime
    updated_at: datetime
    concurrency_key: str | None
    thread: str | None
    output: values.Text | None
    error: values.Text | None
    waiting: values.Text | None
    approval_id: str | None
    taint: values.Text | None
    claim_owner: str | None
    claim_expires_at: datetime | None
    cancel_requested: bool | None
    conversation_scope_id: str | None
    conversation_generation: int | None
    conversation_agent: str | None
    conversation_channel: str | None
    conversation_account: str | None
    conversation_chat: str | None
    conversation_audience: str | None
    conversation_text: str | None
    started_at: datetime | None
    finished_at: datetime | None
    available_at: datetime | None
    answer: values.Text | None
    attempts: int
    priority: int
    labels: values.Text | None
    label_digests: list[bytes] | None
    parent_id: str | None
    is_child: bool
    attachment_ids: list[str] | None
    wait_artifact_ids: list[str] | None
    option_digests: list[bytes] | None
    arrival: int
    ready_at: datetime
    key_place: Literal["first", "behind", "later"] | None
    claim_floor: datetime | None
    claim_lapsed: bool
    wait_id: int | None
    waits_left: int | None
    awaited: bool
    retries: int
    lost_claims: int


class RunRow(RunColumns):
    """A whole run."""

    id: str


def _claim(claim: Any, field: str) -> tuple[Any, ...]:
    limits.instance(claim, Claim, field)
    return limits.identifier(claim.owner, "claim.owner", limits.NAME), limits.moment(
        claim.expires_at, "claim.expires_at"
    )


def _waiting(waiting: Any, field: str) -> tuple[Any, ...]:
    text = json_records.encode(waiting, WaitPoint, field)
    options = waiting.options or ()
    return (
        text,
        limits.identifier(waiting.approval_id, "waiting.approval_id", limits.NAME),
        artifact_ids(id for part in (waiting, *options) for id in part.artifacts or ()),
        [digest(limits.spelling(option.id, field)) for option in options] or None,
    )


def _trigger(trigger: Any, field: str) -> tuple[Any, ...]:
    text, parent = json_records.encode_trigger(trigger, field), trigger.parent
    parent_id = parent and limits.lookup(parent.run_id, field, limits.ID)
    attached = artifact_ids(each.id for each in trigger.attachments) if trigger.attachments else None
    return text, parent_id, parent_id is not None and parent.kind == "child", attached


def _labels(labels: Any, field: str) -> tuple[Any, ...]:
    checked = checked_labels(labels)
    return values.encode(checked, field), label_digests(checked)


def _priority(priority: Any, field: str) -> int:
    return limits.integer(priority, field, MOST_PRIORITY, least=-MOST_PRIORITY)


def _binding(binding: Any, field: str) -> tuple[Any, ...]:
    limits.instance(binding, ConversationBinding, field)
    scope = checks.scope(binding.scope)
    identity = checks.identity(binding.scope.identity)
    return *scope, *identity.values(), limits.text(binding.text, "conversation.text")


def _with(check: Callable[..., Any], *arguments: Any) -> Callable[[Any, str], Any]:
    return lambda value, field: check(value, field, *arguments)


def _record(kind: type) -> Callable[[Any, str], str]:
    return lambda value, field: json_records.encode(value, kind, field)


# For each field of a run: its column or columns, and the check that gives their values.
_RUN_FIELDS: Final[dict[str, tuple[str | tuple[str, ...], Callable[[Any, str], Any]]]] = {
    "agent": ("agent", _with(limits.text, limits.AGENT)),
    "status": ("status", _with(limits.choice, STATUSES)),
    "trigger": (("trigger", "parent_id", "is_child", "attachment_ids"), _trigger),
    "usage": ("usage", _record(Usage)),
    "created_at": ("created_at", limits.moment),
    "updated_at": ("updated_at", limits.moment),
    "concurrency_key": ("concurrency_key", _with(limits.identifier, limits.NAME)),
    "address": ("thread", _with(limits.identifier, limits.NAME)),
    "output": ("output", values.encode),
    "error": ("error", _record(RunError)),
    "waiting": (("waiting", "approval_id", "wait_artifact_ids", "option_digests"), _waiting),
    "taint": ("taint", _record(Taint)),
    "claim": (("claim_owner", "claim_expires_at"), _claim),
    "cancel_requested": ("cancel_requested", lambda value, field: limits.instance(value, bool, field)),
    "conversation": (
        ("conversation_scope_id", "conversation_generation", *_IDENTITY_COLUMNS, "conversation_text"),
        _binding,
    ),
    "started_at": ("started_at", limits.moment),
    "finished_at": ("finished_at", limits.moment),
    "available_at": ("available_at", limits.moment),
    "answer": ("answer", values.encode),
    "attempts": ("attempts", limits.integer),
    "priority": ("priority", _priority),
    "labels": (("labels", "label_digests"), _labels),
}
_REQUIRED: Final = frozenset(
    {"agent", "status", "trigger", "usage", "created_at", "updated_at", "attempts", "priority"}
)


GIVEN_COLUMNS: Final = (
    "id",
    *(
        name
        for column, _ in _RUN_FIELDS.values()
        for name in ([column] if isinstance(column, str) else column)
    ),
    "ready_at",
    "key_place",
    "claim_floor",
)
"""Those of `run_row`. The others start at their defaults."""
_UNSET: Final[dict[str, Any]] = dict.fromkeys(GIVEN_COLUMNS)
_fields_of: Final = attrgetter(*_RUN_FIELDS)
_optional: Final = itemgetter(
    *"output error waiting taint claim_owner answer labels started_at finished_at available_at".split()  # noqa: SIM905
)
_build_run: Final = builder(Run)


def run_columns(fields: Mapping[str, Any]) -> RunColumns:
    """The columns for some fields of a run. `None` clears an optional field."""
    row: dict[str, Any] = {}
    for field, value in fields.items():
        if field not in _RUN_FIELDS:
            raise invalid(repr(field[:40]), f"is not a field that can be set; use {', '.join(_RUN_FIELDS)}")
        column, check = _RUN_FIELDS[field]
        if value is not None:
            value = check(value, field)
        elif field in _REQUIRED:
            raise invalid(field, "is required and cannot be None")
        if isinstance(column, str):
            row[column] = value
        else:
            row.update(dict.fromkeys(column) if value is None else zip(column, value, strict=True))
    return cast(RunColumns, row)


def run_row(run: Run, now: datetime) -> RunRow:
    limits.instance(run, Run, "run")
    fields = zip(_RUN_FIELDS, _fields_of(run), strict=True)
    columns = run_columns(
        {field: value for field, value in fields if value is not None or field in _REQUIRED}
    )
    return new_row(limits.identifier(run.id, "id", limits.ID), columns, now)


def new_row(id: str, columns: RunColumns, now: datetime) -> RunRow:
    """The row of a run with those columns. The others are unset."""
    row: Any = _UNSET | columns
    row["id"] = id
    row["ready_at"] = min(row["created_at"], now)
    row["key_place"] = joining_place(row, now)
    row["claim_floor"] = row["claim_expires_at"]
    return row  # type: ignore[no-any-return]


def joining_place(run: RunColumns, now: datetime) -> Literal["behind", "later"] | None:
    """The `key_place` of a run that joins its key's line. The backend then finds who is first."""
    if run["concurrency_key"] is None or run["status"] in TERMINAL:
        return None
    return "later" if run["status"] == "queued" and (run["available_at"] or now) > now else "behind"


def _to_binding(row: Mapping[str, Any]) -> ConversationBinding:
    identity = ConversationIdentity(**{name: row[f"conversation_{name}"] for name in checks.IDENTITY_FIELDS})
    scope = ConversationScope(
        id=row["conversation_scope_id"], generation=row["conversation_generation"], identity=identity
    )
    return ConversationBinding(scope, row["conversation_text"])


def to_run(row: RunRow) -> Run:
    output, error, waiting, taint, owner, answer, labels, started_at, finished_at, available_at = _optional(
        row
    )
    return _build_run(  # by position, which is quicker, in the order of the fields of `Run`
        row["id"],
        row["agent"],
        _STATUS[row["status"]],
        json_records.decode(row["trigger"], Trigger),
        json_records.decode_usage(row["usage"]),
        utc(row["created_at"]),
        utc(row["updated_at"]),
        row["concurrency_key"],
        row["thread"],
        output and values.decode(output),
        error and json_records.decode(error, RunError),
        waiting and json_records.decode(waiting, WaitPoint),
        taint and json_records.decode(taint, Taint),
        None if owner is None else Claim(owner, utc(row["claim_expires_at"])),
        row["cancel_requested"],
        _to_binding(row) if row["conversation_scope_id"] else None,
        started_at and utc(started_at),
        finished_at and utc(finished_at),
        available_at and utc(available_at),
        answer and values.decode(answer),
        row["attempts"],
        row["priority"],
        labels and values.decode(labels),
        row["retries"],
        row["lost_claims"],
    )


def to_progress(row: RunColumns) -> Progress:
    return Progress(bool(row["cancel_requested"]), utc(row["claim_expires_at"]))
