"""Options and their values, as people type them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import click
import pytimeparse2  # type: ignore[import-untyped]

from chamvi_store_db import limits
from chamvi_store_db.errors import ValidationError
from chamvi_store_db.records.runs import RunStatus


def duration(text: str) -> timedelta:
    if re.search(r"\d\s*M\b", text):  # read as minutes, "6M" would delete nearly everything
        raise ValueError("M could mean minutes or months: write min or months")
    # The parser takes a number with no unit as seconds, and "1:30" as 90 of them.
    if re.fullmatch(r"\d[^:-]*[a-z]", text := text.strip().lower().removesuffix(" ago")):
        seconds = pytimeparse2.parse(text)
        if isinstance(seconds, int | float) and seconds <= limits.LONGEST.total_seconds():
            return timedelta(seconds=seconds)
    raise ValueError("write a duration with its unit, such as 30d, 12h, '90 min' or '2 weeks'")


def cutoff(text: str) -> datetime:
    """That long ago, or an ISO date or time, in UTC unless it has an offset."""
    if re.match(r"\s*\d{4}-", text):
        with suppress(ValueError):
            moment = datetime.fromisoformat(text.strip())
            return limits.moment(moment.replace(tzinfo=moment.tzinfo or UTC), "the date")
        raise ValueError("write a date as 2026-01-31 or 2026-01-31T12:00Z")
    return datetime.now(UTC) - duration(text)


def statuses(text: str) -> list[RunStatus]:
    names = (part.strip().lower() for part in text.split(","))
    return [limits.choice(name, "a status", tuple(RunStatus)) for name in names]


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
