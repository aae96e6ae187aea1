"""Writing to the terminal. Stored text is printed as text, never as markup or control codes."""

import dataclasses
import json
import math
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from chamvi_store_db.values import codec


def escape(text: str) -> str:
    """Control characters, direction overrides and lone surrogates as backslash escapes."""
    return "".join(char if _harmless(char) else char.encode("unicode_escape").decode() for char in text)


def _harmless(char: str) -> bool:
    return char.isprintable() or char in "\u200c\u200d" or unicodedata.category(char) == "Zs"


def say(line: str = "") -> None:
    print(escape(line), flush=True)


def complain(line: str) -> None:
    print("chamvi-store:", escape(line), file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    print(json.dumps(strict_json(document), indent=2), flush=True)


def strict_json(value: Any) -> Any:
    """Records and stored values as what every JSON parser reads, which bytes and NaN are not."""
    if isinstance(value, dict):
        return {key: strict_json(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(strict_json, value))
    if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return codec.described(value)
    if isinstance(value, datetime):
        return value.isoformat()
    if dataclasses.is_dataclass(value):
        return {field.name: strict_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A heading that ends in ">" aligns right. With only blank headings, there is no heading line.

    A terminal wraps the widest cells and cuts nothing. A pipe gets one whole line for each row.
    """
    table = Table(box=None, pad_edge=False, show_header=any(name.rstrip(">") for name in headings))
    for name in headings:
        table.add_column(name.rstrip(">"), justify="right" if name.endswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(escape(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as capture:
        console.print(table)
    print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n", flush=True)


@contextmanager
def working(description: str) -> Iterator[Callable[[str], None]]:
    """A spinner and the time so far, if standard error is a terminal. Yields a way to change its text."""
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
    if not sys.stderr.isatty():
        yield lambda text: None
        return
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(description)
        yield lambda text: progress.update(task, description=text)
