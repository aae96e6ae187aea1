"""The tables, and the pieces that statements are built from."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Final, TypeVar

from sqlalchemy import (
    JSON,
    BigInteger,
    BindParameter,
    ColumnElement,
    DateTime,
    FromClause,
    LargeBinary,
    ScalarSelect,
    Select,
    String,
    Table,
    Text,
    bindparam,
    func,
    literal,
    literal_column,
    null,
    select,
    true,
)
from sqlalchemy.dialects.postgresql import ARRAY, Insert, array, insert

from chamvi_store_db import models

R = TypeVar("R", bound=Mapping[str, Any])
Sql = ColumnElement[Any]


def _table(model: type[models.Base]) -> Table:
    return models.metadata.tables[model.__tablename__]


RUNS: Final = _table(models.RunModel)
STEPS: Final = _table(models.StepModel)
CHECKPOINTS: Final = _table(models.CheckpointModel)
MESSAGES: Final = _table(models.CheckpointMessagesModel)
KEYS: Final = _table(models.IdempotencyKeyModel)
LOCKS: Final = _table(models.LockModel)
EFFECTS: Final = _table(models.EffectModel)
STATE: Final = _table(models.StateModel)
DOCUMENTS: Final = _table(models.DocumentModel)
ARTIFACTS: Final = _table(models.ArtifactModel)
REVISIONS: Final = _table(models.AgentRevisionModel)
CHATS: Final = _table(models.ConversationModel)
ITEMS: Final = _table(models.ConversationItemModel)
NOTES: Final = _table(models.ConversationNoteModel)
KEY_LINES: Final = _table(models.KeyLineModel)
WAITS: Final = _table(models.RunWaitModel)
LIMITS: Final = _table(models.AgentLimitModel)
RECEIPTS: Final = _table(models.ConversationOperationModel)
STREAMS: Final = _table(models.StreamModel)
ENTRIES: Final = _table(models.StreamEntryModel)
STREAM_RECEIPTS: Final = _table(models.StreamReceiptModel)


def _bare(kind: Any) -> Any:
    """A type without its length, since a cast to `varchar(n)` would cut text silently."""
    return Text() if isinstance(kind, String) else kind


def param(column: Sql, name: str | None = None) -> BindParameter[Any]:
    """A parameter for a column's value, named like the column unless `name` is given."""
    return bindparam(name or column.name, type_=_bare(column.type))


def array_param(column: Sql, name: str) -> Sql:
    """A parameter for a list of a column's values."""
    return bindparam(name, type_=ARRAY(_bare(column.type)))


def time_param(name: str) -> BindParameter[datetime]:
    return bindparam(name, type_=DateTime(timezone=True))


NOW: Final = time_param("now")
IDS: Final = array_param(RUNS.c.id, "ids")
LIMIT: Final = bindparam("limit", type_=BigInteger)
OFFSET: Final = bindparam("offset", type_=BigInteger)


def params(table: Table, names: Iterable[str] | None = None) -> dict[str, Any]:
    """Parameters for those columns, or for all that have no generated value."""
    if names is None:
        names = (column.name for column in table.c if column.identity is None)
    return {name: param(table.c[name]) for name in names}


def matches(table: FromClause, *names: str) -> list[Sql]:
    return [table.c[name] == param(table.c[name]) for name in names]


def readable(column: Sql) -> Sql:
    """A column as the store reads it.

    JSON comes as bytes, out of reach of the application's loaders. Times come in UTC, because the year
    9999 overflows in a session east of Greenwich.
    """
    if isinstance(column.type, JSON):
        return func.json_send(column, type_=LargeBinary).label(column.name)
    if isinstance(column.type, DateTime):
        return func.timezone("UTC", column).label(column.name)
    return column


def readables(table: FromClause, *left_out: str) -> list[Sql]:
    return [readable(column) for column in table.c if column.name not in left_out]


def array_of(query: Select[Any]) -> Sql:
    return func.array(query.scalar_subquery(), type_=ARRAY(query.selected_columns[0].type))


def among(column: Sql, array: Sql) -> Sql:
    """With `==`, SQLAlchemy 2.0 would negate this as `!= any`, which means something else."""
    return column.bool_op("=", precedence=5)(func.any(array))


def each(array: Sql, lookup: Callable[[Sql], Select[Any]]) -> Select[Any]:
    """The row that `lookup` finds for each value. A plan for `among`, cached on a new table, may scan it."""
    given = func.unnest(array).table_valued("value").render_derived()
    row = lookup(given.c.value).limit(1).lateral()
    return select(row).join_from(given, row, true())


def looked_up(column: Sql, value: Sql) -> Sql:
    """`=` for a join that can only be one index lookup for each value: it cannot be hashed or merged."""
    return among(column, array([value]))


def unindexed(condition: Sql) -> Sql:
    """A condition that the planner cannot answer from an index, so that it stays with the one meant."""
    return condition.self_group().is_(true())


def found(query: Select[Any]) -> Sql:
    """EXISTS as one lookup for each outer row. The planner may turn a plain one into a join over a table."""
    return query.limit(1).scalar_subquery().is_not(None)


def listed_id(table: FromClause) -> Sql:
    """The id as an index that ends with it has it. See `LISTED_ID` in the models."""
    return table.c.id.collate("POSIX")


def run_exists() -> Sql:
    """It reads a column that no index has, or any index with the id in it would seem to do."""
    return found(select(RUNS.c.attempts).where(*matches(RUNS, "id")))


def row_address(table: Any) -> Sql:
    """Finds again a row that this transaction has locked. `= ANY` cannot match a key of several columns.

    Citus refuses it in the WHERE of a write, if any part of the same statement inserts.
    """
    return literal_column(f"{table.name}.ctid", Text)


def constant(value: object) -> Sql:
    return null() if value is None else literal(value)


def count(source: FromClause, *where: Sql) -> ScalarSelect[int]:
    return select(func.count()).select_from(source).where(*where).scalar_subquery()


def with_total(page: FromClause, total: Sql, order: Iterable[Any]) -> Select[Any]:
    """A page and the count of all matches, from one snapshot. An empty page gives one row of NULLs."""
    counted = select(total.label("total")).subquery("counted")
    return select(counted.c.total, *readables(page)).outerjoin_from(counted, page, true()).order_by(*order)


def split_total(rows: list[R], required: str) -> tuple[list[R], int]:
    """The page and the count in the result of `with_total`."""
    return [row for row in rows if row[required] is not None], rows[0]["total"]


def upsert(
    table: Table, replaced: Iterable[str] | None = None, source: Any = None, **conflict: Any
) -> Insert:
    """Inserts a row of parameters, or those of `source`, replacing the columns named or all but the key."""
    statement = insert(table)
    statement = (
        statement.values(params(table)) if source is None else statement.from_select(list(table.c), source)
    )
    if replaced is None:
        replaced = (column.name for column in table.c if not column.primary_key)
    return statement.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={name: statement.excluded[name] for name in replaced},
        **conflict,
    )


def insert_new(table: Table) -> Any:
    """Inserts a row of parameters and returns its key, unless that is taken."""
    return insert(table).values(params(table)).on_conflict_do_nothing().returning(*table.primary_key)
