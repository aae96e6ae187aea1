"""Idempotency keys as rows."""

import hashlib
from datetime import datetime

from chamvi_store_db import limits
from chamvi_store_db.rows.runs import Row


def key_row(scope: object, key: object, run_id: object, now: datetime, ttl: object) -> Row:
    scope, key = limits.text(scope, "scope", limits.SCOPE), limits.text(key, "key", limits.KEY)
    return {
        "digest": hashlib.sha256(f"{scope}\0{key}".encode()).digest(),
        "scope": scope,
        "key": key,
        "run_id": limits.text(run_id, "run_id", limits.ID),
        "expires_at": limits.deadline(now, ttl, "ttl"),
    }
