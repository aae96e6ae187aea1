"""`store.checkpoints`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from chamvi_store_db import limits, values
from chamvi_store_db.errors import ChamviError, InvalidRunStateError, RunNotFoundError, invalid, quoted
from chamvi_store_db.limits import Id
from chamvi_store_db.protocols import CheckpointRepository
from chamvi_store_db.records.runs import Checkpoint, CheckpointAppend
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.rows.checkpoints import CheckpointRow, checkpoint_row, to_checkpoint
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.transcripts.deltas import Delta, Encoded, Head, Hint, append, extend
from chamvi_store_db.transcripts.hints import Hints

# Writing more bytes than this, for a run that this store has not seen, costs more than a look at the head.
_WORTH_A_LOOK: Final = 32_768


class StoredCheckpoint(NamedTuple):
    row: CheckpointRow
    head: Head
    chunks: list[bytes]
    """The messages as JSON arrays, with those that have slid out."""
    epoch: int
    """How often the messages have been replaced."""


class Written(Enum):
    SAVED = auto()
    IGNORED = auto()
    """The stored checkpoint is of a later step."""
    REFUSED = auto()
    """The run or the scope is unknown, or an append does not fit what is stored."""


class CheckpointTable(ABC):
    @abstractmethod
    def get(self, run_id: str | None) -> StoredCheckpoint | None: ...

    @abstractmethod
    def head(self, run_id: str) -> Head | None: ...

    @abstractmethod
    def knows_scope(self, scope_id: str) -> bool: ...

    @abstractmethod
    def write(self, row: CheckpointRow, delta: Delta) -> Written: ...


class CheckpointWriter:
    """Finds the cheapest way to store a checkpoint. `checkpoints` and `queue` each hold one."""

    def __init__(self, table: CheckpointTable, hints: Hints) -> None:
        self._table = table
        self._hints = hints

    def deltas(self, row: CheckpointRow, checkpoint: Checkpoint | CheckpointAppend) -> Iterator[Delta]:
        """The ways to store the messages, cheapest first. Offer each to the backend until it takes one."""
        run_id, step_index, messages = row["run_id"], row["step_index"], checkpoint.messages
        if not isinstance(messages, (list, tuple)):
            raise invalid("messages", f"must be a list, not {type(messages).__name__}")
        if isinstance(checkpoint, CheckpointAppend):
            after = limits.integer(checkpoint.after, "after", least=1)
            return self._appends(run_id, step_index, list(messages), after)
        return self._deltas(run_id, step_index, list(messages))

    def refusal(self, row: CheckpointRow, checkpoint: Checkpoint | CheckpointAppend) -> ChamviError | None:
        """Why each of the `deltas` was refused, if the checkpoint is the cause."""
        run_id, scope_id = row["run_id"], row["conversation_scope_id"]
        if scope_id and not self._table.knows_scope(scope_id):
            return unknown_scope()
        head = self._table.head(run_id)
        if not isinstance(checkpoint, CheckpointAppend):
            if head is None or head.step_index <= row["step_index"]:
                return None
            return InvalidRunStateError(
                f"run {quoted(run_id)} has a checkpoint at step {head.step_index}, expected step"
                f" {row['step_index']} or before; load the checkpoint and go on from it",
                run_id=run_id,
            )
        found = f"{head.message_count:,} messages at step {head.step_index}" if head else "no checkpoint"
        return InvalidRunStateError(
            f"run {quoted(run_id)} has {found}, expected {checkpoint.after:,} messages at step"
            f" {row['step_index']} or before; load the checkpoint and go on from it",
            run_id=run_id,
        )

    def _appends(self, run_id: str, step_index: int, messages: list[Any], after: int) -> Iterator[Delta]:
        def fits(head: Head) -> bool:
            return head.message_count == after and head.step_index <= step_index

        tail = values.encode_bytes(messages, "messages")
        if (hint := self._hints.get(run_id)) and fits(hint.head):
            yield append(hint, step_index, len(messages), tail)
        if (head := self._table.head(run_id)) and fits(head):
            yield append(Hint(head), step_index, len(messages), tail)

    def _deltas(self, run_id: str, step_index: int, messages: list[Any]) -> Iterator[Delta]:
        hint, append = self._hints.get(run_id), None
        if hint and (append := extend(hint, step_index, messages)):
            yield append
        whole = Encoded(step_index, messages)
        if hint and not append and (append := whole.after(hint)):
            yield append
        # A refused append means that another process has saved since, or that a transaction rolled back.
        refused = append is not None
        unseen_and_long = not hint and len(messages) > 1 and whole.size > _WORTH_A_LOOK
        head = self._table.head(run_id) if refused or unseen_and_long else None
        if head and (append := whole.after(Hint(head))):
            yield append
        yield whole.replacement(may_slide=bool(hint or head))


class Checkpoints(Repository, CheckpointRepository):
    _table: CheckpointTable
    _writer: CheckpointWriter

    def save(self, checkpoint: Checkpoint | CheckpointAppend) -> None:
        """Replaces the run's checkpoint, unless that has a higher `step_index`. Writes only new messages."""
        row = checkpoint_row(checkpoint)
        for delta in self._writer.deltas(row, checkpoint):
            written = self._table.write(row, delta)
            if written is Written.SAVED:
                self._hints.put(row["run_id"], delta.hint)
            if written is not Written.REFUSED:
                return
        raise self._writer.refusal(row, checkpoint) or RunNotFoundError(row["run_id"])

    def find_one(self, run_id: Id) -> Checkpoint | None:
        stored = self._table.get(limits.lookup(run_id, "run_id", limits.ID))
        if stored is None:
            return None
        row, head, chunks, epoch = stored
        hint = self._hints.get(row["run_id"])
        if hint is None or hint.head != head:
            hint = Hint(head)
        if epoch and not hint.chunks:
            hint = replace(hint, chunks=tuple(chunks))
        self._hints.put(row["run_id"], hint)
        return to_checkpoint(row, chunks, slice(head.kept, head.kept + head.skipped))

    def find_one_or_fail(self, run_id: Id) -> Checkpoint:
        return super().find_one_or_fail(limits.spelling(run_id, "run_id"))
