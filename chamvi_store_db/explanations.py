"""A failure as a line or two that name the cause and the way out."""

import psycopg
from sqlalchemy.exc import DBAPIError

from chamvi_store_db.database.execution.driver_errors import translate

# By SQLSTATE, or by its class.
_REMEDIES = {
    "25006": "Point the URL at the primary, not at a read-only node.",
    "42501": "Use a role that has this right, or grant it.",
    "42P07": "Rename what has that name, or choose another schema. If it is the store's own, the version row"
    " is behind: see `alembic stamp`.",
    "55P03": "Another session holds a lock on the store's tables: end it, or try again later.",
    "2BP01": "Drop what depends on the store's tables first, such as views and foreign keys.",
    "22": "A stored row holds a value that cannot be converted: the server's log names it.",
    "53": "Free that resource on the server, then try again.",
    "57": "Try again once the server is ready.",
}
# The driver gives no SQLSTATE for a failure to connect, and the server's words may be translated.
_CONNECTING = "Check that the server is up, and the URL's host, port, user, password and database."


def explain(error: BaseException) -> str:
    """Never the statement, its parameters or the server's DETAIL line, which quote stored content."""
    if isinstance(error, DBAPIError) and error.orig:
        error = error.orig
    if not isinstance(error, psycopg.Error):
        return str(error)
    cause = " ".join(str(translate(error, None).__cause__).partition("\n")[0].split())
    state = error.sqlstate or ""
    remedy = _REMEDIES.get(state) or _REMEDIES.get(state[:2]) if state else _CONNECTING
    return f"{cause}\n{remedy}" if remedy else cause
