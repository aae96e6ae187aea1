"""The time and the client's memory that `chamvi-store adopt` takes: python -m tests.benchmarks.adoption"""

import json
import os
import time

from chamvi_store_db.testing.postgres import Postgres
from tests.migrations import typescript
from tests.support.operators import sql, start

# Each run has four steps, a checkpoint of about 2 KB, an idempotency key, an effect and a document.
ROWS = """
    CREATE TEMP TABLE bulk AS SELECT n, md5(n::text) AS id FROM generate_series(1, {runs}) n;
    INSERT INTO chamvi_runs (id, agent, status, concurrency_key, trigger, usage, created_at, updated_at)
    SELECT bulk.id, agent, CASE WHEN n % 10 = 0 THEN 'queued' ELSE 'completed' END, 'key-' || n % 500,
           trigger, usage, created_at + n * interval '1s', updated_at
    FROM bulk, chamvi_runs r WHERE r.id = 'full';
    INSERT INTO chamvi_steps (run_id, step_index, kind, output, started_at, finished_at)
    SELECT id, i, 'llm', jsonb_build_object('text', id), now(), now() FROM bulk, generate_series(0, 3) i;
    INSERT INTO chamvi_checkpoints (run_id, step_index, messages, created_at)
    SELECT id, 3, (SELECT jsonb_agg(jsonb_build_object('role', 'user', 'content', md5(id || i)))
                   FROM generate_series(1, 32) i), now() FROM bulk;
    INSERT INTO chamvi_idempotency_keys SELECT 'scope', id, id, now() FROM bulk;
    INSERT INTO chamvi_effects SELECT id, to_jsonb(n) FROM bulk;
    INSERT INTO chamvi_docs
    SELECT 'support', 'bulk', id, jsonb_build_object('n', n, 'odd', n % 2) FROM bulk"""
HEADER = "     runs database MiB   seconds  client peak MiB"


def time_command(command, url, runs):
    """The command's report, and its line of the table."""
    sql(url, "VACUUM ANALYZE")
    sql(url, "CHECKPOINT")
    [(size,)] = sql(url, "SELECT pg_database_size(current_database())")
    began = time.perf_counter()
    process = start("chamvi_store_db", command, "--url", url, "--json", stderr=None)
    report = json.load(process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - began
    return report, f"{runs:>9,} {size / 2**20:>12.0f} {seconds:>9.1f} {usage.ru_maxrss / 2**10:>16.0f}"


def main():
    print(HEADER)
    with Postgres() as server:
        for runs in (10_000, 100_000):
            url = typescript.build(server.create_database(f"adopt_{runs}"), more_rows=ROWS.format(runs=runs))
            report, line = time_command("adopt", url, runs)
            assert report["rows"]["chamvi_docs"] > runs
            print(line, flush=True)


if __name__ == "__main__":
    main()
