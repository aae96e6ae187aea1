"""Finds what is new in a transcript, so that a checkpoint writes only that.

A stored transcript is known by its `Head`. An append names the head that it extends, and the backend
refuses it unless that is what is stored, so nothing that a process remembers has to be right.
"""

import hashlib
import pickle
import threading
from collections import OrderedDict
from typing import Any, Final, NamedTuple

from chamvi_store_db import limits, objects, values
from chamvi_store_db.errors import invalid

_BLOCK: Final = 16
_REMEMBERED_RUNS: Final = 10_000


class Head(NamedTuple):
    """Describes the messages as one JSON array without its closing bracket, which only ever grows."""

    step_index: int
    message_count: int
    size: int
    digest: bytes

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Head":
        return cls(row["step_index"], row["message_count"], row["size"], row["digest"])


class Hint(NamedTuple):
    """What this process last saved or loaded. Only a save gives it a fingerprint and a hasher."""

    head: Head
    fingerprint: bytes | None = None
    hasher: Any = None


class Delta(NamedTuple):
    """One way to store a transcript: `messages` go after `base`, or replace everything if it is `None`."""

    base: Head | None
    messages: str
    hint: Hint


class Hints:
    """The hint of each recently saved or loaded run."""

    def __init__(self) -> None:
        self._hints: OrderedDict[str, Hint] = OrderedDict()
        self._lock = threading.Lock()
        self.get = self._hints.get

    def put(self, run_id: str, hint: Hint) -> None:
        with self._lock:
            self._hints[run_id] = hint
            self._hints.move_to_end(run_id)
            if len(self._hints) > _REMEMBERED_RUNS:
                self._hints.popitem(last=False)


def extend(hint: Hint, step_index: int, messages: list[Any]) -> Delta | None:
    """The append that needs only the new messages encoded, if the earlier ones are as last saved."""
    last_index, count, size, _ = hint.head
    if hint.fingerprint is None or step_index < last_index or not 0 < count <= len(messages):
        return None
    prints = _Fingerprints(messages, size)
    if prints.of_first(count) != hint.fingerprint:
        return None
    tail = values.encode_bytes(messages[count:], "messages", first_index=count)
    delta = append(hint, step_index, len(messages) - count, tail)
    prints.size = delta.hint.head.size
    return Delta(
        delta.base, delta.messages, Hint(delta.hint.head, prints.of_first(len(messages)), delta.hint.hasher)
    )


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
        Hint(Head(step_index, base.message_count + count, size, hasher.digest()), None, hasher),
    )


class Encoded:
    """A whole transcript, checked and encoded."""

    def __init__(self, step_index: int, messages: list[Any]) -> None:
        self._text = values.encode_bytes(messages, "messages")
        self._body = memoryview(self._text)[:-1]
        self.size = len(self._text)
        hasher = hashlib.sha256(self._body)
        fingerprint = _Fingerprints(messages, self.size).of_first(len(messages))
        self._hint = Hint(
            Head(step_index, len(messages), len(self._body), hasher.digest()), fingerprint, hasher
        )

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


class _Fingerprints:
    """Digests of the first messages of a list, at a small part of the cost of checking and encoding them.

    The pickler is only a fast way to visit values: it tells `1`, `1.0` and `True` and key orders apart,
    and its output is hashed as it streams, never kept or loaded. Messages go in fixed blocks and
    then one by one, so that a longer prefix goes on from the work on a shorter one.
    """

    def __init__(self, messages: list[Any], size: int) -> None:
        self.size = size
        self._messages = messages
        self._in_blocks = self._done = self._spent = 0
        self._blocks = hashlib.sha256()
        self._sink = self._blocks.copy()

    def of_first(self, count: int) -> bytes | None:
        """`None` if they cannot be visited, or far outgrow `size`, which is what they take as JSON."""
        pickler = _StatePickler(self, protocol=5)
        pickler.fast = True  # no memo, so that equal values give equal bytes however they are shared
        try:
            if self._in_blocks + _BLOCK <= count:
                self._sink = self._blocks
                while self._in_blocks + _BLOCK <= count:
                    pickler.dump(self._messages[self._in_blocks : self._in_blocks + _BLOCK])
                    self._in_blocks += _BLOCK
                self._sink, self._done = self._blocks.copy(), self._in_blocks
            for message in self._messages[self._done : count]:
                pickler.dump(message)
        except Exception:  # encoding the messages will name the cause, if it is a fault
            return None
        self._done = count
        return self._sink.digest()

    def write(self, data: Any) -> None:
        self._spent += len(data)
        if self._spent > 8 * self.size + 65_536:
            raise OverflowError
        self._sink.update(data)


class _StatePickler(pickle.Pickler):
    """Visits an object by what decides its JSON form, never by its own idea of pickling."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        kind = type(value)
        state: object
        if objects.is_model(value):
            state = (
                vars(value),
                sorted(value.__pydantic_fields_set__),
                value.__pydantic_extra__,
                value.__pydantic_private__,
            )
        elif objects.is_pydantic(value):  # a computed field can read any attribute
            state = objects.simplify(value), getattr(value, "__dict__", None)
        elif (state := objects.simplify(value)) is NotImplemented:
            raise TypeError
        return tuple, (id(kind), kind.__qualname__, state)
