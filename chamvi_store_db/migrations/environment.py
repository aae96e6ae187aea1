"""Connects Alembic's commands to the runner that `migrate_store` uses."""

import logging
import os
from typing import Any

from alembic.util import CommandError
from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from alembic import context
from chamvi_store_db import limits
from chamvi_store_db.engine import create_store_engine
from chamvi_store_db.errors import ChamviError
from chamvi_store_db.explanations import explain
from chamvi_store_db.migrations import VERSION_TABLE, catalog, include_name, runner
from chamvi_store_db.models import metadata


def run() -> None:
    """Carry out the command that Alembic was given."""
    if context.config.cmd_opts and not getattr(context.config.cmd_opts, "quiet", False):
        logging.basicConfig(format="%(levelname)-5s [%(name)s] %(message)s")
        for name in ("alembic.runtime.migration", "chamvi_store_db"):
            logging.getLogger(name).setLevel(logging.INFO)
    arguments = context.get_x_argument(as_dictionary=True)
    if arguments.keys() - {"url", "schema", "drop_data"}:
        raise CommandError("-x takes url=..., schema=... and drop_data=true")
    options = {
        "target_metadata": metadata,
        "version_table": VERSION_TABLE,
        "drop_data": arguments.get("drop_data", "").lower() == "true",
        # The application's tables are not ours to compare.
        "include_name": lambda name, kind, parents: kind != "table" or not include_name(name, kind, parents),
    }
    try:
        schema = limits.schema_name(arguments.get("schema"))
        if context.is_offline_mode():
            _offline(schema, options)
        else:
            _online(_url(arguments), schema, options)
    except (ChamviError, SQLAlchemyError) as error:
        raise CommandError(explain(error)) from None


def _url(arguments: dict[str, str]) -> str:
    configured = context.config.get_main_option("sqlalchemy.url")
    if url := arguments.get("url", configured or os.environ.get("DATABASE_URL")):
        return url
    raise CommandError("no database was named: set DATABASE_URL or pass -x url=postgresql://...")


def _offline(schema: str | None, options: dict[str, Any]) -> None:
    context.configure(**runner.OFFLINE, literal_binds=True, **options)
    with context.begin_transaction():
        runner.enter_offline(context.get_context(), schema)
        runner.run(context.get_context())


def _online(url: str, schema: str | None, options: dict[str, Any]) -> None:
    engine = create_store_engine(url)
    try:
        with catalog.transaction(engine) as connection:
            context.configure(connection=connection, **options)
            if _prepare(connection, schema):
                runner.run(context.get_context())
    finally:
        engine.dispose()


def _prepare(connection: Connection, schema: str | None) -> bool:
    """Take the lock if the command writes, and enter the schema. False if there is nothing to do."""
    command = context.get_context().opts["fn"].__name__
    if command == "upgrade":
        if runner.prepare_upgrade(connection, schema):
            return True
        context.script.get_revisions(context.get_revision_argument() or ())  # refuses an unknown one
        return False
    writes = command in ("downgrade", "do_stamp")
    found = (runner.lock if writes else catalog.schema_state)(connection, schema)
    runner.enter(connection, found.schema, create=writes)
    return True
