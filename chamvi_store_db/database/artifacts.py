"""`artifacts` on PostgreSQL.

The driver and libpq each copy what a statement sends or gets, and libpq keeps its buffer until the connection
closes. So a large artifact travels in parts.
"""

import io
import secrets
from typing import Any, Final

from sqlalchemy import Integer, Text, bindparam, delete, func, literal_column, select, true
from sqlalchemy.dialects.postgresql import aggregate_order_by, insert

from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import read, variants, write
from chamvi_store_db.database.sql import ARTIFACTS, matches, param, params, readables, row_address
from chamvi_store_db.repositories.artifacts import Artifacts
from chamvi_store_db.rows.artifacts import ArtifactRow

_AT_ONCE: Final = 32 * 2**20
"""An artifact of up to this many bytes takes one statement."""
_PIECE: Final = 2**20
_SLICE: Final = 2**18
_READ_PARTS: Final = 3
"""Few, since the server decompresses all that comes before each."""
_REPLACED: Final = ("media_type", "filename", "size", "data")
_COLUMNS = readables(ARTIFACTS, "data")
_IS_PIECE: Final = ARTIFACTS.c.id.between(param(ARTIFACTS.c.id, "first"), param(ARTIFACTS.c.id, "last"))
_NO_BYTES: Final = literal_column("''", Text)


@variants()
def _write(replaces: bool, from_pieces: bool) -> Any:
    values = params(ARTIFACTS)
    if from_pieces:
        joined = func.string_agg(ARTIFACTS.c.data, aggregate_order_by(_NO_BYTES, ARTIFACTS.c.id))
        values["data"] = select(joined).where(_IS_PIECE).correlate(None).scalar_subquery()
    statement: Any = insert(ARTIFACTS).values(values)
    if not replaces:
        return statement.on_conflict_do_nothing().returning(ARTIFACTS.c.id)
    replaced = {name: statement.excluded[name] for name in _REPLACED}
    same_run = ARTIFACTS.c.run_id == values["run_id"]
    return statement.on_conflict_do_update(index_elements=["id"], set_=replaced, where=same_run).returning(
        *_COLUMNS
    )


def _read() -> Any:
    """One of `parts` parts, as a row for each slice, with the artifact's length and version."""
    length = func.length(ARTIFACTS.c.data, type_=Integer)
    most = func.greatest(length // bindparam("parts", type_=Integer) + 1, _AT_ONCE)
    part = (
        select(
            func.substr(ARTIFACTS.c.data, bindparam("start", type_=Integer) + 1, most).label("data"),
            length.label("length"),
            func.concat(literal_column("xmin"), row_address(ARTIFACTS)).label("version"),
        )
        .where(*matches(ARTIFACTS, "id"))
        .offset(0)  # which decompresses the part once, and not for each slice
        .subquery("part")
    )
    data = part.c.data
    at = func.generate_series(0, func.length(data), _SLICE).table_valued("at").render_derived("slice").c.at
    piece = func.substr(data, at + 1, _SLICE).label("data")
    return select(at, piece, part.c.length, part.c.version).join_from(part, at.table, true())


_DROP_PIECES = write(lambda: delete(ARTIFACTS).where(_IS_PIECE))
_GET = read(lambda: select(*_COLUMNS).where(*matches(ARTIFACTS, "id")))
_LIST = read(
    lambda: (
        select(*_COLUMNS)
        .where(*matches(ARTIFACTS, "run_id"))
        .order_by(ARTIFACTS.c.created_at, ARTIFACTS.c.id)
    )
)
_READ = read(_read)


def _write_in_pieces(executor: Executor, row: ArtifactRow, replaces: bool) -> ArtifactRow | None:
    """Each piece is a row of its own until the server has joined them. No other transaction sees one."""
    data, prefix = memoryview(row["data"]), secrets.token_hex(16)
    pieces = {f"{prefix}{at:010}": data[at : at + _PIECE] for at in range(0, len(data), _PIECE)}
    for id, piece in pieces.items():
        executor.run(_write(False, False), {**row, "id": id, "data": piece})
    bounds = {"first": min(pieces), "last": max(pieces)}
    written: ArtifactRow | None = executor.row(_write(replaces, True), {**row, **bounds})
    executor.run(_DROP_PIECES, bounds)
    return written


class DatabaseArtifactRepository(DatabaseRepository, Artifacts):
    def _insert(self, row: ArtifactRow) -> bool:
        return self._store(row, replaces=False) is not None

    def _save(self, row: ArtifactRow) -> ArtifactRow | None:
        return self._store(row, replaces=True)

    def _store(self, row: ArtifactRow, *, replaces: bool) -> ArtifactRow | None:
        size = len(row["data"])
        if size <= _AT_ONCE:
            return self._executor.row(_write(replaces, False), row)
        return self._executor.transact(lambda executor: _write_in_pieces(executor, row, replaces), size=size)

    def _get(self, id: str | None) -> ArtifactRow | None:
        return self._executor.row(_GET, {"id": id})

    def _list(self, run_id: str | None) -> list[ArtifactRow]:
        return self._executor.rows(_LIST, {"run_id": run_id})

    def _read(self, id: str | None, parts: int = _READ_PARTS) -> bytes | None:
        if id is None:  # Citus cannot plan a read of `xmin` that can match no row
            return None
        data, versions = io.BytesIO(), set()  # whose `getvalue` makes no copy
        while slices := self._executor.run(_READ, {"id": id, "start": data.tell(), "parts": parts}):
            length, version = slices[0][2:]
            versions.add(version)
            if len(versions) > 1:  # it has been replaced meanwhile, which a single part cannot be
                data.close()
                return self._read(id, parts=1)
            slices.sort(reverse=True)
            while slices:
                data.write(slices.pop()[1])
            if data.tell() == length:
                return data.getvalue()
        return None
