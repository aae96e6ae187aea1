"""A run's columns as statements return them.

A write sends its result while it holds its locks. If its client froze, a result too large for the sockets'
buffers would keep them held. So a write leaves large values out, and they are read after it.
"""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, Final

from sqlalchemy import JSON, FromClause, LargeBinary, case, func, literal, literal_column, null, select

from chamvi_store_db.database.calls import for_each_call
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import read
from chamvi_store_db.database.sql import IDS, RUNS, Sql, each, matches, readable, readables
from chamvi_store_db.rows.runs import RunRow

RESULT_BYTES: Final = 24_000
"""What each column that can be large may add to the result of one write."""
_UNREAD: Final = (
    "label_digests parent_id is_child attachment_ids wait_artifact_ids arrival ready_at key_place"
    " claim_floor wait_id waits_left timed due_at"
)
RUN_COLUMNS: Final = readables(RUNS, *_UNREAD.split())
_LARGE: Final = [column.name for column in RUNS.c if isinstance(column.type, JSON) and column.name != "usage"]
_large_values: Final = itemgetter(*_LARGE)
_LEFT_OUT: Final = b""
RETURNED: Final = [RUNS.c[column.name] for column in RUN_COLUMNS if column.name != "option_digests"]
"""For a write's RETURNING, where Citus refuses the functions of `bounded_columns`."""
RETURNED_NAMES: Final = [column.name for column in RETURNED]


def bounded_columns(runs: FromClause, room: Sql | None = None) -> list[Sql]:
    """The `RETURNED` columns of `runs` as they are read, with each value of over `room` bytes left out."""
    most = literal(RESULT_BYTES) if room is None else room
    columns = {column.name: readable(runs.c[column.name]) for column in RETURNED}
    for name in _LARGE:
        sent = func.json_send(runs.c[name], type_=LargeBinary)
        too_large = (func.pg_column_size(runs.c[name]) > most) | (func.octet_length(sent) > most)
        columns[name] = case((too_large, literal_column("''::bytea")), else_=sent).label(name)
    text = runs.c.conversation_text
    columns[text.name] = case((func.octet_length(text) > most, null()), else_=text).label(text.name)
    return list(columns.values())


GET: Final = read(lambda: select(*RUN_COLUMNS).where(*matches(RUNS, "id")))
_GET_MANY: Final = read(lambda: each(IDS, lambda id: select(*RUN_COLUMNS).where(RUNS.c.id == id)))
_GET_EACH: Final = read(lambda: for_each_call(select(*RUN_COLUMNS).where(*matches(RUNS, "id"))))


def _left_out(row: Mapping[str, Any]) -> list[str]:
    names = [name for name in _LARGE if row[name] == _LEFT_OUT]
    has_text = row["conversation_scope_id"] is None or row["conversation_text"] is not None
    return names if has_text else [*names, "conversation_text"]


def _whole_runs(executor: Executor, ids: list[str]) -> list[Any]:
    """The callers of a batch, each of whom lacks a value of one run, also share this read."""
    if len(ids) > 1:
        return executor.rows(_GET_MANY, {"ids": ids})
    return executor.shared_rows(GET, _GET_EACH, {"id": ids[0]})


def completed(executor: Executor, rows: list[Any], written: Mapping[str, object]) -> list[RunRow]:
    """Fills in rows of `bounded_columns`, from what was `written` or by a read. Drops any run now gone."""
    lacking = {}
    for row in rows:
        if _LEFT_OUT not in _large_values(row) and row["conversation_scope_id"] is None:
            continue
        for name in _left_out(row):
            if name in written:
                row[name] = written[name]
            else:
                lacking[row["id"]] = row
    if not lacking:
        return rows
    for stored in _whole_runs(executor, list(lacking)):
        row = lacking.pop(stored["id"])
        row.update({name: stored[name] for name in _left_out(row)})
    return [row for row in rows if row["id"] not in lacking]
