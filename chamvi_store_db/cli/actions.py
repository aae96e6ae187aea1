"""The commands that start and steer runs."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from chamvi_store_db import limits
from chamvi_store_db.cli import options
from chamvi_store_db.cli.connection import open_store
from chamvi_store_db.cli.output import complain, print_json, say
from chamvi_store_db.cli.views import counted
from chamvi_store_db.errors import InvalidRunStateError, RunNotFoundError, quoted
from chamvi_store_db.records.runs import Run


@click.command()
@options.common
@click.argument("agent")
@click.argument("payload", metavar="[JSON]", default="null")
@click.option("--key", metavar="KEY", help="An idempotency key: a repeat starts nothing.")
@click.option("--concurrency-key", metavar="KEY", help="The agent's runs with this key take turns.")
@click.option("--priority", type=int, default=0, metavar="N", help="From -100 to 100. Higher goes first.")
@options.labels
def submit(url: str | None, schema: str | None, as_json: bool, agent: str, payload: str, **more: Any) -> None:
    """Queue a run of an agent, and print its id.

    JSON is the payload. With -, it is read from standard input.
    """
    value = options.json_value(payload, "the payload")
    submitted = open_store(url, schema).queue.submit(agent, value, **more)
    print_json(submitted) if as_json else say(submitted.run_id)
    if not (as_json or submitted.created):
        complain("that key has already started this run, so nothing new was queued")


@click.command()
@options.common
@click.argument("run_ids", metavar="RUN_ID...", nargs=-1, required=True)
def retry(url: str | None, schema: str | None, as_json: bool, run_ids: tuple[str]) -> int:
    """Queue failed or cancelled runs again, from their last good step."""
    return _for_each(run_ids, open_store(url, schema).queue.retry, as_json)


@click.command()
@options.common
@click.argument("run_ids", metavar="RUN_ID...", nargs=-1, required=True)
def cancel(url: str | None, schema: str | None, as_json: bool, run_ids: tuple[str]) -> int:
    """Cancel runs, and their children."""
    queue = open_store(url, schema).queue

    def cancel_one(run_id: str) -> Run:
        run = queue.cancel(run_id)
        if run.status in ("completed", "failed"):
            raise InvalidRunStateError(f"run {quoted(run_id)} has already {run.status}")
        return run

    return _for_each(run_ids, cancel_one, as_json)


def _for_each(run_ids: Iterable[str], act: Callable[[str], Run], as_json: bool) -> int:
    runs, errors = [], []
    for run_id in dict.fromkeys(run_ids):
        try:
            run = act(run_id)
        except (RunNotFoundError, InvalidRunStateError) as error:
            complain(str(error))
            errors.append({"run_id": run_id, "code": error.code, "message": str(error)})
            continue
        runs.append(run)
        if not as_json:
            say(f"Run {run.id} is {'asked to stop' if run.status == 'running' else run.status}.")
    if as_json:
        print_json({"runs": runs, "errors": errors})
    return int(bool(errors))


@click.command()
@options.common
@click.argument("run_id")
@click.argument("text", metavar="ANSWER")
@click.option("--json-answer", is_flag=True, help="Read ANSWER as JSON, or with - from standard input.")
def answer(
    url: str | None, schema: str | None, as_json: bool, run_id: str, text: str, json_answer: bool
) -> None:
    """Answer the question that a run is waiting on."""
    value = options.json_value(text, "the answer") if json_answer else text
    store = open_store(url, schema)
    run = store.runs.find_one_or_fail(run_id)
    if run.status != "waiting":
        raise InvalidRunStateError(f"run {quoted(run_id)} has no open question: it is {run.status}")
    if run.waiting is None or run.waiting.kind == "sleep":
        doing = "sleeping" if run.waiting else "waiting for other runs"
        raise InvalidRunStateError(f"run {quoted(run_id)} has no open question: it is {doing}")
    resumed = store.queue.resume(run_id, run.waiting.approval_id, value)
    print_json(resumed) if as_json else say(f"Answered: {run.waiting.title}")


@click.command()
@options.common
@click.argument("agent")
@click.argument("most", metavar="[N|none]", required=False)
def limit(url: str | None, schema: str | None, as_json: bool, agent: str, most: str | None) -> None:
    """Show or set how many runs of an agent may be at work at once.

    The limit holds for all workers together. 0 holds the agent, and none removes the limit.
    """
    wanted = None if most is None else _running(most)
    queue = open_store(url, schema).queue
    if most is not None:
        queue.set_limit(agent, wanted)
    running = queue.limits().get(agent)
    if as_json:
        print_json({"agent": agent, "limit": running})
    elif running is None:
        say(f"{agent} has no limit.")
    else:
        say(f"{agent} is limited to {counted(running, 'run')} at once.")


def _running(text: str) -> int | None:
    if text.strip().lower() == "none":
        return None
    try:
        return limits.integer(int(text), "the limit")
    except ValueError:
        raise click.UsageError(f"write the limit as a number from 0 to {limits.INT32}, or none") from None
