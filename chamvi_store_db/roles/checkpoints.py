"""`store.checkpoints`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Final

from chamvi_store_db import limits, rows, transcripts
from chamvi_store_db.conversation.checks import unknown_scope
from chamvi_store_db.errors import RunNotFoundError, invalid
from chamvi_store_db.records import Checkpoint
from chamvi_store_db.repositories import CheckpointRepository
from chamvi_store_db.roles.base import Role
from chamvi_store_db.rows import Row
from chamvi_store_db.transcripts import Delta, Head, Hint

# Writing more bytes than this, for a run that this store has not seen, costs more than a look at the head.
_WORTH_A_LOOK: Final = 32_768


class CheckpointAccess(Role):
    """Saving a checkpoint, which `checkpoints` and `queue` share."""

    @abstractmethod
    def _head(self, run_id: str) -> Head | None: ...

    def _save(self, row: Row, messages: Any, write: Callable[[Delta], Row | None]) -> Row | None:
        """Offers `write` the ways to store the messages, cheapest first, until it takes one.

        `write` stores nothing and gives `None` if an append does not fit what is stored, or if it refuses
        the call. Otherwise its result says whether the checkpoint was `saved`, or ignored as older.
        """
        if not isinstance(messages, list | tuple):
            raise invalid("messages", f"must be a list, not {type(messages).__name__}")
        for delta in self._deltas(row["run_id"], row["step_index"], list(messages)):
            if result := write(delta):
                if result["saved"]:
                    self._hints.put(row["run_id"], row["step_index"], delta.hint)
                return result
        return None

    def _deltas(self, run_id: str, step_index: int, messages: list[Any]) -> Iterator[Delta]:
        last_index, hint = self._hints.get(run_id) or (0, None)
        append = None
        if hint and step_index >= last_index and (append := transcripts.extend(messages, hint)):
            yield append
        whole = transcripts.Encoded(messages)
        if hint and step_index >= last_index and not append and (append := whole.after(hint.head)):
            yield append
        # A refused append means that another process has saved since, or that a transaction rolled back.
        if (append or (not hint and len(messages) > 1 and whole.size > _WORTH_A_LOOK)) and (
            append := whole.after(self._head(run_id))
        ):
            yield append
        yield whole.replacement()


class Checkpoints(CheckpointAccess, CheckpointRepository):
    def save(self, checkpoint: Checkpoint) -> None:
        """Replaces the run's checkpoint, unless that has a higher `step_index`. Writes only new messages."""
        row = rows.checkpoint_row(checkpoint)
        if not self._save(row, checkpoint.messages, lambda delta: self._write(row, delta)):
            scope_id = row["conversation_scope_id"]
            raise (
                unknown_scope()
                if scope_id and not self._knows_scope(scope_id)
                else RunNotFoundError(row["run_id"])
            )

    def find_one(self, run_id: str) -> Checkpoint | None:
        row = self._get(limits.lookup(run_id, "run_id", limits.ID))
        if row is None:
            return None
        head = Head(row["message_count"], row["size"], row["digest"])
        known = self._hints.get(run_id)
        self._hints.put(
            run_id, row["step_index"], known[1] if known and known[1].head == head else Hint(head)
        )
        return rows.to_checkpoint(row, row["chunks"])

    @abstractmethod
    def _knows_scope(self, scope_id: str) -> bool: ...

    @abstractmethod
    def _write(self, row: Row, delta: Delta) -> Row | None: ...

    @abstractmethod
    def _get(self, run_id: str | None) -> Row | None:
        """The checkpoint with its head, and its messages as `chunks`, a list of JSON arrays."""
