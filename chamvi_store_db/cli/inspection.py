"""The commands that look at runs."""

from datetime import UTC, datetime
from typing import Any, Final

import click

import chamvi_store_db as api
from chamvi_store_db import limits
from chamvi_store_db.cli import options, views
from chamvi_store_db.cli.connection import open_store
from chamvi_store_db.cli.output import print_json
from chamvi_store_db.records.runs import TERMINAL, Run, RunStatus

_CHILDREN: Final = 50


@click.command()
@options.common
@click.option("--agent", metavar="NAME", help="Only this agent's runs.")
@click.option(
    "--status", type=options.statuses, multiple=True, metavar="STATUS", help="Such as queued,failed."
)
@options.labels
@click.option("--parent", metavar="RUN_ID", help="Only the runs that this one started.")
@click.option("--since", type=options.cutoff, metavar="AGE|DATE", help="Created since: 2h, 2026-01-31.")
@click.option("--limit", type=click.IntRange(0, limits.INT32), default=20, metavar="N", help="Default: 20.")
def runs(
    url: str | None, schema: str | None, as_json: bool, status: tuple[list[RunStatus]], **filters: Any
) -> None:
    """List the newest runs."""
    store = open_store(url, schema)
    wanted = [name for names in status for name in names] or None
    found = store.runs.find_after(None, status=wanted, order="desc", **filters)
    print_json(found) if as_json else views.print_runs(found, datetime.now(UTC))


@click.command()
@options.common
@click.argument("run_id")
@click.option("--follow", "-f", is_flag=True, help="Then print each new step, until the run ends.")
def show(url: str | None, schema: str | None, as_json: bool, run_id: str, follow: bool) -> None:
    """Show a run with its question, steps, children and artifacts."""
    store = open_store(url, schema)
    run = _find(store, run_id)
    if follow and as_json:
        run = store.queue.wait(run_id)
    children = store.runs.find(parent=run_id, limit=_CHILDREN)
    parts: dict[str, Any] = {
        "run": run,
        "steps": store.steps.find(run_id),
        "checkpoint": store.checkpoints.find_one(run_id),
        "artifacts": store.artifacts.find(run_id),
        "children": children.data,
        "children_total": children.total,
    }
    print_json(parts) if as_json else views.print_run(**parts, now=datetime.now(UTC))
    if follow and run.status not in TERMINAL:
        views.print_new_steps(store.steps.follow(run_id, after=len(parts["steps"])))
        views.print_ending(_find(store, run_id))


def _find(store: "api.DatabaseStore", run_id: str) -> Run:
    try:
        return store.runs.find_one_or_fail(run_id)
    except api.RunNotFoundError as error:
        raise click.ClickException(f"{error}: `chamvi-store runs` lists the newest") from None
