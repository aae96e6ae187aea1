"""One conversation under its row lock."""

from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, Final, Literal, TypeVar

from chamvi_store_db import limits
from chamvi_store_db.database.conversations import recall, replies, statements
from chamvi_store_db.database.execution.commands import Tuples
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import Statement
from chamvi_store_db.repositories.conversations.locked_chat import (
    RECEIPT_IDENTITY,
    Aging,
    Chat,
    ChatTable,
    ItemText,
    Lock,
    NoteSize,
    NoteState,
    Part,
    SentItem,
    Survey,
    Texts,
    Tries,
    Trimmed,
)
from chamvi_store_db.rows import conversation_ids as hashes
from chamvi_store_db.rows.conversations import ChatRow, ItemRow, NoteRow, ReceiptRow, TurnRow
from chamvi_store_db.rows.times import utc

R = TypeVar("R")
_LOOK_AHEAD: Final = 10
"""Recall reads past its last item, to see where a turn begins and whether the next one fits."""
_LARGEST_PAGE: Final = 10_000


class DatabaseChat(Chat):
    def __init__(self, executor: Executor, row: ChatRow) -> None:
        super().__init__(row)
        self._executor = executor
        self._scope = {"scope_id": self.id, "generation": self.generation}

    def _run(self, statement: Statement[Any], **values: object) -> Tuples:
        return self._executor.run(statement, self._scope | values)

    def _rows(self, statement: Statement[R], **values: object) -> list[R]:
        return self._executor.rows(statement, self._scope | values)

    def snapshot(self) -> TurnRow:
        (turn,) = self._rows(statements.SNAPSHOT)
        return turn

    def survey(self, run_id: str, aging: Aging, expected: int) -> Survey:
        limit = expected + _LOOK_AHEAD
        (found,) = self._rows(
            recall.SURVEY,
            run_id=run_id,
            input_id=hashes.input_item_id(run_id),
            receipt_id=hashes.turn_receipt_id(run_id),
            before=limits.INT64,
            limit=limit,
            **aging._asdict(),
        )
        notes = map(NoteSize, found["keys"] or (), found["note_sizes"] or (), found["times"] or ())
        return Survey(
            has_input=found["has_input"],
            tries=Tries(found["retries"], found["retries_at_turn"]),
            has_aged=found["has_aged"],
            stored_items=found["stored_items"],
            sent_items=found["sent_items"],
            newest_first=self._newest_first(found, limit, aging),
            live_notes=list(notes),
        )

    def _newest_first(self, page: recall.SentPage, limit: int, aging: Aging) -> Iterator[SentItem]:
        """The items of `page`, and of ever longer pages before it."""
        while True:
            arrays = page["seqs"], page["run_ids"], page["sizes"], page["input_seqs"]
            items = sorted(map(SentItem, *(array or () for array in arrays)), reverse=True)
            yield from items
            if len(items) < limit:
                return
            limit = min(4 * limit, _LARGEST_PAGE)
            (page,) = self._rows(recall.SENT_PAGE, before=items[-1].seq, limit=limit, **aging._asdict())

    def tries(self, run_id: str) -> Tries:
        (found,) = self._rows(recall.TRIES, run_id=run_id, receipt_id=hashes.turn_receipt_id(run_id))
        return Tries(**found)

    def count_sent(self, run_id: str) -> int:
        count: int = self._executor.value(recall.COUNT_SENT, {**self._scope, "run_id": run_id})
        return count

    def texts(self, seqs: list[int], keys: list[str]) -> Texts:
        texts = Texts({}, {})
        for row in self._rows(recall.TEXTS, seqs=seqs, keys=keys):
            if row["seq"] is None:
                texts.notes[row["id"]] = row["text"]
            else:
                texts.items[row["seq"]] = ItemText(row["id"], row["role"], row["text"])
        return texts

    def counts(self, aging: Aging) -> dict[int, int]:
        return dict(self._run(statements.COUNTS, **aging._asdict()))

    def trim(self, aging: Aging, excess: dict[int, int], dry_run: bool = False) -> Trimmed:
        over = {"generations": list(excess), "excesses": list(excess.values())}
        (gone,) = self._rows(statements.trim(dry_run), **aging._asdict(), **over)
        return Trimmed(**gone)

    def begin(self, turn: TurnRow, item: ItemRow | None) -> None:
        self._run(statements.begin(item is not None), **{**turn, **(item or {})})

    def write_receipt(self, receipt: ReceiptRow) -> None:
        self._run(statements.WRITE_RECEIPT, **receipt)

    def end(self, confirmed: list[str]) -> None:
        (_,) = self._run(replies.end(False), run_id=self.owner, confirmed=confirmed)

    def add_item(self, item: ItemRow) -> ItemRow | None:
        added = self._run(replies.add(False), **item)
        return None if added else self._rows(replies.STORED, id=item["id"])[0]

    def mark(self, item_id: str | None, status: Literal["pending", "sent"]) -> bool:
        return bool(self._run(replies.mark(status, False), id=item_id))

    def note_state(self, operation_id: str, key: str | None, now: datetime) -> NoteState:
        (row,) = self._rows(statements.NOTE_STATE, id=operation_id, key=key, now=now)
        return NoteState(row if row["id"] else None, row["live_notes"], row["note_created_at"])

    def write_note(self, receipt: ReceiptRow, note: NoteRow | None) -> None:
        self._run(statements.write_note(bool(note)), now=receipt["created_at"], **{**receipt, **(note or {})})

    def drop_receipts(self, receipts: list[ReceiptRow]) -> int:
        arrays = {f"each_{name}": [receipt.get(name) for receipt in receipts] for name in RECEIPT_IDENTITY}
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
