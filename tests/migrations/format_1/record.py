"""Writes `rows.sql`, `readings.txt` and `orders.txt` with version 0.1.0, which is commit 91c0e27.

PYTHONPATH=<a checkout of that commit> python tests/migrations/format_1/record.py
"""

import re
from pathlib import Path

import scenario

import chamvi_store_db as api
from chamvi_store_db.testing import ManualClock
from chamvi_store_db.testing.postgres import Postgres

HERE = Path(__file__).parent
HEADER = "-- The rows that commit 91c0e27 (version 0.1.0) stored, dumped by record.py. Do not edit them.\n"


def dump(server, url):
    options = "--data-only --inserts --rows-per-insert=1000 --exclude-table=chamvi_alembic_version"
    text = server.run("pg_dump", *options.split(), url.replace("+psycopg", ""))
    statements = re.findall(r"(?ms)^(?:INSERT INTO|SELECT pg_catalog.setval).*?\);\n", text)
    return "".join(statement.replace("public.", "", 1) for statement in statements)


def main():
    with Postgres({"timezone": "UTC"}) as server:
        url, clock = server.create_database("released"), ManualClock(scenario.NOW)
        engine = api.create_store_engine(url)
        assert api.migrate_store(engine) == ["0001"], "this is not version 0.1.0"
        store = api.create_database_store(engine, clock=clock)
        scenario.fill(store)
        (HERE / "rows.sql").write_text(HEADER + dump(server, url), "utf-8")
        (HERE / "readings.txt").write_text("\n".join(scenario.readings(store)) + "\n", "ascii")
        (HERE / "orders.txt").write_text("\n".join(scenario.orders(store, clock)) + "\n", "ascii")
        engine.dispose()


if __name__ == "__main__":
    main()
