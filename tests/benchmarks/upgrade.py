"""The time that `chamvi-store migrate` takes on a database of version 0.1.0.

python -m tests.benchmarks.upgrade
"""

from chamvi_store_db.testing.postgres import Postgres
from tests.benchmarks.adoption import HEADER, time_command
from tests.migrations import format_1
from tests.support.operators import sql

# A tenth of the runs are queued, on 500 keys. Every other ten have a parent and an attachment.
ROWS = """
    INSERT INTO chamvi_runs (id, agent, status, concurrency_key, trigger, usage, output,
                             created_at, updated_at, finished_at, attempts, holds_key, in_backlog)
    SELECT md5(n::text), agent, CASE WHEN queued THEN 'queued' ELSE 'completed' END, 'key-' || n / 10 % 500,
           trigger, usage, CASE WHEN NOT queued THEN to_json(repeat(md5(n::text), 16)) END,
           at, at, CASE WHEN NOT queued THEN at END, 0, false, queued AND n > 40000
    FROM generate_series(1, {runs}) n
    JOIN chamvi_runs ON id = CASE n / 10 % 2 WHEN 0 THEN 'child' ELSE 'plain-a' END,
    LATERAL (SELECT n % 10 = 0 AS queued, created_at + n * interval '1s' AS at) made"""


def main():
    print(HEADER)
    with Postgres() as server:
        for runs in (10_000, 100_000):
            url = format_1.build(server.create_database(f"upgrade_{runs}"))
            sql(url, ROWS.format(runs=runs))
            report, line = time_command("migrate", url, runs)
            assert report["applied"]
            print(line, flush=True)


if __name__ == "__main__":
    main()
