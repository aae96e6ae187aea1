"""What `status`, `runs` and `show` look like. Times are in UTC."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import humanize
from rich.text import Text

from chamvi_store_db import values
from chamvi_store_db.cli.output import escape, print_table, say, strict_json
from chamvi_store_db.records.runs import TERMINAL, Artifact, Checkpoint, Run, Step, Usage

if TYPE_CHECKING:
    from chamvi_store_db.cli.status import AgentStatus, Status

_COLOURS = {
    "running": "cyan",
    "waiting": "yellow",
    "interrupted": "yellow",
    "completed": "green",
    "failed": "red",
}
_BAR = 16
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


def span(delta: timedelta) -> str:
    """A duration that fits a column: 340ms, 4.2s, 3m 05s, 2d 04h."""
    seconds, sign = abs(delta.total_seconds()), "-" * (delta < timedelta(0))
    for (large, size), (small, part) in pairwise(_UNITS):
        if seconds >= size:
            return f"{sign}{seconds // size:.0f}{large} {seconds % size // part:02.0f}{small}"
    return f"{sign}{seconds:.1f}s" if seconds >= 1 else f"{sign}{seconds * 1000:.0f}ms"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _relative(moment: datetime, now: datetime) -> str:
    return f"{span(now - moment)} ago" if moment <= now else f"in {span(moment - now)}"


def _when(moment: datetime | None, now: datetime) -> str | None:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC ({_relative(moment, now)})" if moment else None


def _status(status: str) -> Text:
    return Text.assemble((str(status), _COLOURS.get(status, "")))


def _preview(value: Any, length: int = 130) -> str | None:
    if value is None:
        return None
    text = (
        value
        if isinstance(value, str) and value
        else values.dump(strict_json(value))[: 4 * length].decode(errors="ignore")
    )
    return text if len(text) <= length else f"{text[: length - 3]}..."


def print_status(status: "Status") -> None:
    age = status.oldest_queued_seconds
    behind = f" ({len(status.pending)} pending: run `chamvi-store migrate`)" if status.pending else ""
    print_table(
        ["", ""],
        [
            ("Revision", f"{status.revision}{behind}"),
            ("Oldest queued run", "none" if age is None else f"{span(timedelta(seconds=age))} old"),
            ("Oldest snapshot", _snapshot(status)),
            ("Expired claims", counted(status.expired_claims, "running run")),
            ("Expired keys", f"{status.expired_idempotency_keys:,}"),
            ("Expired locks", f"{status.expired_locks:,}"),
        ],
    )
    if status.agents:
        say()
        headings = ["AGENT", "DUE>", "RUNNING>", "WAITING>", "LIMIT>", "TOKENS IN, 24H>", "OUT>"]
        print_table(headings, map(_agent_row, status.agents))
    say()
    print_table(["STATUS", "RUNS>"], [(_status(name), f"{count:,}") for name, count in status.runs.items()])
    say()
    sizes = {**status.table_bytes, "total": sum(status.table_bytes.values())}
    print_table(["TABLE", "SIZE>"], [(name, humanize.naturalsize(size)) for name, size in sizes.items()])


def _snapshot(status: "Status") -> str:
    seconds, transactions = status.oldest_snapshot_seconds, status.oldest_snapshot_transactions
    if transactions is None:
        return "none"
    behind = f"{counted(transactions, 'transaction')} behind"
    return behind if seconds is None else f"{span(timedelta(seconds=seconds))} old, {behind}"


def _agent_row(row: "AgentStatus") -> list[str]:
    figures = row.due, row.running, row.waiting, row.limit, row.input_tokens, row.output_tokens
    return [row.agent, *("-" if figure is None else f"{figure:,}" for figure in figures)]


def print_runs(runs: list[Run], now: datetime, heading: str = "RUN") -> None:
    def row(run: Run) -> list[str | Text]:
        took = span(run.finished_at - run.started_at) if run.started_at and run.finished_at else "-"
        return [run.id, run.agent, _status(run.status), span(now - run.created_at), took]

    if runs:
        print_table([heading, "AGENT", "STATUS", "AGE>", "TOOK>"], map(row, runs))
    else:
        say("No runs.")


def print_run(
    run: Run,
    steps: list[Step],
    checkpoint: Checkpoint | None,
    artifacts: list[Artifact],
    children: list[Run],
    children_total: int,
    now: datetime,
) -> None:
    claim, parent = run.claim, run.trigger.parent
    facts: dict[str, Any] = {
        "Run": run.id,
        "Agent": run.agent,
        "Status": _status(run.status) + (", cancel requested" if run.cancel_requested else ""),
        "Trigger": _preview(f"{run.trigger.trigger} on {run.trigger.channel}"),
        "Payload": _preview(run.trigger.payload),
        "Key": run.concurrency_key,
        "Parent": parent and f"{parent.run_id} ({parent.agent})",
        "Labels": _preview(", ".join(map("=".join, run.labels.items())), 400) if run.labels else None,
        "Priority": str(run.priority) if run.priority else None,
        "Created": _when(run.created_at, now),
        "Started": _when(run.started_at, now),
        "Finished": _when(run.finished_at, now),
        "Due": _when(run.available_at, now),
        "Claim": claim and f"{claim.owner}, expiry {_relative(claim.expires_at, now)}",
        "Attempts": str(run.attempts) if run.attempts else None,
        "Retries": str(run.retries) if run.retries else None,
        **_wait(run),
        "Answer": _preview(run.answer),
        "Tokens": _tokens(run.usage),
        **_outcome(run),
        "Checkpoint": checkpoint
        and f"step {checkpoint.step_index}, {counted(len(checkpoint.messages), 'message')}",
    }
    _print_facts(facts)
    if steps:
        say()
        _print_timeline(steps)
    if children:
        say()
        print_runs(children, now, "CHILD")
    if more := children_total - len(children):
        say(f"And {more:,} more, which `chamvi-store runs --parent` lists.")
    if artifacts:
        say()
        print_table(
            ["ARTIFACT", "FILE", "TYPE", "SIZE>"],
            [
                (
                    item.id,
                    _preview(item.filename) or "-",
                    item.media_type[:60],
                    humanize.naturalsize(item.size),
                )
                for item in artifacts
            ],
        )


def print_new_steps(steps: Iterable[Step]) -> None:
    say()
    for step in steps:
        facts = [f"Step {step.index}", step.kind, span(step.finished_at - step.started_at)]
        say(f"{', '.join([*facts, _tokens(step.usage)] if step.usage else facts)}: {_step_name(step).plain}")


def print_ending(run: Run) -> None:
    _print_facts({"Status": _status(run.status), "Tokens": _tokens(run.usage), **_outcome(run)})


def _print_facts(facts: dict[str, Any]) -> None:
    print_table(["", ""], [(name, fact) for name, fact in facts.items() if fact is not None])


def _tokens(usage: Usage) -> str:
    return f"{usage.input_tokens:,} in, {usage.output_tokens:,} out"


def _outcome(run: Run) -> dict[str, str | None]:
    error = _preview(f"{run.error.code}: {run.error.message}", 400) if run.error else None
    return {"Output": _preview(run.output), "Error" if run.status in TERMINAL else "Last error": error}


def _wait(run: Run) -> dict[str, str | None]:
    wait = run.waiting
    if wait is None or wait.kind == "sleep":
        return {"Waits for": "its sleep to end" if wait else "other runs"} if run.status == "waiting" else {}
    choices = [
        each.id if each.label == each.id else f"{each.id} ({each.label})" for each in wait.options or ()
    ]
    return {
        "Question": _preview(wait.title, 400),
        "Details": _preview(wait.body, 400),
        "Options": _preview(", ".join(choices) or None, 400),
        "Approval": wait.approval_id,
    }


def _step_name(step: Step) -> Text:
    name, error = Text(escape(step.name or "-")), step.error
    if isinstance(error, dict) and error.keys() >= {"code", "message"}:
        error = f"{error['code']}: {error['message']}"
    if error is not None:
        name.append(escape(f" failed: {_preview(error, 80)}"), "red")
    return name


def _print_timeline(steps: list[Step]) -> None:
    start = min(step.started_at for step in steps)
    cell = max((max(step.finished_at for step in steps) - start) / _BAR, timedelta(microseconds=1))
    tokens = ["IN>", "OUT>"] if any(step.usage for step in steps) else []

    def row(step: Step) -> list[str | Text]:
        offset, took = step.started_at - start, step.finished_at - step.started_at
        left = min(offset // cell, _BAR - 1)
        bar = ("." * left + "#" * max(1, round(took / cell))).ljust(_BAR, ".")[:_BAR]
        used = (f"{step.usage.input_tokens:,}", f"{step.usage.output_tokens:,}") if step.usage else ("-", "-")
        cells = [str(step.index), step.kind, f"+{span(offset)}", span(took), *used[: len(tokens)], bar]
        return [*cells, _step_name(step)]

    print_table(["STEP>", "KIND", "START>", "TOOK>", *tokens, "TIMELINE", "NAME"], map(row, steps))
