"""Timing in interleaved rounds, and the tables that report it."""

import itertools
import statistics
import time
from contextlib import contextmanager

from chamvi_store_db import create_database_store, create_store_engine, migrate_store

numbers = itertools.count()


def unique(prefix="id"):
    return f"{prefix}-{next(numbers)}"


def medians(sides, *, rounds=21, calls=1, warm=8):
    """The median seconds of one call of each side. Sides take turns, and swap places each round."""
    for side in sides.values():
        for _ in range(warm):
            side()
    times, order = {name: [] for name in sides}, list(sides)
    for _ in range(rounds):
        for name in order:
            side, start = sides[name], time.perf_counter()
            for _ in range(calls):
                side()
            times[name].append((time.perf_counter() - start) / calls)
        order.reverse()
    return {name: statistics.median(each) for name, each in times.items()}


def duration(seconds):
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def table(title, header, rows):
    """Prints Markdown, each row as soon as it is measured, and returns the rows."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|---|{'---:|' * (len(header) - 1)}", flush=True)
    done = []
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        done.append(row)
    return done


def libpq(url):
    return url.replace("+psycopg", "")


def new_database(server):
    """The loopback URL of an empty database."""
    name = unique("bench").replace("-", "_")
    server.create_database(name)
    return server.url(name, tcp=True)


@contextmanager
def new_store(server, **options):
    """A store with default settings on a database of its own, and its engine."""
    engine = create_store_engine(new_database(server))
    migrate_store(engine)
    try:
        yield create_database_store(engine, **options), engine
    finally:
        engine.dispose()
        with server.connect() as connection:
            connection.execute(f"DROP DATABASE {engine.url.database} WITH (FORCE)")


def wal_bytes(server, work):
    """The WAL that `work` writes, less the page images that depend on when the last checkpoint was."""
    work()
    with server.connect() as connection:
        (start,) = connection.execute("SELECT pg_current_wal_insert_lsn()").fetchone()
        work()
        return int(connection.execute("SELECT pg_current_wal_insert_lsn() - %s", [start]).fetchone()[0])
