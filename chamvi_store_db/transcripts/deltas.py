"""Finds what is new in a transcript, so that a checkpoint writes only that.

A stored transcript is known by its `Head`. An append names the head that it extends, and the backend
refuses it unless that is what is stored, so nothing that a process remembers has to be right.
"""

import hashlib
from typing import Any, NamedTuple

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
from chamvi_store_db.transcripts.remembered import Remembered


class Head(NamedTuple):
    """Describes the messages as one JSON array without its closing bracket, which only ever grows."""

    step_index: int
    message_count: int
    size: int
    digest: bytes


class Hint(NamedTuple):
    """What this process last saved or loaded. Only a save gives it the last two fields."""

    head: Head
    hasher: Any = None
    messages: Remembered | None = None


class Delta(NamedTuple):
    """One way to store a transcript: `messages` go after `base`, or replace everything if it is `None`."""

    base: Head | None
    messages: str
    hint: Hint


def extend(hint: Hint, step_index: int, messages: list[Any]) -> Delta | None:
    """The append that needs only the new messages encoded, if the earlier ones are those last saved."""
    last_index, count, _, _ = hint.head
    if not (hint.messages and count and step_index >= last_index and hint.messages.starts(messages, count)):
        return None
    # If this is not saved, the old hint remembers more messages than its head has, and so matches none.
    remembered, new = hint.messages.add(messages[count:])
    base, tail, after = append(
        hint, step_index, len(new), values.encode_bytes(new, "messages", first_index=count)
    )
    return Delta(base, tail, Hint(after.head, after.hasher, remembered))


def append(hint: Hint, step_index: int, count: int, tail: bytes) -> Delta:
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
    return Delta(
        base,
        tail.decode(),
        Hint(Head(step_index, base.message_count + count, size, hasher.digest()), hasher),
    )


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

    def replacement(self) -> Delta:
        return Delta(None, self._text.decode(), self._hint)

    def after(self, head: Head | None) -> Delta | None:
        """The append that turns `head` into this transcript, if it starts with those very messages."""
        if (
            head is None
            or not head.message_count
            or head.step_index > self._hint.head.step_index
            or self._text[head.size : head.size + 1] not in (b",", b"]")
            or hashlib.sha256(self._body[: head.size]).digest() != head.digest
        ):
            return None
        return Delta(head, f"[{self._text[head.size + 1 : -1].decode()}]", self._hint)
