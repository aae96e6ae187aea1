"""The command as a process: its exit code, and what reaches standard error."""

import logging
import re
import sys

import click

from chamvi_store_db.cli.commands import app
from chamvi_store_db.cli.output import escape
from chamvi_store_db.errors import ChamviError


class _Notices(logging.Handler):
    """Looks standard error up each time, since a spinner replaces it in order to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"chamvi-store: {record.getMessage()}", file=sys.stderr, flush=True)


def run() -> int:
    """Run the command line and return its exit code."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    notices = logging.getLogger("chamvi_store_db.migrations")
    notices.setLevel(logging.INFO)
    notices.addHandler(_Notices())
    try:
        return int(app.main(prog_name="chamvi-store", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "chamvi-store"
        return _fail(f"{error.format_message()}\nSee `{path} --help`.", 2)
    except click.Abort:
        return _fail("interrupted", 1)
    except (click.ClickException, ChamviError, OSError, RuntimeError) as error:
        return _fail(str(error), 1)
    except _database_errors() as error:
        from chamvi_store_db.explanations import explain

        return _fail(explain(error), 1)


def _database_errors() -> tuple[type[Exception], ...]:
    """Asked for only after a failure, so that help and usage errors do not load these libraries."""
    import psycopg
    from sqlalchemy.exc import SQLAlchemyError

    return SQLAlchemyError, psycopg.Error


def _fail(message: str, code: int) -> int:
    # A URL that was typed in the wrong place is quoted back by the parser.
    message = re.sub(r"(password\s*=\s*).+", r"\1***", message)  # a quoted one may hold spaces
    message = re.sub(r"(?<=://)(?!user:password@)(?=[^\s/]).*@", "***@", message)
    print("chamvi-store:", "\n".join(map(escape, message.split("\n"))), file=sys.stderr)
    return code
