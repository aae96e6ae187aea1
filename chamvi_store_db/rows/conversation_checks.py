"""Validation for conversations. Nothing is trimmed or replaced, and no message repeats a value."""

import re
from typing import Final, NamedTuple

from chamvi_store_db import limits
from chamvi_store_db.errors import ValidationError, invalid
from chamvi_store_db.records.conversations import (
    MAX_ITEM_BYTES,
    MAX_NOTE_BYTES,
    ConversationIdentity,
    ConversationScope,
    NoteSource,
    RemoveNote,
    SetNote,
)

IDENTITY_FIELDS: Final = ("agent", "channel", "account", "chat", "audience")
SHORT: Final = 1024
SHORT_BYTES: Final = 2048
"""What an index entry can hold, beside a scope."""
NOTE_KEY: Final = 128

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")
_SCOPE_ID = re.compile("[0-9a-f]{64}")


class Scope(NamedTuple):
    id: str
    generation: int


def unknown_scope() -> ValidationError:
    return invalid(
        "conversation", "names a scope that conversations.resolve() has not given, or an erased one"
    )


def _sized(value: object, field: str, least: int, most: int, *, whose: str = "") -> str:
    value = limits.string(value, field)
    if not least <= len(value) <= most or len(limits.text(value, field).encode()) > most:
        raise invalid(field, f"{whose}must be {'1 to' if least else 'at most'} {most:,} bytes of UTF-8")
    return value


def input_text(value: object, max_item_bytes: int = MAX_ITEM_BYTES) -> str:
    return _sized(value, "text", 0, max_item_bytes, whose="of a turn's input (max_item_bytes) ")


def reply_text(value: object) -> str:
    return _sized(value, "text", 1, MAX_ITEM_BYTES, whose="of a reply ")


def note_text(value: object) -> str:
    return _sized(value, "text", 1, MAX_NOTE_BYTES, whose="of a note ")


def any_id(value: object, field: str, most: int = limits.FREE_TEXT) -> str:
    """An id that is not empty. The store did not make it, so it has no short limit unless one is given."""
    if not isinstance(value, str):
        most = min(most, SHORT)  # `spelled` does not write out a huge integer
    if not (value := limits.identifier(value, field, most)):
        raise invalid(field, "must not be empty")
    return value


def short(value: object, field: str) -> str:
    return _sized(any_id(value, field, SHORT), field, 1, SHORT_BYTES)


def label(value: object, field: str, most: int) -> str:
    value = limits.identifier(value, field, most)
    if _CONTROL.search(value) or not value.replace("\ufeff", "").strip():
        raise invalid(field, "must not be blank or hold control characters")
    return value


def run_id(value: object) -> str:
    return any_id(value, "run_id", limits.ID)


def identity(value: object) -> dict[str, str]:
    limits.instance(value, ConversationIdentity, "identity")
    return {name: label(getattr(value, name), f"identity.{name}", limits.NAME) for name in IDENTITY_FIELDS}


def scope_id(value: object) -> str:
    value = limits.string(value, "scope.id")
    if not _SCOPE_ID.fullmatch(value):
        raise invalid("scope.id", "must be 64 lowercase hexadecimal digits, as conversations.resolve() gives")
    return value


def scope(value: object) -> Scope:
    value = limits.instance(value, ConversationScope, "scope")
    return Scope(scope_id(value.id), limits.integer(value.generation, "scope.generation"))


def page(limit: object, offset: object) -> tuple[int, int]:
    return limits.integer(limit, "limit", least=1), limits.integer(offset, "offset")


def operation_run(operation: object) -> str:
    """The run that an operation claims to come from. It is compared before the rest is checked."""
    if not isinstance(operation, SetNote | RemoveNote):
        raise invalid("operation", "must be a SetNote or a RemoveNote")
    return limits.instance(operation.source, NoteSource, "source").run_id
