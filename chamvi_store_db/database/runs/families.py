"""A run's descendants of kind "child".

A child is stored under FOR KEY SHARE on its parent, which only FOR UPDATE conflicts with. So the parent's
turns go on meanwhile, and once a family is locked here, no child joins it unseen.
"""

from collections.abc import Iterable
from typing import Any, Final

from sqlalchemy import select, true

from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import variants, write
from chamvi_store_db.database.runs import key_lines
from chamvi_store_db.database.sql import IDS, RUNS, Sql, each, matches


def children_of(parent_id: Sql) -> Any:
    child = RUNS.alias("child")
    return (
        select(child.c.id, child.c.parent_id)
        .where(child.c.parent_id == parent_id, child.c.is_child)
        .correlate_except(child)
    )


@variants(reads=True)
def descendants(column: str) -> Any:
    """The id and the parent's id of each run below those that match the column."""
    roots = select(RUNS.c.id).where(*matches(RUNS, column)).offset(0).subquery("root")
    first = children_of(roots.c.id).offset(0).lateral("first")
    family = select(first).join_from(roots, first, true()).cte("family", recursive=True)
    further = children_of(family.c.id).offset(0).lateral("further")
    return select(family.union(select(further).join_from(family, further, true())))


LOCK: Final = write(
    lambda: each(IDS, lambda id: select(RUNS.c.id, RUNS.c.status).where(RUNS.c.id == id).with_for_update())
)


def _deepest_first(links: Iterable[tuple[Any, ...]]) -> list[str]:
    """A child that ends locks itself and then the parent that it wakes. This order agrees with that."""
    depth: dict[str, int] = {}
    for id, parent_id in links:  # the statement gives a parent before its children
        depth[id] = depth.get(parent_id, 0) + 1
    return sorted(depth, key=lambda id: (-depth[id], id))


def lock_family(
    executor: Executor, column: str, value: str, roots: list[str], token: int | None = None
) -> dict[str, str]:
    """Locks the roots, which match the column, and all below them. Gives their statuses by id.

    With a `token`, it locks their keys' lines first. Call it in a transaction.
    """
    statuses: dict[str, str] = {}
    tried: set[str] = set()
    links = executor.run(descendants(column), {column: value})
    while ids := [id for id in dict.fromkeys(_deepest_first(links) + roots) if id not in tried]:
        tried.update(ids)
        params = {"ids": ids, "token": token, column: value}
        statements = [*([] if token is None else [key_lines.lock("the runs'")]), LOCK, descendants(column)]
        *_, locked, links = executor.run_together(*((statement, params) for statement in statements))
        statuses.update(locked)
    return statuses
