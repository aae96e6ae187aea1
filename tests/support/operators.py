"""Helpers for the tests of migrations, adoption and the command line."""

import os
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import contextmanager
from pathlib import Path

import psycopg
from alembic.config import Config
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from sqlalchemy import NullPool

from chamvi_store_db import create_store_engine

ROOT = Path(__file__).parents[2]
LOCK = "hashtextextended('chamvi:migrations', 0)"
PASSWORD = "p@ss%word-marker"
QUOTED_PASSWORD = "p%40ss%25word-marker"


def connect(url):
    return psycopg.connect(url.replace("+psycopg", ""), autocommit=True)


def engine_for(url, **options):
    """An engine that needs no disposing."""
    return create_store_engine(url, poolclass=NullPool, **options)


def sql(url, statement, parameters=None):
    """Run SQL as the URL's role, and return its rows if it has any."""
    with connect(url) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description is not None else None


@contextmanager
def operations(url):
    """What a revision is given, in a transaction."""
    with engine_for(url).begin() as connection:
        yield Operations(MigrationContext.configure(connection))


def start(module, *arguments, env=None, **options):
    environment = {name: value for name, value in os.environ.items() if name != "DATABASE_URL"}
    return subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT} | options,
        env=environment | (env or {}),
    )


def finish(process, code=0):
    """The process's output, once it has ended with that exit code and no traceback or password."""
    out, err = process.communicate(timeout=120)
    assert process.returncode == code, out + err
    assert "Traceback" not in err
    assert "word-marker" not in out + err
    return subprocess.CompletedProcess(process.args, code, out, err)


def cli(*arguments, code=0, env=None):
    return finish(start("chamvi_store_db", *arguments, env=env), code)


def alembic(*arguments, code=0, env=None):
    return finish(start("alembic", *arguments, env=env), code)


def alembic_config(url, *arguments):
    """For `alembic.command`, which is quicker than a process. `arguments` are those of `-x`."""
    config = Config(cmd_opts=Namespace(x=arguments, quiet=True))
    config.set_main_option("script_location", "chamvi_store_db:migrations")
    config.set_main_option("sqlalchemy.url", url.replace("%", "%%"))
    return config


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def wait_for_waiters(url, count):
    """Until that many of the database's sessions wait for a lock."""
    query = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    wait_until(lambda: len(sql(url, query)) >= count)


@contextmanager
def migration_lock(url):
    """Holds the lock as the TypeScript package does: for a session."""
    with connect(url) as connection:
        connection.execute(f"SELECT pg_advisory_lock({LOCK})")
        yield


def role_url(postgres, url, *grants):
    """The `postgres://` URL, over TCP, of a new role with an awkward password. `{}` in a grant names it."""
    [(name,)] = sql(url, "SELECT current_database()")
    sql(url, f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")
    for grant in grants:
        sql(url, grant.format(name))
    return f"postgres://{name}:{QUOTED_PASSWORD}@127.0.0.1:{postgres.port}/{name}"


def tables(url, schema="public"):
    return {name for (name,) in sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema])}


def structure(url, schema="public"):
    """All that the store has in the schema, but for rights, column order and NOT VALID."""
    with connect(url) as connection:
        connection.execute("SELECT set_config('search_path', quote_ident(%s), false)", [schema])
        rows = connection.execute("""
            WITH ours AS (SELECT * FROM pg_class
                          WHERE relkind = 'r' AND relname ~ 'chamvi_' AND pg_table_is_visible(oid))
            SELECT 'table', relname::text, reloptions::text FROM ours
            UNION SELECT 'compression', relname || '.' || attname, attcompression::text
                  FROM ours JOIN pg_attribute ON attrelid = oid WHERE attcompression <> ''
            UNION SELECT 'column', relname || '.' || attname, concat_ws(' ', format_type(atttypid, atttypmod),
                         attnotnull, attcollation::regcollation, attidentity, atthasdef)
                  FROM ours JOIN pg_attribute ON attrelid = oid WHERE attnum > 0 AND NOT attisdropped
            UNION SELECT 'constraint', conname, replace(pg_get_constraintdef(c.oid), ' NOT VALID', '')
                  FROM ours JOIN pg_constraint c ON conrelid = ours.oid
            UNION SELECT 'view', relname, pg_get_viewdef(oid) FROM pg_class
                  WHERE relkind = 'v' AND relname ~ 'chamvi_' AND pg_table_is_visible(oid)
            UNION SELECT 'sequence', relname, concat_ws(' ', seqtypid::regtype, seqincrement, seqcache)
                  FROM pg_sequence JOIN pg_class ON oid = seqrelid
                  WHERE relname ~ 'chamvi_' AND pg_table_is_visible(oid)
            UNION SELECT 'index', relname, pg_get_indexdef(indexrelid, 0, true)
                  FROM ours JOIN pg_index ON indrelid = oid""")
        return set(rows)
