"""Connects Alembic's command line to the runner that `migrate_store` uses."""

import logging
import os

from alembic.util import CommandError
from sqlalchemy.exc import SQLAlchemyError

from alembic import context
from chamvi_store_db import limits
from chamvi_store_db.cli.explanations import explain
from chamvi_store_db.engine import create_store_engine
from chamvi_store_db.errors import ChamviError
from chamvi_store_db.migrations import VERSION_TABLE, catalog, runner
from chamvi_store_db.models import metadata

arguments = context.get_x_argument(as_dictionary=True)
options = {
    "target_metadata": metadata,
    "version_table": VERSION_TABLE,
    "drop_data": arguments.get("drop_data", "").lower() == "true",
    # The application's tables are not ours to compare.
    "include_name": lambda name, kind, parents: kind != "table" or name.startswith("chamvi_"),
}


def offline(schema: str | None) -> None:
    context.configure(**runner.OFFLINE, literal_binds=True, **options)
    with context.begin_transaction():
        runner.enter_offline(context.get_context(), schema)
        runner.run(context.get_context())


def online(url: str, schema: str | None) -> None:
    engine = create_store_engine(url)
    try:
        with catalog.transaction(engine) as connection:
            context.configure(connection=connection, **options)
            command = context.get_context().opts["fn"].__name__
            if command == "upgrade":
                if not runner.prepare_upgrade(connection, schema):
                    return
            else:
                writes = command in ("downgrade", "do_stamp")
                found = (runner.lock if writes else catalog.schema_state)(connection, schema)
                runner.enter(connection, found.schema, create=writes)
            runner.run(context.get_context())
    finally:
        engine.dispose()


if context.config.cmd_opts and not getattr(context.config.cmd_opts, "quiet", False):
    logging.basicConfig(format="%(levelname)-5s [%(name)s] %(message)s")
    for name in ("alembic.runtime.migration", "chamvi_store_db"):
        logging.getLogger(name).setLevel(logging.INFO)

try:
    if arguments.keys() - {"url", "schema", "drop_data"}:
        raise CommandError("-x takes url=..., schema=... and drop_data=true")
    schema = limits.schema_name(arguments.get("schema"))
    if context.is_offline_mode():
        offline(schema)
    elif url := arguments.get("url", os.environ.get("DATABASE_URL")):
        online(url, schema)
    else:
        raise CommandError("no database was named: set DATABASE_URL or pass -x url=postgresql://...")
except (ChamviError, SQLAlchemyError) as error:
    raise CommandError(explain(error)) from None
