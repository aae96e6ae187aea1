"""`chamvi-store demo`: one agent run that outlives its worker."""

import secrets
import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.schema import DropSchema


def run_demo(url: str | None, say: Callable[[str], None]) -> dict[str, Any]:
    """Tells the story through `say` and returns its facts. Call it from the main thread.

    With no `url` it starts a throwaway server. Either way it touches only a new schema, which it drops.
    """
    # Imported here, so that a worker's process loads none of this.
    from chamvi_store_db.demo.agent import connect
    from chamvi_store_db.demo.story import Story

    with ExitStack() as stack:
        # SIGTERM unwinds as Ctrl-C does, so that the schema is dropped.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, before)
        if url is None:
            from chamvi_store_db.testing.postgres import Postgres

            url = stack.enter_context(Postgres()).url()
        engine, schema = connect(url), f"chamvi_demo_{secrets.token_hex(6)}"
        stack.callback(engine.dispose)
        engine.connect().close()  # a server that cannot be reached fails here, with nothing to drop
        stack.callback(_drop, engine, schema)
        facts = Story(url, engine, schema, say).tell()
    say("")
    say(f"Dropped the schema {schema}. Nothing is left behind.")
    return facts


def _drop(engine: Engine, schema: str) -> None:
    engine.dispose()  # Ctrl-C can leave a connection in mid-statement
    with engine.begin() as connection:
        connection.execute(DropSchema(schema, cascade=True, if_exists=True))
