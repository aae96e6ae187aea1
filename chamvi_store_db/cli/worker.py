"""`chamvi-store worker`."""

import asyncio
import gc
import importlib
import logging
import sys
import traceback
from operator import attrgetter
from pathlib import Path
from typing import Any

import click


@click.command()
@click.argument("target", metavar="MODULE:NAME")
def worker(target: str) -> None:
    """Run a worker until SIGTERM or Ctrl-C.

    NAME is a Worker in MODULE, which may be in the current directory, as in app:worker.
    """
    found = _imported(target)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")  # unless the module has
    gc.freeze()  # walking the imported modules again and again took a quarter of a busy worker's time
    if (running := found.run()) is not None:
        asyncio.run(running)


def _imported(target: str) -> Any:
    module, _, name = target.partition(":")
    if module.endswith(".py"):  # as a shell completes it
        module = ".".join(Path(module).with_suffix("").parts)
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise click.UsageError("name the worker as MODULE:NAME, such as app:worker")
    sys.path.insert(0, str(Path.cwd()))
    try:
        found: object = importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise click.UsageError(f"there is no module {module!r}, here or among those installed") from None
        traceback.print_exc()
        raise click.ClickException(f"{module!r} raised {type(error).__name__} as it was imported") from None
    try:
        found = attrgetter(name)(found)
    except AttributeError:
        raise click.UsageError(f"the module {module!r} has no {name!r}") from None
    from chamvi_store_db.worker.base import BaseWorker  # late, so that help loads no database library

    if not isinstance(found, BaseWorker):
        raise click.UsageError(f"{name!r} must be a Worker, not {type(found).__name__}")
    return found
