"""Rows as the parameters of a statement. A few go as plain values, which cost less to send than arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from sqlalchemy import bindparam, func, select, union_all
from sqlalchemy.dialects.postgresql import ARRAY

MANY: Final = 5


def bind(
    values: dict[str, object], name: str, fields: Mapping[str, Any], rows: Sequence[Sequence[Any]]
) -> int:
    """Puts the rows in `values`. Gives their number, up to `MANY`, for `given`."""
    if len(rows) >= MANY:
        values.update(
            zip((f"{name}_{field}" for field in fields), map(list, zip(*rows, strict=True)), strict=True)
        )
        return MANY
    for place, row in enumerate(rows):
        for field, value in zip(fields, row, strict=True):
            values[f"{name}_{field}_{place}"] = value
    return len(rows)


def given(name: str, fields: Mapping[str, Any], count: int) -> Any:
    """What `bind` has put in the parameters, as a table. `fields` has the type of each column."""
    if count == MANY:
        arrays = (bindparam(f"{name}_{field}", type_=ARRAY(kind)) for field, kind in fields.items())
        return func.unnest(*arrays).table_valued(*fields).render_derived(name)
    rows = (
        select(
            *(bindparam(f"{name}_{field}_{place}", type_=kind).label(field) for field, kind in fields.items())
        )
        for place in range(count)
    )
    return union_all(*rows).subquery(name)
