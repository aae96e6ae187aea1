"""Databases as the TypeScript package leaves them."""

from pathlib import Path

from tests.support.operators import sql

HERE = Path(__file__).parent
# They come after the rows, some of which are orphans.
LATE_KEYS = """
    ALTER TABLE chamvi_steps ADD CONSTRAINT "FK_ec83b59c000dc26e022836e98b7"
        FOREIGN KEY (run_id) REFERENCES chamvi_runs NOT VALID;
    ALTER TABLE chamvi_checkpoints ADD CONSTRAINT "FK_4aac9035497a94deb8cdb39062e"
        FOREIGN KEY (run_id) REFERENCES chamvi_runs NOT VALID"""


def build(url, *, before="", more_rows=""):
    files = [(HERE / name).read_text("utf-8") for name in ("typescript.sql", "typescript_rows.sql")]
    sql(url, ";".join([before, *files, more_rows, LATE_KEYS]))
    return url
