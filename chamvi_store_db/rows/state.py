"""Documents as rows."""

from typing import TypedDict

from chamvi_store_db import limits, values
from chamvi_store_db.rows import document_index


class DocumentRow(TypedDict):
    agent: str
    collection: str
    id: str
    doc: str
    fields: list[bytes]
    field_names: list[bytes] | None


def document_row(agent: object, collection: object, id: object, doc: object) -> DocumentRow:
    agent = limits.text(agent, "agent", limits.AGENT)
    collection, id = (
        limits.text(collection, "collection", limits.NAME),
        limits.identifier(id, "id", limits.NAME),
    )
    text = values.encode(doc, "doc")
    fields, names = document_index.index(agent, collection, text)
    return DocumentRow(agent=agent, collection=collection, id=id, doc=text, fields=fields, field_names=names)
