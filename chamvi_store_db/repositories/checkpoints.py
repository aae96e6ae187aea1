"""`store.checkpoints`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Final

from chamvi_store_db import limits, values
from chamvi_store_db.errors import ChamviError, InvalidRunStateError, RunNotFoundError, invalid, quoted
from chamvi_store_db.protocols import CheckpointRepository
from chamvi_store_db.records.runs import Checkpoint, CheckpointAppend
from chamvi_store_db.repositories.base import Role
from chamvi_store_db.rows.checkpoints import checkpoint_row, to_checkpoint
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.runs import Row
from chamvi_store_db.transcripts.deltas import Delta, Encoded, Head, Hint, append, extend

# Writing more bytes than this, for a run that this store has not seen, costs more than a look at the head.
_WORTH_A_LOOK: Final = 32_768


class CheckpointAccess(Role):
    """Saving a checkpoint, which `checkpoints` and `queue` share."""

    @abstractmethod
    def _head(self, run_id: str) -> Head | None: ...

    @abstractmethod
    def _knows_scope(self, scope_id: str) -> bool: ...

    def _save(
        self, row: Row, checkpoint: Checkpoint | CheckpointAppend, write: Callable[[Delta], Row | None]
    ) -> Row | None:
        """Offers `write` the ways to store the messages, cheapest first, until it takes one.

        `write` stores nothing and gives `None` if an append does not fit what is stored, or if it refuses
        the call. Otherwise its result says whether the checkpoint was `saved`, or ignored as older.
        """
        run_id, step_index, messages = row["run_id"], row["step_index"], checkpoint.messages
        if not isinstance(messages, list | tuple):
            raise invalid("messages", f"must be a list, not {type(messages).__name__}")
        if isinstance(checkpoint, CheckpointAppend):
            deltas = self._appends(
                run_id, step_index, list(messages), limits.integer(checkpoint.after, "after", least=1)
            )
        else:
            deltas = self._deltas(run_id, step_index, list(messages))
        for delta in deltas:
            if result := write(delta):
                if result["saved"]:
                    self._hints.put(run_id, delta.hint)
                return result
        return None

    def _appends(self, run_id: str, step_index: int, messages: list[Any], after: int) -> Iterator[Delta]:
        def fits(head: Head) -> bool:
            return head.message_count == after and head.step_index <= step_index

        tail = values.encode_bytes(messages, "messages")
        if (hint := self._hints.get(run_id)) and fits(hint.head):
            yield append(hint, step_index, len(messages), tail)
        if (head := self._head(run_id)) and fits(head):
            yield append(Hint(head), step_index, len(messages), tail)

    def _refusal(self, row: Row, checkpoint: Checkpoint | CheckpointAppend) -> ChamviError | None:
        """Why `_save` stored nothing, if the checkpoint is the cause."""
        run_id, scope_id = row["run_id"], row["conversation_scope_id"]
        if scope_id and not self._knows_scope(scope_id):
            return unknown_scope()
        if not isinstance(checkpoint, CheckpointAppend):
            return None
        head = self._head(run_id)
        found = f"{head.message_count:,} messages at step {head.step_index}" if head else "no checkpoint"
        return InvalidRunStateError(
            f"run {quoted(run_id)} has {found}, expected {checkpoint.after:,} messages at step"
            f" {row['step_index']} or before; load the checkpoint and go on from it",
            run_id=run_id,
        )

    def _deltas(self, run_id: str, step_index: int, messages: list[Any]) -> Iterator[Delta]:
        hint, append = self._hints.get(run_id), None
        if hint and (append := extend(hint, step_index, messages)):
            yield append
        whole = Encoded(step_index, messages)
        if hint and not append and (append := whole.after(hint.head)):
            yield append
        # A refused append means that another process has saved since, or that a transaction rolled back.
        refused = append is not None
        unseen_and_long = not hint and len(messages) > 1 and whole.size > _WORTH_A_LOOK
        if (refused or unseen_and_long) and (append := whole.after(self._head(run_id))):
            yield append
        yield whole.replacement()


class Checkpoints(CheckpointAccess, CheckpointRepository):
    def save(self, checkpoint: Checkpoint | CheckpointAppend) -> None:
        """Replaces the run's checkpoint, unless that has a higher `step_index`. Writes only new messages."""
        row = checkpoint_row(checkpoint)
        if not self._save(row, checkpoint, lambda delta: self._write(row, delta)):
            raise self._refusal(row, checkpoint) or RunNotFoundError(row["run_id"])

    def find_one(self, run_id: str) -> Checkpoint | None:
        row = self._get(limits.lookup(run_id, "run_id", limits.ID))
        if row is None:
            return None
        head, known = Head.of(row), self._hints.get(run_id)
        self._hints.put(run_id, known if known and known.head == head else Hint(head))
        return to_checkpoint(row, row["chunks"])

    @abstractmethod
    def _write(self, row: Row, delta: Delta) -> Row | None: ...

    @abstractmethod
    def _get(self, run_id: str | None) -> Row | None:
        """The checkpoint with its head, and its messages as `chunks`, a list of JSON arrays."""
