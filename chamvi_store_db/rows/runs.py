"""Records to rows and back. A row maps column names to checked values, with JSON as text.

Both backends store these same rows, which is why they agree and why neither aliases its caller.
"""

import hashlib
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, Final

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.conversations import (
    CheckpointConversation,
    ConversationBinding,
    ConversationIdentity,
    ConversationScope,
)
from chamvi_store_db.records.runs import (
    AgentRevision,
    Artifact,
    Checkpoint,
    CheckpointAppend,
    Claim,
    Run,
    RunError,
    RunStatus,
    Step,
    Taint,
    Trigger,
    Usage,
    WaitPoint,
)
from chamvi_store_db.rows import conversation_checks as checks
from chamvi_store_db.rows import json_records as nested

Row = dict[str, Any]

STATUSES: Final = tuple(status.value for status in RunStatus)
_STATUS: Final = {status.value: status for status in RunStatus}
_IDENTITY_COLUMNS: Final = tuple(f"conversation_{name}" for name in checks.IDENTITY_FIELDS)


def utc(moment: Any) -> Any:
    """A stored time as an aware one. The database gives them in UTC, without a zone."""
    return moment and datetime.combine(moment, moment.time(), UTC)


def _claim(claim: Any, field: str) -> tuple[Any, ...]:
    limits.instance(claim, Claim, field)
    return limits.text(claim.owner, "claim.owner", limits.NAME), limits.moment(
        claim.expires_at, "claim.expires_at"
    )


def _waiting(waiting: Any, field: str) -> tuple[Any, ...]:
    text = nested.encode(waiting, WaitPoint, field)
    return text, limits.text(waiting.approval_id, "waiting.approval_id", limits.NAME)


def _binding(binding: Any, field: str) -> tuple[Any, ...]:
    limits.instance(binding, ConversationBinding, field)
    scope = checks.scope(binding.scope)
    identity = checks.identity(binding.scope.identity)
    return *scope, *identity.values(), limits.text(binding.text, "conversation.text")


def _with(check: Callable[..., Any], *arguments: Any) -> Callable[[Any, str], Any]:
    return lambda value, field: check(value, field, *arguments)


def _record(kind: type) -> Callable[[Any, str], str]:
    return lambda value, field: nested.encode(value, kind, field)


# For each field of a run: its column or columns, and the check that gives their values.
_RUN_FIELDS: Final[dict[str, tuple[str | tuple[str, ...], Callable[[Any, str], Any]]]] = {
    "agent": ("agent", _with(limits.text, limits.AGENT)),
    "status": ("status", _with(limits.choice, STATUSES)),
    "trigger": ("trigger", nested.encode_trigger),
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
        trigger=nested.decode(row["trigger"], Trigger),
        usage=nested.decode(row["usage"], Usage),
        created_at=utc(row["created_at"]),
        updated_at=utc(row["updated_at"]),
        concurrency_key=row["concurrency_key"],
        address=row["thread"],
        output=values.decode_optional(row["output"]),
        error=row["error"] and nested.decode(row["error"], RunError),
        waiting=row["waiting"] and nested.decode(row["waiting"], WaitPoint),
        taint=row["taint"] and nested.decode(row["taint"], Taint),
        claim=None if owner is None else Claim(owner, utc(row["claim_expires_at"])),
        cancel_requested=row["cancel_requested"],
        conversation=binding,
        started_at=utc(row["started_at"]),
        finished_at=utc(row["finished_at"]),
        available_at=utc(row["available_at"]),
        answer=values.decode_optional(row["answer"]),
        attempts=row["attempts"],
    )


def step_row(step: Step, path: str = "") -> Row:
    limits.instance(step, Step, path[:-1] or "step")
    return {
        "run_id": limits.text(step.run_id, f"{path}run_id", limits.ID),
        "step_index": limits.integer(step.index, f"{path}index"),
        "kind": limits.choice(step.kind, f"{path}kind", ("llm", "tool", "wait")),
        "name": limits.optional_text(step.name, f"{path}name", limits.NAME),
        "input": values.encode_optional(step.input, f"{path}input"),
        "output": values.encode_optional(step.output, f"{path}output"),
        "error": values.encode_optional(step.error, f"{path}error"),
        "started_at": limits.moment(step.started_at, f"{path}started_at"),
        "finished_at": limits.moment(step.finished_at, f"{path}finished_at"),
    }


def to_step(row: Row) -> Step:
    return Step(
        run_id=row["run_id"],
        index=row["step_index"],
        kind=row["kind"],
        name=row["name"],
        input=values.decode_optional(row["input"]),
        output=values.decode_optional(row["output"]),
        error=values.decode_optional(row["error"]),
        started_at=utc(row["started_at"]),
        finished_at=utc(row["finished_at"]),
    )


def checkpoint_row(checkpoint: Checkpoint | CheckpointAppend) -> Row:
    """Everything but the messages."""
    if not isinstance(checkpoint, CheckpointAppend):
        limits.instance(checkpoint, Checkpoint, "checkpoint")
    scope_id = generation = None
    if checkpoint.conversation is not None:
        binding = limits.instance(checkpoint.conversation, CheckpointConversation, "conversation")
        scope_id = checks.scope_id(binding.scope_id)
        generation = limits.integer(binding.generation, "conversation.generation")
    return {
        "run_id": limits.text(checkpoint.run_id, "run_id", limits.ID),
        "step_index": limits.integer(checkpoint.step_index, "step_index"),
        "finish_reason": limits.optional_text(
            checkpoint.finish_reason, "finish_reason", limits.FINISH_REASON
        ),
        "created_at": limits.moment(checkpoint.created_at, "created_at"),
        "conversation_scope_id": scope_id,
        "conversation_generation": generation,
    }


def to_checkpoint(row: Row, chunks: list[values.Text]) -> Checkpoint:
    messages: list[Any] = []
    for chunk in chunks:
        messages += values.decode(chunk)
    scope_id = row["conversation_scope_id"]
    return Checkpoint(
        run_id=row["run_id"],
        step_index=row["step_index"],
        messages=messages,
        finish_reason=row["finish_reason"],
        created_at=utc(row["created_at"]),
        conversation=scope_id and CheckpointConversation(scope_id, row["conversation_generation"]),
    )


def artifact_row(artifact: Artifact, data: Any) -> Row:
    limits.instance(artifact, Artifact, "artifact")
    try:
        size = memoryview(data).nbytes
    except (TypeError, ValueError):
        raise invalid("data", f"must be bytes-like, not {type(data).__name__}") from None
    if size > limits.ARTIFACT_BYTES:
        raise invalid("data", f"is larger than {limits.ARTIFACT_BYTES // 2**20} MiB")
    return {
        "id": limits.text(artifact.id, "id", limits.ID),
        "run_id": limits.text(artifact.run_id, "run_id", limits.ID),
        "agent": limits.text(artifact.agent, "agent", limits.AGENT),
        "media_type": limits.text(artifact.media_type, "media_type"),
        "filename": limits.optional_text(artifact.filename, "filename"),
        "size": limits.integer(artifact.size, "size"),
        "created_at": limits.moment(artifact.created_at, "created_at"),
        "data": data if type(data) is bytes else memoryview(data).tobytes(),
    }


def to_artifact(row: Row) -> Artifact:
    return Artifact(
        id=row["id"],
        run_id=row["run_id"],
        agent=row["agent"],
        media_type=row["media_type"],
        filename=row["filename"],
        size=row["size"],
        created_at=utc(row["created_at"]),
    )


def revision_row(revision: AgentRevision) -> Row:
    limits.instance(revision, AgentRevision, "revision")
    return {
        "agent": limits.text(revision.agent, "agent", limits.AGENT),
        "hash": limits.text(revision.hash, "hash", limits.ID),
        "changed_at": limits.moment(revision.changed_at, "changed_at"),
    }


def to_revision(row: Row) -> AgentRevision:
    return AgentRevision(agent=row["agent"], hash=row["hash"], changed_at=utc(row["changed_at"]))


def key_row(scope: object, key: object, run_id: object, now: datetime, ttl: object) -> Row:
    scope, key = limits.text(scope, "scope", limits.SCOPE), limits.text(key, "key", limits.KEY)
    return {
        "digest": hashlib.sha256(f"{scope}\0{key}".encode()).digest(),
        "scope": scope,
        "key": key,
        "run_id": limits.text(run_id, "run_id", limits.ID),
        "expires_at": limits.deadline(now, ttl, "ttl"),
    }
