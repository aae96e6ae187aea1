"""Each command of `chamvi-store` as a process, on a small and on a large database."""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial

from tests.benchmarks.harness import duration, medians, new_store, table
from tests.support import bulk

SIZES = (10, 100_000)
COMMANDS = (
    "--help",
    "purge --help",
    "migrate",
    "migrate --check",
    "status",
    "runs",
    "runs --status completed --limit 1000",
    "show done-1",
    "purge",
    "purge --finished-before 1d --conversations --keep-history 30d --dry-run",
)


def measure(server):
    with ExitStack() as stack:
        urls = []
        for size in SIZES:
            _, engine = stack.enter_context(new_store(server))
            bulk.history(engine, size)
            bulk.execute(engine, "VACUUM ANALYZE")
            urls.append(engine.url.render_as_string(hide_password=False))
        for command in COMMANDS:
            line = [sys.executable, "-m", "chamvi_store_db", *command.split()]
            run = partial(subprocess.run, line, check=True, capture_output=True)
            times = medians({url: partial(run, env={"DATABASE_URL": url}) for url in urls}, rounds=3, warm=1)
            yield f"`{command}`", *map(duration, times.values())


def main(server):
    table("Commands", ("Command", *(f"{size:,} runs" for size in SIZES)), measure(server))
