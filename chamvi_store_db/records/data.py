"""The records of what is not part of a run: pages, keys, effects, state and agent revisions."""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from typing import Any, Final, Generic, TypeVar

T = TypeVar("T")


class Missing(Enum):
    MISSING = "MISSING"

    def __repr__(self) -> str:
        return "MISSING"


MISSING: Final = Missing.MISSING
"""In a document filter: the field must be absent."""


@dataclass(frozen=True, kw_only=True, slots=True)
class AgentRevision:
    agent: str
    hash: str
    changed_at: datetime


@dataclass(frozen=True)
class Page(Generic[T]):
    """Some rows, and the number of all matches."""

    data: list[T]
    total: int


@dataclass(frozen=True, slots=True)
class IdempotencyClaim:
    created: bool
    run_id: str


@dataclass(frozen=True, slots=True)
class Effect:
    result: Any


@dataclass(frozen=True, slots=True)
class StateEntry:
    key: str
    value: Any


@dataclass(frozen=True, slots=True)
class Document:
    id: str
    doc: Any


@dataclass(frozen=True, slots=True)
class PurgeResult:
    idempotency_keys: int
    locks: int
