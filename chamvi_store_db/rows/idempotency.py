"""Idempotency keys as rows."""

import hashlib
from datetime import datetime
from typing import TypedDict

from chamvi_store_db import limits


class KeyRow(TypedDict):
    digest: bytes
    scope: str
    key: str
    run_id: str
    expires_at: datetime


def key_row(scope: object, key: object, run_id: object, now: datetime, ttl: object) -> KeyRow:
    scope, key = limits.identifier(scope, "scope", limits.SCOPE), limits.identifier(key, "key", limits.KEY)
    return {
        "digest": hashlib.sha256(f"{scope}\0{key}".encode()).digest(),
        "scope": scope,
        "key": key,
        "run_id": limits.identifier(run_id, "run_id", limits.ID),
        "expires_at": limits.deadline(now, ttl, "ttl"),
    }
