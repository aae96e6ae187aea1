"""What statements must know of a run's JSON values, copied out: no statement looks inside one.

Digests are stored, so their form cannot change without a migration.
"""

import hashlib
from collections.abc import Iterable
from typing import Final

from chamvi_store_db import limits
from chamvi_store_db.errors import invalid

MOST_LABELS: Final = 32


def digest(text: str) -> bytes:
    """Stands for any text, with NUL or not, in an array that an index can hold."""
    return hashlib.sha256(text.encode("utf-16-le", "surrogatepass")).digest()[:16]


def artifact_ids(given: Iterable[object]) -> list[str] | None:
    """Those that could name a stored artifact, or `None` if none could."""
    return limits.lookups(given, "artifacts", limits.ID) or None


def checked_labels(labels: object) -> dict[str, str]:
    given = limits.mapping(labels, "labels")
    if len(given) > MOST_LABELS:
        raise invalid("labels", f"must be at most {MOST_LABELS} pairs")
    return {
        limits.text(name, "labels", limits.NAME): limits.text(value, "labels", limits.NAME)
        for name, value in given.items()
    }


def label_digests(labels: object) -> list[bytes] | None:
    """A digest of each pair, or `None` if there is none."""
    pairs = limits.mapping(labels, "labels").items()
    return [digest(f"{limits.string(k, 'labels')}\0{limits.string(v, 'labels')}") for k, v in pairs] or None
