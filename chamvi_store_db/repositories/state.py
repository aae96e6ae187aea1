"""`store.state`: an agent's keyed values and its documents."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from chamvi_store_db import limits, values
from chamvi_store_db.errors import invalid
from chamvi_store_db.limits import Id
from chamvi_store_db.protocols import StateRepository
from chamvi_store_db.records.data import Document, StateEntry
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.rows import document_index
from chamvi_store_db.rows.state import DocumentRow, document_row

Pairs = Iterable[tuple[str, values.Text]]
"""Names with their JSON texts."""


def _agent(agent: object) -> str | None:
    return limits.lookup(agent, "agent", limits.AGENT)


class _ByText(dict[Any, Any]):
    """Its keys are text, as stored. The UUID or integer that the caller gave finds its value too."""

    def __getitem__(self, key: object) -> Any:
        return super().__getitem__(limits.spelled(key))

    def __contains__(self, key: object) -> bool:
        return super().__contains__(limits.spelled(key))

    def get(self, key: object, default: Any = None, /) -> Any:
        return super().get(limits.spelled(key), default)


class State(Repository, StateRepository):
    def set(self, agent: str, key: Id, value: Any) -> None:
        """Stores a value. `None` is one."""
        agent, key = limits.text(agent, "agent", limits.AGENT), limits.identifier(key, "key", limits.KEY)
        self._set(agent, key, values.encode(value, "value"))

    def set_many(self, agent: str, mapping: Mapping[Any, Any]) -> None:
        """Stores all the values or none."""
        agent, size = limits.text(agent, "agent", limits.AGENT), 0
        texts: dict[str, str] = {}
        for index, (key, value) in enumerate(limits.mapping(mapping, "mapping").items()):
            key = limits.identifier(key, "key", limits.KEY)
            if key in texts:
                raise invalid("mapping", "has two keys with the same text")
            texts[key] = values.encode(value, f"mapping.values()[{index}]")
            size = limits.call_size((key, texts[key]), "mapping", size)
        if texts:
            self._set_many(agent, texts)

    def delete(self, agent: str, key: Id) -> None:
        self._delete(_agent(agent), limits.lookup(key, "key", limits.KEY))

    def find_one(self, agent: str, key: Id, default: Any = None) -> Any:
        text = self._get(_agent(agent), limits.lookup(key, "key", limits.KEY))
        return default if text is None else values.decode(text)

    def find_one_or_fail(self, agent: str, key: Id) -> Any:
        return super().find_one_or_fail(agent, limits.spelling(key, "key"))

    def find_many(self, agent: str, keys: Collection[Id]) -> dict[Any, Any]:
        """The values of those keys that are stored, in the order given, from one snapshot."""
        keys = list(limits.several(keys, "keys"))
        wanted = limits.lookups(keys, "keys", limits.KEY)
        texts: dict[str, values.Text] = dict(self._get_many(_agent(agent), wanted))
        found = {key: values.decode(texts[key]) for key in wanted if key in texts}
        return found if set(map(type, keys)) <= {str} else _ByText(found)

    def find(self, agent: str, *, limit: int | None = None, offset: int = 0) -> list[StateEntry]:
        """The agent's entries, by key."""
        found = self._list(
            _agent(agent), limits.page_size(limit), limits.integer(offset, "offset", limits.INT64)
        )
        return [StateEntry(key, values.decode(text)) for key, text in found]

    def upsert_document(self, agent: str, collection: str, id: Id, doc: Any) -> None:
        """Stores any JSON value, replacing the whole document."""
        self._upsert_document(document_row(agent, collection, id, doc))

    def delete_document(self, agent: str, collection: str, id: Id) -> None:
        self._delete_document(
            _agent(agent),
            limits.lookup(collection, "collection", limits.NAME),
            limits.lookup(id, "id", limits.NAME),
        )

    def find_documents(
        self, agent: str, collection: str, *, where: Mapping[str, Any] | None = None, limit: int | None = None
    ) -> list[Document]:
        """Documents by id. `where` compares top-level fields by equality; `MISSING` asks for absence."""
        owner, name = _agent(agent), limits.lookup(collection, "collection", limits.NAME)
        wanted = document_index.compile_filter(owner or "", name or "", where)
        found = self._list_documents(owner, name, wanted, limits.page_size(limit))
        return [Document(id, values.decode(text)) for id, text in found]

    @abstractmethod
    def _set(self, agent: str, key: str, text: str) -> None: ...

    @abstractmethod
    def _set_many(self, agent: str, texts: dict[str, str]) -> None: ...

    @abstractmethod
    def _delete(self, agent: str | None, key: str | None) -> None: ...

    @abstractmethod
    def _get(self, agent: str | None, key: str | None) -> values.Text | None: ...

    @abstractmethod
    def _get_many(self, agent: str | None, keys: list[str]) -> Pairs: ...

    @abstractmethod
    def _list(self, agent: str | None, limit: int, offset: int) -> Pairs: ...

    @abstractmethod
    def _upsert_document(self, row: DocumentRow) -> None: ...

    @abstractmethod
    def _delete_document(self, agent: str | None, collection: str | None, id: str | None) -> None: ...

    @abstractmethod
    def _list_documents(
        self, agent: str | None, collection: str | None, wanted: document_index.Filter | None, limit: int
    ) -> Pairs: ...
