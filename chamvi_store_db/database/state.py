"""`state` on PostgreSQL."""

from typing import Any

from sqlalchemy import BigInteger, FromClause, Select, bindparam, delete, func, select, union_all

from chamvi_store_db import limits
from chamvi_store_db.database.base import DatabaseRepository
from chamvi_store_db.database.execution.statements import read, variants, write
from chamvi_store_db.database.sql import (
    DOCUMENTS,
    LIMIT,
    OFFSET,
    STATE,
    Sql,
    array_param,
    count,
    each,
    matches,
    param,
    readable,
    readables,
    unindexed,
    upsert,
)
from chamvi_store_db.repositories.state import Pairs, State
from chamvi_store_db.rows.document_index import Filter
from chamvi_store_db.rows.state import DocumentRow


def _set_many() -> Any:
    arrays = func.unnest(array_param(STATE.c.key, "keys"), array_param(STATE.c.value, "values"))
    entry = arrays.table_valued("key", "value").render_derived("entry")
    return upsert(STATE, source=select(param(STATE.c.agent), entry.c.key, entry.c.value))


def _entries() -> Any:
    return select(STATE.c.key, readable(STATE.c.value)).where(*matches(STATE, "agent"))


def _filter(doc: FromClause, by_value: bool, by_absence: bool) -> list[Sql]:
    where = [doc.c.fields.contains(param(doc.c.fields))] if by_value else []
    if by_absence:  # NULL, so no match, for a document that is not an object
        where.append(~doc.c.field_names.overlap(param(doc.c.field_names, "absent")))
    return where


def _by_id(doc: FromClause, *where: Sql) -> Select[Any]:
    return select(doc.c.id, doc.c.doc).where(*where).order_by(doc.c.id).limit(LIMIT)


@variants(reads=True)
def _list_documents(by_value: bool, by_absence: bool) -> Any:
    """A common value is found by walking in order, and a rare one through the GIN index.

    The planner cannot tell which it has, and the wrong guess reads the whole collection. So this walks a
    short way, and asks the index only if that did not fill the page.
    """
    here, wanted = matches(DOCUMENTS, "agent", "collection"), _filter(DOCUMENTS, by_value, by_absence)
    found: Any = _by_id(DOCUMENTS, *here, *wanted)
    if by_value:
        reach = bindparam("reach", type_=BigInteger)
        walked = select(DOCUMENTS).where(*here).order_by(DOCUMENTS.c.id).limit(reach).subquery("walked")
        near = _by_id(walked, *_filter(walked, by_value, by_absence)).cte("near")
        filled = count(near).correlate(None) == LIMIT
        found = union_all(
            select(near).where(filled), _by_id(DOCUMENTS, *map(unindexed, here), *wanted, ~filled)
        )
    page = found.subquery("page")
    return select(*readables(page)).order_by(page.c.id)


_SET = write(lambda: upsert(STATE))
_SET_MANY = write(_set_many)
_DELETE = write(lambda: delete(STATE).where(*matches(STATE, "agent", "key")))
_GET = read(lambda: select(readable(STATE.c.value)).where(*matches(STATE, "agent", "key")))
_GET_MANY = read(
    lambda: each(array_param(STATE.c.key, "keys"), lambda key: _entries().where(STATE.c.key == key))
)
_LIST = read(lambda: _entries().order_by(STATE.c.key).limit(LIMIT).offset(OFFSET))
_UPSERT_DOCUMENT = write(lambda: upsert(DOCUMENTS))
_DELETE_DOCUMENT = write(lambda: delete(DOCUMENTS).where(*matches(DOCUMENTS, "agent", "collection", "id")))


class DatabaseStateRepository(DatabaseRepository, State):
    def _set(self, agent: str, key: str, text: str) -> None:
        self._executor.run(_SET, {"agent": agent, "key": key, "value": text})

    def _set_many(self, agent: str, texts: dict[str, str]) -> None:
        keys = sorted(texts)  # two callers then lock shared keys in one order, and cannot deadlock
        self._executor.run(_SET_MANY, {"agent": agent, "keys": keys, "values": [texts[key] for key in keys]})

    def _delete(self, agent: str | None, key: str | None) -> None:
        self._executor.run(_DELETE, {"agent": agent, "key": key})

    def _get(self, agent: str | None, key: str | None) -> bytes | None:
        text: bytes | None = self._executor.value(_GET, {"agent": agent, "key": key})
        return text

    def _get_many(self, agent: str | None, keys: list[str]) -> Pairs:
        return self._executor.run(_GET_MANY, {"agent": agent, "keys": keys})

    def _list(self, agent: str | None, limit: int, offset: int) -> Pairs:
        return self._executor.run(_LIST, {"agent": agent, "limit": limit, "offset": offset})

    def _upsert_document(self, row: DocumentRow) -> None:
        self._executor.run(_UPSERT_DOCUMENT, row)

    def _delete_document(self, agent: str | None, collection: str | None, id: str | None) -> None:
        self._executor.run(_DELETE_DOCUMENT, {"agent": agent, "collection": collection, "id": id})

    def _list_documents(
        self, agent: str | None, collection: str | None, wanted: Filter | None, limit: int
    ) -> Pairs:
        fields, absent = wanted or ([], [])
        values = {
            "agent": agent,
            "collection": collection,
            "fields": fields,
            "absent": absent,
            "limit": limit,
        }
        values["reach"] = 0 if limit > limits.INT32 else min(100 + 20 * limit, 2000 + 2 * limit)
        return self._executor.run(_list_documents(bool(fields), bool(absent)), values)
