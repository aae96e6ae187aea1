"""Validation for conversations. Nothing is trimmed or replaced, and no message repeats a value."""

import re
from typing import Final, NamedTuple

from chamvi_store_db import limits
from chamvi_store_db.errors import ValidationError, invalid
from chamvi_store_db.records.conversations import (
    ConversationIdentity,
    ConversationScope,
    NoteSource,
    RemoveNote,
    SetNote,
)

IDENTITY_FIELDS: Final = ("agent", "channel", "account", "chat", "audience")
SHORT: Final = 1024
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


def text(value: object, field: str, most_bytes: int, most: int = limits.FREE_TEXT) -> str:
    value = limits.string(value, field)
    if not 0 < len(value) <= most_bytes or len(limits.text(value, field, most).encode()) > most_bytes:
        raise invalid(field, f"must be 1 to {most_bytes:,} bytes of UTF-8")
    return value


def short(value: object, field: str) -> str:
    return text(value, field, 2048, SHORT)


def label(value: object, field: str, most: int) -> str:
    value = limits.text(value, field, most)
    if _CONTROL.search(value) or not value.replace("\ufeff", "").strip():
        raise invalid(field, "must not be blank or hold control characters")
    return value


def run_id(value: object) -> str:
    return text(value, "run_id", 4 * limits.ID, limits.ID)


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
