"""The floor: bare psycopg on one held connection in autocommit, with the store's own table."""

import json
from contextlib import contextmanager

import psycopg

from tests.benchmarks.ours import sync_store

UPSERT = (
    "INSERT INTO chamvi_kv VALUES (%s, %s, %s) ON CONFLICT (agent, key) DO UPDATE SET value = excluded.value"
)
SELECT = "SELECT value FROM chamvi_kv WHERE agent = %s AND key = %s"


@contextmanager
def state(url):
    with sync_store(url), psycopg.connect(url, autocommit=True) as connection:
        yield (
            lambda value: connection.execute(UPSERT, ["support", "key", json.dumps(value)]),
            lambda: connection.execute(SELECT, ["support", "key"]).fetchone()[0],
        )
