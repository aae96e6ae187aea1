"""Locks as rows."""

from datetime import datetime
from typing import TypedDict

from chamvi_store_db import limits


class LockRow(TypedDict):
    key: str
    owner: str
    expires_at: datetime


def lock_row(key: object, owner: object, now: datetime, ttl: object) -> LockRow:
    return {
        "key": limits.identifier(key, "key", limits.KEY),
        "owner": limits.identifier(owner, "owner", limits.NAME),
        "expires_at": limits.deadline(now, ttl, "ttl"),
    }
