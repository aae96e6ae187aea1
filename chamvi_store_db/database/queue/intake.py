"""The statements that put runs into the queue."""

from typing import Any, Final

from sqlalchemy import Select, case, false, func, null, or_, select, true, union_all

from chamvi_store_db.database.base import scope_gate
from chamvi_store_db.database.calls import numbered
from chamvi_store_db.database.execution.statements import variants, write
from chamvi_store_db.database.idempotency import claim_key
from chamvi_store_db.database.runs import key_lines
from chamvi_store_db.database.runs.table import insert_run, joining, place_in
from chamvi_store_db.database.sql import (
    KEYS,
    NOW,
    RUNS,
    Sql,
    array_param,
    constant,
    matches,
    param,
    params,
    run_exists,
    upsert,
)
from chamvi_store_db.repositories.queue.transitions import STILLBORN


def _parent_is_stopped(many: bool) -> Select[Any]:
    """The lock waits for a cancel of the parent that is under way, and holds up one that comes later."""
    parent = RUNS.alias("parent")
    stopped = or_(parent.c.status == "cancelled", parent.c.cancel_requested.is_(True)).label("stopped")
    found = select(stopped).where(parent.c.id == param(RUNS.c.parent_id))
    return found.with_for_update(read=True, key_share=True, skip_locked=many)


def _stillborn(values: dict[str, Sql]) -> dict[str, Sql]:
    is_stopped = select(_parent_is_stopped(False).cte("parent")).scalar_subquery()
    ended = {name: constant(value) for name, value in STILLBORN.items()} | {"finished_at": NOW}
    return {
        name: case((is_stopped, value), else_=values.get(name, param(RUNS.c[name])))
        for name, value in ended.items()
    }


@variants()
def enqueue(keyed: bool, bound: bool, is_child: bool, has_key: bool) -> Any:
    """No row means that the idempotency key must be looked at again. A NULL id means an unknown scope."""
    gate, values = scope_gate(bound), joining(keyed)
    values |= _stillborn(values) if is_child else {}
    unknown_scope = [select(false(), null()).where(~known) for known in gate]
    if not has_key:
        inserted = (
            insert_run(values, *gate)
            .returning(RUNS.c.id)
            .on_conflict_do_nothing(index_elements=["id"])
            .cte("inserted")
        )
        answer = select(select(inserted).exists().label("created"), param(RUNS.c.id).label("run_id")).where(
            *gate
        )
        return union_all(answer, *unknown_scope)
    stored = (
        select(RUNS.c.id, RUNS.c.attempts)
        .where(*matches(RUNS, "id"))
        .cte("stored")
        .prefix_with("MATERIALIZED")
    )
    live, won = claim_key(~select(stored).exists(), *gate)
    # If a racer stores this id meanwhile, the primary key fails the statement, and so frees the key.
    inserted = insert_run(values, select(won).exists()).returning(RUNS.c.id).cte("inserted")
    return union_all(
        select(true().label("created"), inserted.c.id.label("run_id")),
        select(false(), live.c.run_id).where(*gate),
        select(false(), stored.c.id).where(~select(live).exists(), *gate),
        *unknown_scope,
    )


@variants()
def enqueue_each(keyed: bool, bound: bool, is_child: bool, has_key: bool) -> Any:
    """For many calls. It serves the easy ones, whose id and key are new and whose parent goes on."""
    given = select(param(RUNS.c.id).label("id"), *key_lines.given_line(), numbered().c.number).subquery(
        "given"
    )
    chosen = select(given).where(*scope_gate(bound, True))
    if keyed:
        chosen = chosen.where(key_lines.is_mine(given, True))
    if is_child:
        chosen = chosen.where(~_parent_is_stopped(True).scalar_subquery())
    if has_key:
        is_new = chosen.where(~run_exists()).cte("is_new")
        source = select(*params(KEYS).values()).select_from(is_new).order_by(param(KEYS.c.digest))
        # The earliest time serves them all: a key that has expired since is left to its call alone.
        earliest = select(func.min(NOW)).select_from(numbered()).scalar_subquery()
        won = upsert(KEYS, source=source, where=KEYS.c.expires_at <= earliest).returning(KEYS.c.run_id)
        chosen = select(is_new).where(is_new.c.id.in_(select(won.cte("won"))))
    runs = chosen.order_by("number").cte("runs")
    if keyed:
        turn = func.row_number().over(
            partition_by=(runs.c.agent, runs.c.concurrency_key), order_by=runs.c.number
        )
        placed = select(runs.c.id, runs.c.number, place_in(runs, turn == 1)).order_by(runs.c.number)
        runs = placed.cte("placed")
    new = insert_run({name: runs.c[name] for name in ("id", "key_place") if name in runs.c}).returning(
        RUNS.c.id
    )
    inserted = (new if has_key else new.on_conflict_do_nothing(index_elements=["id"])).cte("inserted")
    return select(true().label("created"), runs.c.id, runs.c.number).where(runs.c.id.in_(select(inserted)))


def _given(*columns: tuple[Sql, str]) -> Any:
    arrays = func.unnest(*(array_param(column, name) for column, name in columns))
    return arrays.table_valued(*(column.name for column, _ in columns)).render_derived("given")


def _claim_keys() -> Any:
    """In the order of the digests, so that two callers cannot deadlock. A live key stays, and is locked."""
    given = _given((KEYS.c.digest, "key_digests"), (KEYS.c.key, "keys"), (KEYS.c.run_id, "key_run_ids"))
    rows = select(*(given.c.get(column.name, param(column)) for column in KEYS.c)).order_by(given.c.digest)
    claimed = upsert(KEYS, source=rows, where=KEYS.c.expires_at <= NOW)
    return select(true()).add_cte(claimed.cte("claimed"))  # or Citus loses the parameter in ON CONFLICT


CLAIM_KEYS: Final = write(_claim_keys)


@variants()
def enqueue_many(has_keys: bool) -> Any:
    """Follows `CLAIM_KEYS`. Gives each id whose key names another run, and that run."""
    columns = [
        (RUNS.c.id, "ids"),
        (RUNS.c.trigger, "triggers"),
        *([(KEYS.c.digest, "digests")] if has_keys else []),
    ]
    given = _given(*columns)
    if not has_keys:
        return insert_run({"id": given.c.id, "trigger": given.c.trigger})
    holder = select(KEYS.c.run_id).where(KEYS.c.digest == given.c.digest).scalar_subquery()
    runs = select(given.c.id, given.c.trigger, func.coalesce(holder, given.c.id).label("run_id")).cte("runs")
    inserted = insert_run({"id": runs.c.id, "trigger": runs.c.trigger}, runs.c.id == runs.c.run_id)
    return (
        select(runs.c.id, runs.c.run_id).where(runs.c.id != runs.c.run_id).add_cte(inserted.cte("inserted"))
    )
