"""A database as version 0.1.0 left it. `record.py` says how these files were made."""

from pathlib import Path

from alembic import command
from tests.support.operators import alembic_config, sql

HERE = Path(__file__).parent


def build(url, schema="public"):
    command.upgrade(alembic_config(url, f"schema={schema}"), "0001")
    rows = (HERE / "rows.sql").read_text("utf-8")
    # Runs and conversations refer to each other, so foreign keys are not checked while the rows load.
    sql(url, f'SET search_path = "{schema}"; SET session_replication_role = replica; {rows}')
    return url


def recorded(name):
    return (HERE / name).read_text("ascii").splitlines()
