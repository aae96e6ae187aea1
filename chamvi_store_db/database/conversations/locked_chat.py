"""One conversation under its row lock."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from chamvi_store_db.database.conversations import statements
from chamvi_store_db.database.execution.connection import Tuples
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import Statement
from chamvi_store_db.repositories.conversations.locked_chat import (
    RECEIPT_IDENTITY,
    Chat,
    ChatTable,
    Lock,
    NoteState,
    Part,
    Survey,
)
from chamvi_store_db.rows.conversations import Row
from chamvi_store_db.rows.times import utc


class DatabaseChat(Chat):
    def __init__(self, executor: Executor, row: Row) -> None:
        super().__init__(row)
        self._executor = executor
        self._scope = {"scope_id": self.id, "generation": self.generation, "owner": self.owner}

    def _run(self, statement: Statement[Row], **values: Any) -> Tuples:
        return self._executor.run(statement, self._scope | values)

    def _row(self, statement: Statement[Row], **values: Any) -> Row:
        return self._executor.row(statement, self._scope | values) or {}

    def snapshot(self) -> Row:
        return self._row(statements.SNAPSHOT)

    def survey(self, run_id: str, item_id: str, cutoff: datetime, now: datetime) -> Survey:
        (found,) = self._run(statements.SURVEY, run_id=run_id, id=item_id, cutoff=cutoff, now=now)
        seqs, sizes, *notes = (array or () for array in found[4:])
        sent = sorted(zip(seqs, sizes, strict=True), reverse=True)
        return Survey(found[0], found[1], found[2], found[3], sent, list(zip(*notes, strict=True)))

    def texts(self, seqs: list[int], keys: list[str]) -> tuple[list[tuple[str, str, str]], dict[str, str]]:
        found = self._run(statements.TEXTS, seqs=seqs, keys=keys)
        items = sorted(row for row in found if row[0] is not None)
        return [item[1:] for item in items], {key: text for seq, key, _, text in found if seq is None}

    def counts(self, cutoff: datetime) -> dict[int, int]:
        return dict(self._run(statements.COUNTS, cutoff=cutoff))

    def trim(
        self,
        cutoff: datetime,
        now: datetime,
        excess: dict[int, int],
        spare: str | None,
        dry_run: bool = False,
    ) -> tuple[int, int]:
        over = {"generations": list(excess), "excesses": list(excess.values())}
        return self._run(statements.trim(dry_run), cutoff=cutoff, now=now, spare=spare, **over)[0]

    def begin(self, item: Row, turn: Row) -> None:
        self._run(statements.BEGIN, **item, **turn)

    def end(self, confirmed: list[str]) -> None:
        self._run(statements.END, confirmed=confirmed)

    def add_item(self, item: Row) -> Row | None:
        return self._row(statements.ADD_ITEM, **item) or None

    def confirm(self, item_id: str | None) -> bool:
        return bool(self._run(statements.CONFIRM, id=item_id))

    def note_state(self, operation_id: str, key: str | None, now: datetime) -> NoteState:
        row = self._row(statements.NOTE_STATE, id=operation_id, key=key, now=now)
        return NoteState(row if row["id"] else None, row["live_notes"], row["note_created_at"])

    def write_note(self, receipt: Row, note: Row | None) -> None:
        self._run(statements.write_note(bool(note)), now=receipt["created_at"], **receipt | (note or {}))

    def drop_receipts(self, receipts: list[Row]) -> int:
        arrays = {f"each_{name}": [receipt[name] for receipt in receipts] for name in RECEIPT_IDENTITY}
        arrays["each_created_at"] = [utc(moment) for moment in arrays["each_created_at"]]
        return len(self._run(statements.DROP_RECEIPTS, **arrays))

    def advance(self, now: datetime, drop: Collection[Part]) -> None:
        self._run(statements.advance(*drop), now=now)


class DatabaseChatTable(ChatTable):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def lock(self, scope_id: str, lock: Lock = "write") -> Chat | None:
        row = self._executor.row(statements.lock(lock), {"scope_id": scope_id})
        return None if row is None else DatabaseChat(self._executor, row)
