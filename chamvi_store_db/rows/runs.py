"""Runs as rows."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Final, TypedDict, cast

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.conversations import (
    ConversationBinding,
    ConversationIdentity,
    ConversationScope,
)
from chamvi_store_db.records.runs import (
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
from chamvi_store_db.rows.times import utc

STATUSES: Final = tuple(status.value for status in RunStatus)
_STATUS: Final = {status.value: status for status in RunStatus}
_IDENTITY_COLUMNS: Final = tuple(f"conversation_{name}" for name in checks.IDENTITY_FIELDS)


class RunColumns(TypedDict, total=False):
    """Some columns of a run."""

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
    holds_key: bool
    in_backlog: bool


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
    return text, limits.identifier(waiting.approval_id, "waiting.approval_id", limits.NAME)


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
    "trigger": ("trigger", json_records.encode_trigger),
    "usage": ("usage", _record(Usage)),
    "created_at": ("created_at", limits.moment),
    "updated_at": ("updated_at", limits.moment),
    "concurrency_key": ("concurrency_key", _with(limits.identifier, limits.NAME)),
    "address": ("thread", _with(limits.identifier, limits.NAME)),
    "output": ("output", values.encode),
    "error": ("error", _record(RunError)),
    "waiting": (("waiting", "approval_id"), _waiting),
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
}
_REQUIRED: Final = frozenset({"agent", "status", "trigger", "usage", "created_at", "updated_at", "attempts"})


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


def run_row(run: Run) -> RunRow:
    limits.instance(run, Run, "run")
    columns = run_columns({field: getattr(run, field) for field in _RUN_FIELDS})
    return {**columns, "id": limits.identifier(run.id, "id", limits.ID)}


def _to_binding(row: Mapping[str, Any]) -> ConversationBinding:
    identity = ConversationIdentity(**{name: row[f"conversation_{name}"] for name in checks.IDENTITY_FIELDS})
    scope = ConversationScope(
        id=row["conversation_scope_id"], generation=row["conversation_generation"], identity=identity
    )
    return ConversationBinding(scope, row["conversation_text"])


def to_run(row: RunRow) -> Run:
    owner = row["claim_owner"]
    return Run(
        id=row["id"],
        agent=row["agent"],
        status=_STATUS[row["status"]],
        trigger=json_records.decode(row["trigger"], Trigger),
        usage=json_records.decode(row["usage"], Usage),
        created_at=utc(row["created_at"]),
        updated_at=utc(row["updated_at"]),
        concurrency_key=row["concurrency_key"],
        address=row["thread"],
        output=values.decode_optional(row["output"]),
        error=json_records.decode_optional(row["error"], RunError),
        waiting=json_records.decode_optional(row["waiting"], WaitPoint),
        taint=json_records.decode_optional(row["taint"], Taint),
        claim=None if owner is None else Claim(owner, utc(row["claim_expires_at"])),
        cancel_requested=row["cancel_requested"],
        conversation=_to_binding(row) if row["conversation_scope_id"] else None,
        started_at=utc(row["started_at"]),
        finished_at=utc(row["finished_at"]),
        available_at=utc(row["available_at"]),
        answer=values.decode_optional(row["answer"]),
        attempts=row["attempts"],
    )


def to_progress(row: RunColumns) -> Progress:
    return Progress(bool(row["cancel_requested"]), utc(row["claim_expires_at"]))
