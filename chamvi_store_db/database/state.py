"""`state` on PostgreSQL."""

from typing import Any

from sqlalchemy import delete, func, select

from chamvi_store_db.database.base import DatabaseRole
from chamvi_store_db.database.sql import (
    DOCUMENTS,
    LIMIT,
    OFFSET,
    STATE,
    among,
    array_param,
    matches,
    param,
    read,
    readable,
    upsert,
    variants,
    write,
)
from chamvi_store_db.documents import Filter
from chamvi_store_db.roles.state import Pairs, State
from chamvi_store_db.rows import Row


def _set_many() -> Any:
    arrays = func.unnest(array_param(STATE.c.key, "keys"), array_param(STATE.c.value, "values"))
    entry = arrays.table_valued("key", "value").render_derived("entry")
    return upsert(STATE, source=select(param(STATE.c.agent), entry.c.key, entry.c.value))


def _entries() -> Any:
    return select(STATE.c.key, readable(STATE.c.value)).where(*matches(STATE, "agent"))


@variants(reads=True)
def _list_documents(by_value: bool, by_absence: bool) -> Any:
    doc = DOCUMENTS.c
    query = select(doc.id, readable(doc.doc)).where(*matches(DOCUMENTS, "agent", "collection"))
    if by_value:
        query = query.where(doc.fields.contains(param(doc.fields)))
    if by_absence:  # NULL, so no match, for a document that is not an object
        query = query.where(~doc.field_names.overlap(param(doc.field_names, "absent")))
    return query.order_by(doc.id).limit(LIMIT)


_SET = write(lambda: upsert(STATE))
_SET_MANY = write(_set_many)
_DELETE = write(lambda: delete(STATE).where(*matches(STATE, "agent", "key")))
_GET = read(lambda: select(readable(STATE.c.value)).where(*matches(STATE, "agent", "key")))
_GET_MANY = read(lambda: _entries().where(among(STATE.c.key, array_param(STATE.c.key, "keys"))))
_LIST = read(lambda: _entries().order_by(STATE.c.key).limit(LIMIT).offset(OFFSET))
_UPSERT_DOCUMENT = write(lambda: upsert(DOCUMENTS))
_DELETE_DOCUMENT = write(lambda: delete(DOCUMENTS).where(*matches(DOCUMENTS, "agent", "collection", "id")))


class DatabaseStateRepository(DatabaseRole, State):
    def _set(self, agent: str, key: str, text: str) -> None:
        self._db.run(_SET, {"agent": agent, "key": key, "value": text})

    def _set_many(self, agent: str, texts: dict[str, str]) -> None:
        keys = sorted(texts)  # two callers then lock shared keys in one order, and cannot deadlock
        self._db.run(_SET_MANY, {"agent": agent, "keys": keys, "values": [texts[key] for key in keys]})

    def _delete(self, agent: str | None, key: str | None) -> None:
        self._db.run(_DELETE, {"agent": agent, "key": key})

    def _get(self, agent: str | None, key: str | None) -> bytes | None:
        text: bytes | None = self._db.value(_GET, {"agent": agent, "key": key})
        return text

    def _get_many(self, agent: str | None, keys: list[str]) -> Pairs:
        return self._db.run(_GET_MANY, {"agent": agent, "keys": keys})

    def _list(self, agent: str | None, limit: int, offset: int) -> Pairs:
        return self._db.run(_LIST, {"agent": agent, "limit": limit, "offset": offset})

    def _upsert_document(self, row: Row) -> None:
        self._db.run(_UPSERT_DOCUMENT, row)

    def _delete_document(self, agent: str | None, collection: str | None, id: str | None) -> None:
        self._db.run(_DELETE_DOCUMENT, {"agent": agent, "collection": collection, "id": id})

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
        return self._db.run(_list_documents(bool(fields), bool(absent)), values)
