"""Builders of valid records for tests. Any field can be given as a keyword."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from chamvi_store_db.records.conversations import ConversationIdentity, NoteSource, RemoveNote, SetNote
from chamvi_store_db.records.data import AgentRevision
from chamvi_store_db.records.runs import (
    ApprovalOption,
    Artifact,
    Checkpoint,
    Claim,
    Invoker,
    Run,
    RunError,
    Step,
    Taint,
    Trigger,
    TriggerParent,
    Usage,
    WaitPoint,
)

START = datetime(2026, 1, 1, tzinfo=UTC)
"""The time of every sample, and where the suite's clock starts."""
TICK = timedelta(microseconds=1)
TTL = timedelta(seconds=30)
AGENT = "support"


def at(seconds: float) -> datetime:
    return START + timedelta(seconds=seconds)


def make_trigger(**fields: Any) -> Trigger:
    trigger = Trigger(
        id="event", agent=AGENT, trigger="message", channel="chat", payload={"text": "hi"}, received_at=START
    )
    return replace(trigger, **fields)


def make_run(id: str = "run", **fields: Any) -> Run:
    """A queued run with nothing optional set."""
    trigger = make_trigger(agent=fields.get("agent", AGENT))
    run = Run(id=id, agent=AGENT, status="queued", trigger=trigger, created_at=START, updated_at=START)
    return replace(run, **fields)


def make_wait(approval_id: str = "approval", **fields: Any) -> WaitPoint:
    """A question that expires an hour after `START`."""
    wait = WaitPoint(
        approval_id=approval_id, tool_name="refund", tool_call_id="call", title="Refund?", expires_at=at(3600)
    )
    return replace(wait, **fields)


def make_step(run_id: str = "run", index: int = 0, **fields: Any) -> Step:
    return replace(
        Step(run_id=run_id, index=index, kind="llm", started_at=START, finished_at=at(1)), **fields
    )


def make_checkpoint(run_id: str = "run", step_index: int = 0, **fields: Any) -> Checkpoint:
    messages = [{"role": "user", "content": "hi"}]
    checkpoint = Checkpoint(run_id=run_id, step_index=step_index, messages=messages, created_at=START)
    return replace(checkpoint, **fields)


def make_artifact(id: str = "file", run_id: str = "run", **fields: Any) -> Artifact:
    artifact = Artifact(id=id, run_id=run_id, agent=AGENT, media_type="text/plain", size=4, created_at=START)
    return replace(artifact, **fields)


def make_revision(agent: str = AGENT, **fields: Any) -> AgentRevision:
    return replace(AgentRevision(agent=agent, hash="abc", changed_at=START), **fields)


def make_full_run(id: str = "run", **fields: Any) -> Run:
    """A run with every field set, at every depth, except for `conversation`."""
    trigger = make_trigger(
        idempotency_key="delivery",
        concurrency_key="ticket",
        address="room",
        attachments=[make_artifact(run_id=id, filename="scan.txt")],
        invoker=Invoker(id="u1", kind="user", permissions=["read", "refund"], name="Customer"),
        parent=TriggerParent(run_id="never-stored", agent="triage", depth=1),
    )
    waiting = make_wait(
        body="Order 7",
        notification="Please decide",
        artifacts=["file"],
        options=[ApprovalOption(id="yes", label="Yes", detail="In full", artifacts=["file"])],
        multiple=False,
        channel="mail",
        address="desk",
        slot="first",
        notified_at=at(2),
    )
    run = make_run(
        id,
        status="waiting",
        trigger=trigger,
        usage=Usage(input_tokens=12, output_tokens=34),
        updated_at=at(3),
        concurrency_key="order",
        address="thread",
        output={"scores": [1, 2.5]},
        error=RunError(code="timeout", message="too slow"),
        waiting=waiting,
        taint=Taint(at=at(4), source="web"),
        claim=Claim(owner="worker", expires_at=at(5)),
        cancel_requested=False,
        started_at=at(6),
        finished_at=at(7),
        available_at=at(8),
        answer={"chosen": ["yes"]},
        attempts=2,
    )
    return replace(run, **fields)


def make_identity(chat: str = "room-1", **fields: Any) -> ConversationIdentity:
    identity = ConversationIdentity(agent=AGENT, channel="chat", account="main", chat=chat, audience="direct")
    return replace(identity, **fields)


def make_source(run_id: str = "run", **fields: Any) -> NoteSource:
    return replace(NoteSource(run_id=run_id, tool_call_id="call", step_index=0), **fields)


def make_set_note(key: str = "name", text: str = "Ada", run_id: str = "run", **fields: Any) -> SetNote:
    """Unless it is given, the operation's id differs for each run and key."""
    note = SetNote(
        id=f"set {run_id} {key}", input_hash="hash", source=make_source(run_id), key=key, text=text
    )
    return replace(note, **fields)


def make_remove_note(key: str = "name", run_id: str = "run", **fields: Any) -> RemoveNote:
    note = RemoveNote(id=f"remove {run_id} {key}", input_hash="hash", source=make_source(run_id), key=key)
    return replace(note, **fields)
