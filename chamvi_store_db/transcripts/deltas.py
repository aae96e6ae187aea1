"""Finds what is new in a transcript, so that a checkpoint writes only that.

A stored transcript is known by its `Head`. An append names the head that it extends, and the backend
refuses it unless that is what is stored, so nothing that a process remembers has to be right.

A window that slides is an append that also skips some stored messages. Once these outweigh the transcript,
it is replaced. So a load reads at most twice its size, and a run writes about twice its new messages.
"""

import hashlib
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
from chamvi_store_db.transcripts.remembered import Remembered
from chamvi_store_db.transcripts.windows import find_slide

_MOST_CHUNKS: Final = 1000
"""A hint lets go of more than these, since carrying them would slow each append."""


class Head(Struct):
    """Describes the messages as one JSON array without its closing bracket, which an append extends."""

    step_index: int
    message_count: int
    size: int
    digest: bytes
    kept: int = 0
    skipped: int = 0
    """So many stored messages, after the first `kept`, have slid out."""


class Hint(Struct):
    """What this process last saved or loaded. Only a save gives it `hasher` and `messages`."""

    head: Head
    hasher: Any = None
    messages: Remembered | None = None
    chunks: tuple[bytes, ...] = ()
    """The stored JSON arrays. Only a transcript that has been replaced before, and so may slide, has them."""

    def chunks_with(self, tail: bytes) -> tuple[bytes, ...]:
        return (*self.chunks, tail) if 0 < len(self.chunks) < _MOST_CHUNKS else ()


class Delta(Struct):
    """One way to store a transcript: `messages` go after `base`, or replace everything if it is `None`."""

    base: Head | None
    messages: bytes
    hint: Hint

    @property
    def dropped(self) -> int:
        """How many messages of `base` slide out."""
        return self.hint.head.skipped - self.base.skipped if self.base else 0


def extend(hint: Hint, step_index: int, messages: list[Any]) -> Delta | None:
    """The append that needs only the new messages encoded, if the earlier ones are those last saved."""
    last_index, count = hint.head.step_index, hint.head.message_count
    if not (hint.messages and count and step_index >= last_index and hint.messages.starts(messages, count)):
        return None
    # If this is not saved, the old hint remembers more messages than its head has, and so matches none.
    remembered, new = hint.messages.add(messages[count:])
    tail = values.encode_bytes(new, "messages", first_index=count)
    return append(hint, step_index, len(new), tail, remembered)


def append(
    hint: Hint, step_index: int, count: int, tail: bytes, remembered: Remembered | None = None
) -> Delta:
    """Adds `count` encoded messages. Without the hint's hasher, the digest is one that no transcript has."""
    base = hint.head
    hasher = hint.hasher.copy() if hint.hasher else hashlib.sha256(base.digest)
    size = base.size
    if count:
        hasher.update(b",")
        hasher.update(memoryview(tail)[1:-1])
        size += len(tail) - 1
    if size >= limits.VALUE_BYTES:
        raise invalid("messages", values.TOO_LARGE)
    head = Head(step_index, base.message_count + count, size, hasher.digest(), base.kept, base.skipped)
    return Delta(base, tail, Hint(head, hasher, remembered, hint.chunks_with(tail)))


class Encoded:
    """A whole transcript, checked and encoded."""

    def __init__(self, step_index: int, messages: list[Any]) -> None:
        remembered, messages = Remembered().add(messages)
        self._text = values.encode_bytes(messages, "messages")
        self._body = memoryview(self._text)[:-1]
        self.size = len(self._text)
        hasher = hashlib.sha256(self._body)
        head = Head(step_index, len(messages), len(self._body), hasher.digest())
        self._hint = Hint(head, hasher, remembered)

    def replacement(self, *, may_slide: bool) -> Delta:
        return Delta(None, self._text, replace(self._hint, chunks=(self._text,) if may_slide else ()))

    def after(self, stored: Hint) -> Delta | None:
        """The append that turns what is stored into this transcript, if there is one."""
        base = stored.head
        if not base.message_count or base.step_index > self._hint.head.step_index:
            return None
        if self._starts_with(base):
            return self._append(stored, base.kept, base.skipped, b"[%b]" % self._text[base.size + 1 : -1])
        slide = find_slide(stored.chunks, base.kept, base.skipped, self._text) if stored.chunks else None
        if slide and sum(map(len, stored.chunks)) + len(slide.added) <= 2 * self.size:
            return self._append(stored, *slide)
        return None

    def _starts_with(self, base: Head) -> bool:
        ends_there = self._text[base.size : base.size + 1] in (b",", b"]")
        return ends_there and hashlib.sha256(self._body[: base.size]).digest() == base.digest

    def _append(self, stored: Hint, kept: int, skipped: int, tail: bytes) -> Delta:
        head = replace(self._hint.head, kept=kept, skipped=skipped)
        return Delta(stored.head, tail, replace(self._hint, head=head, chunks=stored.chunks_with(tail)))
