"""Ways into a chat's items that cost the same however long the chat is.

Every index of the items can find a chat, and most chats are short. Told `scope_id = ...`, the planner
therefore takes any of them, and reads a long chat whole. These queries name a place in one index and read on
from there in its order, which no other index can serve. What they meet of the next chat is dropped.
"""

from typing import Any

from sqlalchemy import FromClause, Select, and_, literal, select, tuple_

from chamvi_store_db.database.sql import ITEMS, Sql, param

_SCOPE_ID, _GENERATION = param(ITEMS.c.scope_id), param(ITEMS.c.generation)
_BY_SEQ = ITEMS.c.generation, ITEMS.c.scope_id, ITEMS.c.seq


def _ours(items: FromClause, generation: Sql = _GENERATION) -> Sql:
    return and_(items.c.scope_id == _SCOPE_ID, items.c.generation == generation)


def seq_of(id: Sql, role: str | None = None) -> Sql:
    """The `seq` of the generation's item with that id, or NULL."""
    items = ITEMS.alias("by_id")
    order = items.c.scope_id, items.c.generation, items.c.id
    onward = select(*order, items.c.seq, items.c.role).where(
        tuple_(*order) >= tuple_(_SCOPE_ID, _GENERATION, id)
    )
    first = onward.order_by(*order).limit(1).correlate_except(items).subquery("first")
    found = select(first.c.seq).where(_ours(first), first.c.id == id).correlate_except(first)
    return (found if role is None else found.where(first.c.role == role)).scalar_subquery()


def newest(wanted: Sql, before: Sql, limit: Sql) -> FromClause:
    """The generation's newest `wanted` items before a `seq`."""
    backward = select(ITEMS).where(tuple_(*_BY_SEQ) < tuple_(_GENERATION, _SCOPE_ID, before))
    return _some(
        backward.order_by(*(column.desc() for column in _BY_SEQ)), _GENERATION, wanted, limit
    ).subquery("newest")


def oldest(generation: Sql, wanted: Sql, limit: Sql) -> FromClause:
    """A generation's oldest `wanted` items. The arguments may be columns of what it is joined to."""
    onward = select(ITEMS).where(tuple_(*_BY_SEQ) > tuple_(generation, _SCOPE_ID, literal(0)))
    return _some(onward.order_by(*_BY_SEQ), generation, wanted, limit).lateral("oldest")


def _some(walk: Select[Any], generation: Sql, wanted: Sql, limit: Sql) -> Select[Any]:
    """The rows of other chats and generations count towards the limit, so that it ends the walk."""
    met = walk.where(wanted | ~_ours(ITEMS, generation)).limit(limit).correlate_except(ITEMS).subquery("met")
    return select(met).where(_ours(met, generation)).correlate_except(met)
