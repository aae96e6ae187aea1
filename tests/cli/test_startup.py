"""What needs no database loads no database library, and the package's names are all there."""

import subprocess
import sys

import pytest

import chamvi_store_db

LIBRARIES = {"sqlalchemy", "psycopg", "alembic"}


def python(*arguments):
    root = chamvi_store_db.__path__[0] + "/.."
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env={}, cwd=root, timeout=60
    )


@pytest.mark.parametrize(
    ("line", "code"),
    [("--help", 0), ("purge --help", 0), ("nonsense", 2), ("runs --limit x", 2), ("worker 1", 2)]
    + [(command, 2) for command in ("migrate", "status", "runs", "adopt")],  # with no URL
)
def test_help_and_usage_errors_load_no_database_library(line, code):
    done = python("-X", "importtime", "-m", "chamvi_store_db", *line.split())
    imported = {each.rpartition("|")[2].strip() for each in done.stderr.splitlines()}
    assert (done.returncode, imported & {"click", *LIBRARIES}) == (code, {"click"})


def test_names_that_load_late_are_listed_and_found():
    done = python(
        "-c",
        "import chamvi_store_db as db\n"
        "assert set(db.__all__) <= set(dir(db)) and not hasattr(db, 'nonsense')\n"
        "assert db.models.metadata is db.metadata\n"
        "from chamvi_store_db import *\n"
        "assert create_database_store is db.database.create_database_store",
    )
    assert (done.returncode, done.stderr) == (0, "")
