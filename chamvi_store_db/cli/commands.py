"""The commands. Each imports what only it needs, so that the others start quickly."""

from datetime import datetime, timedelta
from typing import Any

import click
import humanize

import chamvi_store_db as api
from chamvi_store_db.cli import options, views
from chamvi_store_db.cli.actions import answer, cancel, limit, retry, submit
from chamvi_store_db.cli.connection import connect, migrated, open_store, schema_state
from chamvi_store_db.cli.inspection import runs, show
from chamvi_store_db.cli.output import print_json, print_table, say, working
from chamvi_store_db.cli.views import counted
from chamvi_store_db.cli.worker import worker
from chamvi_store_db.records.runs import TERMINAL


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="chamvi-store-db")
def app() -> None:
    """Operate the PostgreSQL store for durable agent runs."""


for each in worker, runs, show, submit, retry, cancel, answer, limit:
    app.add_command(each)


@app.command()
@options.common
@click.option("--check", is_flag=True, help="Change nothing, and exit 1 if revisions are pending.")
@click.option("--sql", is_flag=True, help="Print the SQL for an empty schema. Needs no database.")
def migrate(url: str | None, schema: str | None, as_json: bool, check: bool, sql: bool) -> int:
    """Create or upgrade the store's tables."""
    if check and sql:
        raise click.UsageError("--check and --sql do not go together")
    if sql:
        from chamvi_store_db.migrations import runner

        script = runner.script(schema)
        print_json({"sql": script}) if as_json else print(script, end="")
        return 0
    engine = connect(url)
    if check:
        from chamvi_store_db.migrations import runner

        revisions = runner.pending(schema_state(engine, schema))
    else:
        with working("Migrating"):
            revisions = api.migrate_store(engine, schema=schema)
    if as_json:
        print_json({"pending" if check else "applied": revisions})
    elif not revisions:
        say("The schema is up to date.")
    elif check:
        say(f"Pending: {', '.join(revisions)}. Run `chamvi-store migrate`.")
    else:
        say(f"Applied {', '.join(revisions)}.")
    return int(check and bool(revisions))


@app.command()
@options.common
def status(url: str | None, schema: str | None, as_json: bool) -> None:
    """Show the revision, each agent's queue and the tables' sizes."""
    with working("Counting"):
        engine = migrated(url, schema)
        from chamvi_store_db.cli.status import read_status

        report = read_status(engine, schema)
    (print_json if as_json else views.print_status)(report)


@app.command()
@options.common
@click.option(
    "--finished-before",
    type=options.cutoff,
    metavar="AGE|DATE",
    help="Also delete the runs that ended before then: 30d, '2 weeks', 2026-01-31.",
)
@click.option(
    "--streams-before",
    type=options.cutoff,
    metavar="AGE|DATE",
    help="Also delete the streams, such as LangGraph threads, last written before then.",
)
@click.option("--conversations", is_flag=True, help="Also delete expired notes and old receipts.")
@click.option(
    "--keep-history", type=options.duration, metavar="AGE", help="With it, delete older chat history."
)
@click.option("--keep-items", type=int, metavar="N", help="With it, keep only each chat's newest N items.")
@click.option("--dry-run", is_flag=True, help="Give the same report and delete nothing.")
def purge(
    url: str | None,
    schema: str | None,
    as_json: bool,
    finished_before: datetime | None,
    streams_before: datetime | None,
    conversations: bool,
    keep_history: timedelta | None,
    keep_items: int | None,
    dry_run: bool,
) -> None:
    """Delete expired keys and locks, and more if asked."""
    if not conversations and (keep_history, keep_items) != (None, None):
        raise click.UsageError("--keep-history and --keep-items need --conversations")
    try:
        keep = api.ConversationLimits(retention=keep_history, max_stored_items=keep_items)
    except api.ValidationError as error:
        option = "--keep-history" if error.field == "retention" else "--keep-items"
        raise click.BadParameter(str(error), param_hint=option) from None
    store = open_store(url, schema)

    def is_settled(run_id: str) -> bool:
        run = store.runs.find_one(run_id)
        return run is None or run.status in TERMINAL

    with working("Purging keys and locks") as stage:
        expired = store.purge_expired(dry_run=dry_run)
        report: dict[str, Any] = {
            "idempotency_keys": expired.idempotency_keys,
            "locks": expired.locks,
            "runs": 0,
        }
        parts = [counted(expired.idempotency_keys, "idempotency key"), counted(expired.locks, "lock")]
        if finished_before:
            stage("Purging finished runs")
            report["runs"] = store.retention.purge_finished(finished_before, dry_run=dry_run)
            parts.append(counted(report["runs"], "finished run"))
        if streams_before:
            stage("Purging streams")
            report["streams"] = store.retention.purge_streams(streams_before, dry_run=dry_run)
            parts.append(counted(report["streams"], "stream"))
        if conversations:
            stage("Pruning conversations")
            pruned = store.conversations.prune(limits=keep, is_settled=is_settled, dry_run=dry_run)
            report["conversations"] = pruned
            parts.append(counted(pruned.items, "conversation item"))
            parts += [counted(pruned.notes, "note"), counted(pruned.receipts, "receipt")]
    if as_json:
        print_json(report)
    else:
        say(f"{'Would delete' if dry_run else 'Deleted'} {humanize.natural_list(parts)}.")


@app.command()
@options.common
def adopt(url: str | None, schema: str | None, as_json: bool) -> None:
    """Take over a database of @chamvi/store-db 0.4 or 0.5.

    This is one-way. Stop the TypeScript replicas and take a backup first.
    """
    engine = connect(url)
    from chamvi_store_db.migrations import adoption

    with working("Locking the tables") as stage:
        report = adoption.adopt(engine, schema, stage)
    if as_json:
        print_json({"adopted": report is not None, **(vars(report) if report else {})})
    elif report is None:
        say("Nothing to adopt: these tables are already this package's.")
    else:
        print_table(["TABLE", "ROWS>"], [(name, f"{count:,}") for name, count in report.rows.items()])
        orphans = counted(report.orphan_steps, "step"), counted(report.orphan_checkpoints, "checkpoint")
        say()
        say(f"Adopted. Kept {orphans[0]} and {orphans[1]} whose run is missing.")
        for definition in report.dropped_indexes:
            say(f"Not carried over: {definition}")


@app.command()
@click.option("--url", metavar="URL", help="Use this database, in a schema that is dropped afterwards.")
@options.as_json
def demo(url: str | None, as_json: bool) -> None:
    """Watch the store at work on a throwaway server."""
    from chamvi_store_db.demo import run_demo

    if as_json:
        print_json(run_demo(url, lambda line: None))
    else:
        run_demo(url, click.echo)
