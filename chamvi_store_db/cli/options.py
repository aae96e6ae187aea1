"""Options and their values, as people type them."""

import json
import re
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import click
import pytimeparse2  # type: ignore[import-untyped]

from chamvi_store_db import limits
from chamvi_store_db.errors import ValidationError
from chamvi_store_db.records.runs import RunStatus


def duration(text: str) -> timedelta:
    # Meant as months and read as minutes or milliseconds, "6m" or "6ms" would delete nearly everything.
    text = text.strip().lower().removesuffix(" ago")
    if re.search(r"[\d.]\s*ms?(?![a-z])", text) and not re.search(r"[\d.]\s*[hs]", text):
        raise ValueError("m could mean minutes or months: write min or months")
    # The parser takes a number with no unit as seconds, and "1:30" as 90 of them.
    if re.fullmatch(r"\d[^:-]*[a-z]", text):
        seconds = pytimeparse2.parse(text)
        if isinstance(seconds, int | float) and seconds <= limits.LONGEST.total_seconds():
            return timedelta(seconds=seconds)
    raise ValueError("write a duration with its unit, such as 30d, 12h, '90 min' or '2 weeks'")


def cutoff(text: str) -> datetime:
    """That long ago, or an ISO date or time that has passed, in UTC unless it has an offset."""
    now = datetime.now(UTC)
    if not re.match(r"\s*\d{4}-", text):
        return now - duration(text)
    try:
        moment = datetime.fromisoformat(text.strip())
        moment = limits.moment(moment.replace(tzinfo=moment.tzinfo or UTC), "the date")
    except ValueError:
        raise ValueError("write a date as 2026-01-31 or 2026-01-31T12:00Z") from None
    if moment > now:
        raise ValueError(
            f"that is in the future, since it is now {now:%Y-%m-%dT%H:%MZ}:"
            " write an earlier date, or 0s for the present moment"
        )
    return moment


def statuses(text: str) -> list[RunStatus]:
    names = (part.strip().lower() for part in text.split(","))
    return [limits.choice(name, "a status", tuple(RunStatus)) for name in names]


def json_value(text: str, name: str) -> Any:
    """The text as JSON, or for "-" standard input as JSON."""
    try:
        return json.loads(sys.stdin.buffer.read() if text == "-" else text)
    except (ValueError, RecursionError) as error:
        hint = """write an object as '{"order": 7}', and a text as '"yes"'"""
        raise click.UsageError(f"{name} is not JSON ({error}): {hint}") from None


def _labels(context: click.Context, parameter: click.Parameter, pairs: tuple[str]) -> dict[str, str] | None:
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise click.BadParameter("write a label as KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise click.BadParameter(f"a run has only one value for {key!r}")
    return labels or None


def _schema(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    try:
        return limits.schema_name(name)
    except ValidationError as error:
        raise click.BadParameter(str(error)) from None


url = click.option(
    "--url", envvar="DATABASE_URL", metavar="URL", help="The database. Default: $DATABASE_URL."
)
schema = click.option("--schema", metavar="NAME", callback=_schema, help="The store's schema, if it has one.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
labels = click.option(
    "--label", "labels", multiple=True, metavar="KEY=VALUE", callback=_labels, help="It may be repeated."
)


def common(function: Callable[..., Any]) -> Callable[..., Any]:
    """The options of every command that works on a store."""
    return url(schema(as_json(function)))
