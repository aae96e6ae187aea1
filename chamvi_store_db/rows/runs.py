"""Runs as rows."""

from collections.abc import Callable, Mapping
from typing import Any, Final

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.conversations import (
    ConversationBinding,
    ConversationIdentity,
    ConversationScope,
)
from chamvi_store_db.records.runs import (
    Claim,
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

Row = dict[str, Any]

STATUSES: Final = tuple(status.value for status in RunStatus)
_STATUS: Final = {status.value: status for status in RunStatus}
_IDENTITY_COLUMNS: Final = tuple(f"conversation_{name}" for name in checks.IDENTITY_FIELDS)


def _claim(claim: Any, field: str) -> tuple[Any, ...]:
    limits.instance(claim, Claim, field)
    return limits.text(claim.owner, "claim.owner", limits.NAME), limits.moment(
        claim.expires_at, "claim.expires_at"
    )


def _waiting(waiting: Any, field: str) -> tuple[Any, ...]:
    text = json_records.encode(waiting, WaitPoint, field)
    return text, limits.text(waiting.approval_id, "waiting.approval_id", limits.NAME)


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
    "concurrency_key": ("concurrency_key", _with(limits.text, limits.NAME)),
    "address": ("thread", _with(limits.text, limits.NAME)),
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


def run_columns(fields: Mapping[str, Any]) -> Row:
    """The columns for some fields of a run. `None` clears an optional field."""
    row: Row = {}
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
    return row


def run_row(run: Run) -> Row:
    limits.instance(run, Run, "run")
    row = run_columns({field: getattr(run, field) for field in _RUN_FIELDS})
    row["id"] = limits.text(run.id, "id", limits.ID)
    return row


def to_run(row: Row) -> Run:
    binding = None
    if row["conversation_scope_id"] is not None:
        identity = ConversationIdentity(
            **{name: row[f"conversation_{name}"] for name in checks.IDENTITY_FIELDS}
        )
        scope = ConversationScope(
            id=row["conversation_scope_id"], generation=row["conversation_generation"], identity=identity
        )
        binding = ConversationBinding(scope, row["conversation_text"])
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
        error=row["error"] and json_records.decode(row["error"], RunError),
        waiting=row["waiting"] and json_records.decode(row["waiting"], WaitPoint),
        taint=row["taint"] and json_records.decode(row["taint"], Taint),
        claim=None if owner is None else Claim(owner, utc(row["claim_expires_at"])),
        cancel_requested=row["cancel_requested"],
        conversation=binding,
        started_at=utc(row["started_at"]),
        finished_at=utc(row["finished_at"]),
        available_at=utc(row["available_at"]),
        answer=values.decode_optional(row["answer"]),
        attempts=row["attempts"],
    )
