"""The statement of `runs.find` and `runs.find_after`."""

from typing import Any, Final, NamedTuple

from sqlalchemy import BigInteger, FromClause, Select, bindparam, func, select, true, tuple_, union_all
from sqlalchemy.dialects.postgresql import array

from chamvi_store_db import limits
from chamvi_store_db.database.execution.executor import Params
from chamvi_store_db.database.execution.statements import Statement, variants
from chamvi_store_db.database.runs.results import RUN_COLUMNS
from chamvi_store_db.database.sql import (
    LIMIT,
    OFFSET,
    RUNS,
    Sql,
    count,
    listed_id,
    matches,
    param,
    readables,
    time_param,
    unindexed,
    with_total,
)
from chamvi_store_db.repositories.runs import RunQuery

_REACH: Final = bindparam("reach", type_=BigInteger)
_WALK: Final = bindparam("walk", type_=BigInteger)


class _Shape(NamedTuple):
    equal: tuple[str, ...]
    statuses: tuple[str, ...]
    labels: bool
    since: bool
    before: bool
    after: bool
    descending: bool


def listing_of(query: RunQuery, *, total: bool) -> tuple[Statement[Any], Params]:
    reach = min(query.limit + query.offset, limits.INT64)
    values: dict[str, object] = {**query.equal, "limit": query.limit, "offset": query.offset, "reach": reach}
    values.update(label_digests=query.labels, since=query.since, before=query.before)
    values["walk"] = 1 if reach > limits.INT32 else min(100 + 20 * reach, 2000 + 2 * reach)
    values["after_created_at"], values["after_id"] = query.after or (None, None)
    shape = _Shape(
        tuple(query.equal),
        query.statuses,
        bool(query.labels),
        bool(query.since),
        bool(query.before),
        bool(query.after),
        query.descending,
    )
    return _listing(shape, total), values


def _ordered(source: FromClause, shape: _Shape) -> list[Sql]:
    return [each.desc() if shape.descending else each for each in (source.c.created_at, listed_id(source))]


def _filters(run: FromClause, shape: _Shape) -> list[Sql]:
    """All but the statuses and the labels. The last, most telling, column picks the index."""
    where = matches(run, *shape.equal)
    where = [*map(unindexed, where[:-1]), *where[-1:]]
    where += [run.c.created_at >= time_param("since")] if shape.since else []
    where += [run.c.created_at < time_param("before")] if shape.before else []
    if shape.after:
        here = tuple_(run.c.created_at, listed_id(run))
        last = tuple_(param(run.c.created_at, "after_created_at"), param(run.c.id, "after_id"))
        where.append(here < last if shape.descending else here > last)
    return where


def _has_labels(run: FromClause) -> Sql:
    has: Sql = run.c.label_digests.contains(param(RUNS.c.label_digests))
    return has


def _by_labels(shape: _Shape) -> list[Sql]:
    return [_has_labels(RUNS), *map(unindexed, [RUNS.c.status.in_(shape.statuses), *_filters(RUNS, shape)])]


def _by_status(shape: _Shape) -> tuple[FromClause, FromClause, Any]:
    """The statuses, and the runs of one of them in the order of the listing indexes, which lead with it."""
    status, run = (
        func.unnest(array(shape.statuses)).table_valued("name").render_derived("status"),
        RUNS.alias("run"),
    )
    query = select(run.c.created_at, run.c.id).where(run.c.status == status.c.name, *_filters(run, shape))
    return status, run, query.order_by(*_ordered(run, shape))


def _walk(shape: _Shape) -> Select[Any]:
    """Merges the first runs of each status."""
    status, run, query = _by_status(shape)
    if shape.labels:
        is_last = func.row_number().over(order_by=_ordered(run, shape), rows=(None, 0)) == _WALK
        walked = (
            query.add_columns(_has_labels(run).label("matches"), is_last.label("is_last"))
            .limit(_WALK)
            .correlate(status)
            .lateral("walked")
        )
        query = select(walked.c.created_at, walked.c.id, walked.c.is_last).where(
            walked.c.matches | walked.c.is_last
        )
    firsts = query.limit(_REACH).lateral("firsts")
    return select(firsts).join_from(status, firsts, true()).order_by(*_ordered(firsts, shape)).limit(_REACH)


def _labelled(shape: _Shape) -> Any:
    """A short walk in order finds a common label. The index is asked only if the page reaches its end."""
    near = _walk(shape).cte("near")
    fell_short = select(near).where(near.c.is_last).correlate(None).exists()
    far = select(RUNS.c.created_at, RUNS.c.id).where(*_by_labels(shape), fell_short)
    return union_all(select(near.c.created_at, near.c.id).where(~fell_short), far)


@variants(reads=True)
def _listing(shape: _Shape, total: bool) -> Any:
    found = (_labelled(shape) if shape.labels else _walk(shape)).subquery("found")
    chosen = (
        select(found.c.id).order_by(*_ordered(found, shape)).limit(LIMIT).offset(OFFSET).subquery("chosen")
    )
    wanted = (RUNS.c[column.name] for column in RUN_COLUMNS)
    whole = (
        select(*wanted).where(RUNS.c.id == chosen.c.id).limit(1).lateral("whole")
    )  # LIMIT: one lookup each
    page = select(whole).join_from(chosen, whole, true()).subquery("page")
    if not total:
        return select(*readables(page)).order_by(*_ordered(page, shape))
    status, _, query = _by_status(shape)
    every = (
        count(RUNS, *_by_labels(shape))
        if shape.labels
        else count(status.join(query.lateral("matching"), true()))
    )
    return with_total(page, every, _ordered(page, shape))
