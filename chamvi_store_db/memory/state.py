"""`state` in memory."""

from chamvi_store_db.memory.base import MemoryRepository, StoredDocument, locked
from chamvi_store_db.repositories.state import Pairs, State
from chamvi_store_db.rows.document_index import Filter
from chamvi_store_db.rows.state import DocumentRow


class MemoryStateRepository(MemoryRepository, State):
    def _set(self, agent: str, key: str, text: str) -> None:
        self._set_many(agent, {key: text})

    @locked
    def _set_many(self, agent: str, texts: dict[str, str]) -> None:
        self._data.state.setdefault(agent, {}).update(texts)

    @locked
    def _delete(self, agent: str | None, key: str | None) -> None:
        self._data.state.get(agent, {}).pop(key, None)

    @locked
    def _get(self, agent: str | None, key: str | None) -> str | None:
        return self._data.state.get(agent, {}).get(key)

    @locked
    def _get_many(self, agent: str | None, keys: list[str]) -> Pairs:
        texts = self._data.state.get(agent, {})
        return [(key, texts[key]) for key in keys if key in texts]

    @locked
    def _list(self, agent: str | None, limit: int, offset: int) -> Pairs:
        return self._get_many(agent, sorted(self._data.state.get(agent, ()))[offset:][:limit])

    @locked
    def _upsert_document(self, row: DocumentRow) -> None:
        names = row["field_names"]
        document = StoredDocument(row["doc"], set(row["fields"]), None if names is None else set(names))
        self._data.documents.setdefault((row["agent"], row["collection"]), {})[row["id"]] = document

    @locked
    def _delete_document(self, agent: str | None, collection: str | None, id: str | None) -> None:
        self._data.documents.get((agent, collection), {}).pop(id, None)

    @locked
    def _list_documents(
        self, agent: str | None, collection: str | None, wanted: Filter | None, limit: int
    ) -> Pairs:
        rows = self._data.documents.get((agent, collection), {})
        ids = sorted(id for id, row in rows.items() if wanted is None or row.matches(wanted))
        return [(id, rows[id].text) for id in ids[:limit]]
