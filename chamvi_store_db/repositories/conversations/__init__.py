"""`store.conversations`."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Final, Self

from chamvi_store_db import limits as check
from chamvi_store_db.errors import InvalidRunStateError, ValidationError, invalid
from chamvi_store_db.limits import Id
from chamvi_store_db.protocols import ConversationRepository
from chamvi_store_db.records.conversations import (
    DEFAULT_LIMITS,
    ConversationIdentity,
    ConversationItem,
    ConversationLimits,
    ConversationNote,
    ConversationScope,
    EmitTarget,
    NoteRemoved,
    NoteSet,
    PruneResult,
    RemoveNote,
    SetNote,
    TurnBusy,
    TurnReady,
    TurnStale,
)
from chamvi_store_db.records.data import Page
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.repositories.conversations import turns
from chamvi_store_db.repositories.conversations.locked_chat import Aging, Chat, ChatTable, Lock, Trimmed
from chamvi_store_db.rows import conversation_checks as checks
from chamvi_store_db.rows import conversation_ids as hashes
from chamvi_store_db.rows import conversations as rows
from chamvi_store_db.rows.conversation_checks import Scope
from chamvi_store_db.rows.conversations import ChatRow, ItemRow, NoteRow, ReceiptRow

RECEIPT_PAGE: Final = 100
RECEIPT_RETENTION: Final = timedelta(days=30)
"""For limits with no `retention`. A receipt holds no text, and a settled run has no use for it."""


class Conversations(Repository, ConversationRepository):
    _chats: ChatTable

    def resolve(self, identity: ConversationIdentity) -> ConversationScope:
        """The chat's current scope. Creates the chat if it is new."""
        fields = checks.identity(identity)
        scope_id, checked = hashes.digest(fields), ConversationIdentity(**fields)
        return ConversationScope(id=scope_id, generation=self._resolve(scope_id, fields), identity=checked)

    def find_one(self, identity: ConversationIdentity) -> ConversationScope | None:
        row = self._get(hashes.digest(checks.identity(identity)))
        return None if row is None else rows.to_scope(row)

    def active_run(self, scope: ConversationScope) -> str | None:
        """The run that holds the turn. `None` also for a stale scope."""
        scope_id, generation = checks.scope(scope)
        row = self._get(scope_id)
        return row["active_run_id"] if row and row["generation"] == generation else None

    def find_items(self, scope: ConversationScope, *, limit: int, offset: int = 0) -> Page[ConversationItem]:
        """The items of the scope's generation, of any status and age, oldest first."""
        found, total = self._items(checks.scope(scope), *checks.page(limit, offset))
        return Page([rows.to_item(row) for row in found], total)

    def pending_emits(self, scope: ConversationScope, run_id: Id) -> list[ConversationItem]:
        """The run's replies that were prepared and not confirmed, oldest first."""
        return [rows.to_item(row) for row in self._pending(checks.scope(scope), checks.run_id(run_id))]

    def find_notes(self, scope: ConversationScope, *, limit: int, offset: int = 0) -> Page[ConversationNote]:
        """The live notes, by key."""
        found, total = self._notes(checks.scope(scope), *checks.page(limit, offset), self._now())
        return Page([rows.to_note(row) for row in found], total)

    def find_one_note(self, scope: ConversationScope, key: Id) -> ConversationNote | None:
        row = self._note(checks.scope(scope), check.lookup(key, "key", checks.NOTE_KEY), self._now())
        return None if row is None else rows.to_note(row)

    def begin_turn(
        self, scope: ConversationScope, run_id: Id, text: str, *, limits: ConversationLimits = DEFAULT_LIMITS
    ) -> TurnReady | TurnBusy | TurnStale:
        """Gives the run the turn and what it recalls. The owner gets the same snapshot if it asks again.

        A run whose turn has ended gets another only after `queue.retry`.
        """
        current = checks.scope(scope)
        run_id, text = checks.run_id(run_id), checks.input_text(text)
        check.instance(limits, ConversationLimits, "limits")

        def work(repository: Self) -> TurnReady | TurnBusy | TurnStale:
            chat = repository._lock_scope(current)
            return turns.begin(chat, run_id, text, limits, self._now()) if chat else TurnStale()

        return self._atomically(work)

    def end_turn(
        self, scope: ConversationScope, run_id: Id, *, confirmed_emit_ids: Collection[Id] = ()
    ) -> None:
        """Frees the turn if the run holds it. Its pending replies become sent if listed, else unknown."""
        current, run_id = checks.scope(scope), checks.run_id(run_id)
        confirmed = check.lookups(confirmed_emit_ids, "confirmed_emit_ids", checks.SHORT)

        def work(repository: Self) -> None:
            chat = repository._lock_scope(current)
            if chat and chat.owner == run_id:
                chat.end(confirmed)

        if not self._ended_at_once(current, run_id, confirmed):
            self._atomically(work)

    def prepare_emit(
        self,
        scope: ConversationScope,
        *,
        item_id: Id,
        run_id: Id,
        text: str,
        effect_key: Id | None = None,
        target: EmitTarget | None = None,
    ) -> bool:
        """Journals a reply before it is sent. `False` for a repeat, which may have been sent already.

        A retried run gets `True` again for a reply that its earlier turn left `unknown`.
        """
        current = checks.scope(scope)
        reply = partial(rows.reply_row, item_id, run_id, text, effect_key, target)

        def work(repository: Self) -> bool:
            chat = turns.owned(repository._lock_scope(current), run_id)
            return turns.prepare_emit(chat, reply(self._now()))

        with suppress(ValidationError):  # a run that does not hold the turn is told that first
            if self._added_at_once(current, reply(self._now())):
                return True
        return self._atomically(work)

    def confirm_emit(self, scope: ConversationScope, item_id: Id) -> None:
        """Marks the owner's reply as sent. Repeats succeed until the turn ends."""
        current, item = checks.scope(scope), check.lookup(item_id, "item_id", checks.SHORT)

        def work(repository: Self) -> None:
            chat = repository._lock_scope(current)
            chat = turns.owned(chat, chat and chat.owner)
            if not chat.mark(item, "sent"):
                raise InvalidRunStateError("the run that holds the turn has no such item", run_id=chat.owner)

        if not self._confirmed_at_once(current, item):
            self._atomically(work)

    def apply_note(self, scope: ConversationScope, operation: SetNote | RemoveNote) -> NoteSet | NoteRemoved:
        """Sets or removes a note, once: a repeat of the operation gets the first answer."""
        current, run_id = checks.scope(scope), checks.operation_run(operation)

        def work(repository: Self) -> NoteSet | NoteRemoved:
            chat = turns.owned(repository._lock_scope(current), run_id)
            return turns.apply_note(chat, operation, self._now())

        return self._atomically(work)

    def reset(self, identity: ConversationIdentity, *, keep_notes: bool) -> ConversationScope:
        """Starts a new generation, which recalls no earlier item. Refused during a turn."""
        checks.identity(identity)
        check.instance(keep_notes, bool, "keep_notes")

        def work(repository: Self) -> ConversationScope:
            scope = repository.resolve(identity)
            chat = repository._chats.lock(scope.id)
            assert chat is not None  # a conversation's row is never removed
            turns.require_idle(chat)
            chat.advance(self._now(), drop=() if keep_notes else ("notes", "receipts"))
            return ConversationScope(id=scope.id, generation=chat.generation + 1, identity=scope.identity)

        return self._atomically(work)

    def delete(self, identity: ConversationIdentity) -> None:
        """Removes the items, notes and receipts of every generation. Refused during a turn."""
        scope_id = hashes.digest(checks.identity(identity))

        def work(repository: Self) -> None:
            if chat := repository._lock(scope_id):
                turns.require_idle(chat)
                chat.advance(self._now(), drop=("items", "notes", "receipts"))

        self._atomically(work)

    def prune(
        self,
        *,
        limits: ConversationLimits = DEFAULT_LIMITS,
        is_settled: Callable[[str], bool] | None = None,
        dry_run: bool = False,
    ) -> PruneResult:
        """Removes expired notes, and with `is_settled`, the old receipts of settled runs.

        It removes items only by the `retention` and `max_stored_items` that `limits` gives.
        `is_settled` is asked once for each run, with no lock or connection held. If it raises, that run's
        receipts stay, and the first such error is raised at the end.
        """
        check.instance(limits, ConversationLimits, "limits")
        if not (is_settled is None or callable(is_settled)):
            raise invalid("is_settled", "must be a function")
        now = self._now()
        items = notes = 0
        for scope_id in self._untidy(turns.aging(now, limits, spare=None), limits.max_stored_items):
            gone = self._trim(scope_id, limits, dry_run)
            items, notes = items + gone.items, notes + gone.notes
        cutoff = turns.cutoff(now, limits.retention or RECEIPT_RETENTION)
        receipts = self._prune_receipts(cutoff, is_settled, dry_run) if is_settled else 0
        return PruneResult(items, notes, receipts)

    def _trim(self, scope_id: str, limits: ConversationLimits, dry_run: bool) -> Trimmed:
        def work(repository: Self) -> Trimmed:
            chat = repository._lock(scope_id, "none" if dry_run else "write")
            return turns.prune(chat, limits, self._now(), dry_run) if chat else Trimmed(0, 0)

        return self._atomically(work)

    def _prune_receipts(self, cutoff: datetime, is_settled: Callable[[str], bool], dry_run: bool) -> int:
        settled: dict[str, bool] = {}
        first_error, removed = None, 0
        for scope_id in self._with_old_receipts(cutoff):
            after = (-1, "")
            while page := self._old_receipts(scope_id, cutoff, after):
                after = page[-1]["generation"], page[-1]["id"]
                for run_id in (receipt["run_id"] for receipt in page if receipt["run_id"] not in settled):
                    try:
                        settled[run_id] = _ask(is_settled, run_id)
                    except Exception as error:
                        settled[run_id], first_error = False, first_error or error
                if doomed := [receipt for receipt in page if settled[receipt["run_id"]]]:
                    removed += len(doomed) if dry_run else self._drop_receipts(scope_id, doomed)
                if len(page) < RECEIPT_PAGE:
                    break
        if first_error:
            raise first_error
        return removed

    def _drop_receipts(self, scope_id: str, receipts: list[ReceiptRow]) -> int:
        def work(repository: Self) -> int:
            chat = repository._lock(scope_id)
            return chat.drop_receipts([row for row in receipts if row["run_id"] != chat.owner]) if chat else 0

        return self._atomically(work)

    def _lock(self, scope_id: str, lock: Lock = "write") -> Chat | None:
        """`None` also for an erased chat."""
        chat = self._chats.lock(scope_id, lock)
        return None if chat is None or chat.erased else chat

    def _lock_scope(self, scope: Scope) -> Chat | None:
        """`None` if the scope is stale."""
        chat = self._lock(scope.id)
        return chat if chat and chat.generation == scope.generation else None

    def _added_at_once(self, scope: Scope, reply: ItemRow) -> bool:
        """A backend may serve the plain case of a call in one step. `False` if it has changed nothing."""
        return False

    def _confirmed_at_once(self, scope: Scope, item_id: str | None) -> bool:
        return False

    def _ended_at_once(self, scope: Scope, run_id: str, confirmed: list[str]) -> bool:
        return False

    @abstractmethod
    def _resolve(self, scope_id: str, identity: dict[str, str]) -> int:
        """Creates the chat or refills its identity, and gives its generation."""

    @abstractmethod
    def _get(self, scope_id: str) -> ChatRow | None:
        """`None` also for an erased chat."""

    @abstractmethod
    def _items(self, scope: Scope, limit: int, offset: int) -> tuple[list[ItemRow], int]: ...

    @abstractmethod
    def _pending(self, scope: Scope, run_id: str) -> list[ItemRow]: ...

    @abstractmethod
    def _notes(self, scope: Scope, limit: int, offset: int, now: datetime) -> tuple[list[NoteRow], int]:
        """Notes exist only in the current generation, so a stale scope finds none."""

    @abstractmethod
    def _note(self, scope: Scope, key: str | None, now: datetime) -> NoteRow | None: ...

    @abstractmethod
    def _untidy(self, aging: Aging, most_items: int | None) -> list[str]:
        """In order, the ids of the chats in which a trim may find something."""

    @abstractmethod
    def _with_old_receipts(self, cutoff: datetime) -> list[str]: ...

    @abstractmethod
    def _old_receipts(self, scope_id: str, cutoff: datetime, after: tuple[int, str]) -> list[ReceiptRow]:
        """The next page, by generation and id, of the old receipts that are not the owner's."""


def _ask(is_settled: Callable[[str], bool], run_id: str) -> bool:
    answer = is_settled(run_id)
    if inspect.iscoroutine(answer):  # it would count as true
        answer.close()
        raise invalid(
            "is_settled", "is a coroutine function, which needs the store of chamvi_store_db.asyncio"
        )
    return bool(answer)
