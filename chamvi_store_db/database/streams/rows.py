"""Rows as the parameters of a statement.

A few go as one JSON text, which each call of a batch can have, whereas arrays do not nest. Large ones go as
arrays, which the server need not parse.
"""

from collections.abc import Sequence
from itertools import starmap
from typing import Any, Literal

import msgspec
from sqlalchemy import JSON, Integer, LargeBinary, Text, bindparam, column, func, select
from sqlalchemy.dialects.postgresql import ARRAY

from chamvi_store_db.values import dump

Form = Literal["json", "arrays"]
Params = dict[str, object]


class Rows:
    """`bind` gives the parameters, and `table` reads them in a statement."""

    def __init__(self, name: str, **types: Any) -> None:
        self.name = name
        self._types = self._json_types = types
        self._object = msgspec.defstruct(name, list(types), gc=False)

    def bind(self, rows: Sequence[Sequence[Any]], form: Form) -> Params:
        if form == "json":
            return self._as_json(rows)
        return {f"{self.name}_{field}": [row[n] for row in rows] for n, field in enumerate(self._types)}

    def table(self, form: Form) -> Any:
        if form == "json":
            return self._from_json()
        arrays = (bindparam(f"{self.name}_{field}", type_=ARRAY(kind)) for field, kind in self._types.items())
        return func.unnest(*arrays).table_valued(*self._types).render_derived(self.name)

    def _as_json(self, rows: Sequence[Sequence[Any]]) -> Params:
        return {self.name: dump(list(starmap(self._object, rows)))}

    def _from_json(self) -> Any:
        objects = func.json_to_recordset(bindparam(self.name, type_=JSON))
        columns = starmap(column, self._json_types.items())
        return objects.table_valued(*columns).render_derived(self.name, with_types=True)


class Entries(Rows):
    """The data of all lies end to end beside the JSON, which says where each one's is."""

    def __init__(self, name: str) -> None:
        super().__init__(name, key=Text, tag=Text, start=Integer, size=Integer)
        self._types = {"key": Text, "data": LargeBinary, "tag": Text}
        self._data = f"{name}_data"

    def _as_json(self, rows: Sequence[Sequence[Any]]) -> Params:
        objects, parts, start = [], [], 1
        for key, data, tag in rows:
            objects.append(self._object(key, tag, start, len(data)))
            parts.append(data)
            start += len(data)
        return {self.name: dump(objects), self._data: b"".join(parts)}

    def _from_json(self) -> Any:
        entry = super()._from_json().c
        data = func.substr(bindparam(self._data, type_=LargeBinary), entry.start, entry.size)
        return select(entry.key, data.label("data"), entry.tag).lateral(self.name)
