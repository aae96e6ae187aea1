"""What `status`, `runs` and `show` look like. Times are in UTC."""

from datetime import datetime, timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import humanize
from rich.text import Text

from chamvi_store_db import values
from chamvi_store_db.cli.output import escape, print_table, say, strict_json
from chamvi_store_db.records.runs import Artifact, Checkpoint, Run, Step

if TYPE_CHECKING:
    from chamvi_store_db.cli.status import Status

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
            ("Expired claims", counted(status.expired_claims, "running run")),
            ("Expired keys", f"{status.expired_idempotency_keys:,}"),
            ("Expired locks", f"{status.expired_locks:,}"),
        ],
    )
    say()
    print_table(["STATUS", "RUNS>"], [(_status(name), f"{count:,}") for name, count in status.runs.items()])
    say()
    sizes = {**status.table_bytes, "total": sum(status.table_bytes.values())}
    print_table(["TABLE", "SIZE>"], [(name, humanize.naturalsize(size)) for name, size in sizes.items()])


def print_runs(runs: list[Run], now: datetime) -> None:
    def row(run: Run) -> list[str | Text]:
        took = span(run.finished_at - run.started_at) if run.started_at and run.finished_at else "-"
        return [run.id, run.agent, _status(run.status), span(now - run.created_at), took]

    if runs:
        print_table(["RUN", "AGENT", "STATUS", "AGE>", "TOOK>"], map(row, runs))
    else:
        say("No runs.")


def print_run(
    run: Run, steps: list[Step], checkpoint: Checkpoint | None, artifacts: list[Artifact], now: datetime
) -> None:
    claim, waiting, usage = run.claim, run.waiting, run.usage
    facts: dict[str, Any] = {
        "Run": run.id,
        "Agent": run.agent,
        "Status": _status(run.status) + (", cancel requested" if run.cancel_requested else ""),
        "Trigger": _preview(f"{run.trigger.trigger} on {run.trigger.channel}"),
        "Payload": _preview(run.trigger.payload),
        "Key": run.concurrency_key,
        "Created": _when(run.created_at, now),
        "Started": _when(run.started_at, now),
        "Finished": _when(run.finished_at, now),
        "Due": _when(run.available_at, now),
        "Claim": claim and f"{claim.owner}, expiry {_relative(claim.expires_at, now)}",
        "Attempts": str(run.attempts) if run.attempts else None,
        "Approval": waiting and f"{_preview(waiting.title)} ({waiting.approval_id})",
        "Answer": _preview(run.answer),
        "Tokens": f"{usage.input_tokens:,} in, {usage.output_tokens:,} out",
        "Output": _preview(run.output),
        "Error": run.error and _preview(f"{run.error.code}: {run.error.message}", 400),
        "Checkpoint": checkpoint
        and f"step {checkpoint.step_index}, {counted(len(checkpoint.messages), 'message')}",
    }
    print_table(["", ""], [(name, fact) for name, fact in facts.items() if fact is not None])
    if steps:
        say()
        _print_timeline(steps)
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


def _print_timeline(steps: list[Step]) -> None:
    start = min(step.started_at for step in steps)
    cell = max((max(step.finished_at for step in steps) - start) / _BAR, timedelta(microseconds=1))

    def row(step: Step) -> list[str | Text]:
        offset, took = step.started_at - start, step.finished_at - step.started_at
        left = min(offset // cell, _BAR - 1)
        bar = ("." * left + "#" * max(1, round(took / cell))).ljust(_BAR, ".")[:_BAR]
        name = Text(escape(step.name or "-"))
        if step.error is not None:
            name.append(escape(f" failed: {_preview(step.error, 80)}"), "red")
        return [str(step.index), step.kind, f"+{span(offset)}", span(took), bar, name]

    print_table(["STEP>", "KIND", "START>", "TOOK>", "TIMELINE", "NAME"], map(row, steps))
