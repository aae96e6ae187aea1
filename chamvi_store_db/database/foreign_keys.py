"""The application's own foreign keys to a run or to what goes with it, which a purge must not run into."""

from typing import Any, Final, NamedTuple

from sqlalchemy import FromClause, Text, bindparam, column, quoted_name, select, table, text, true

from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import read
from chamvi_store_db.database.sql import ARTIFACTS, CHECKPOINTS, EFFECTS, RUNS, STEPS, Sql, found, unindexed

_TARGETS: Final = {each.name: each for each in (RUNS, STEPS, CHECKPOINTS, ARTIFACTS, EFFECTS)}
# Left out are keys that give way by themselves, and tables that this role cannot read. So are names with a
# percent sign, which would read as a parameter. If one of those stops a purge, its error is caught.
_CATALOG: Final = """
    SELECT n.nspname::text, c.relname::text, target.name,
           ARRAY(SELECT attname::text FROM unnest(k.conkey) WITH ORDINALITY AS each (number, place)
                 JOIN pg_attribute ON attrelid = k.conrelid AND attnum = number ORDER BY place),
           ARRAY(SELECT attname::text FROM unnest(k.confkey) WITH ORDINALITY AS each (number, place)
                 JOIN pg_attribute ON attrelid = k.confrelid AND attnum = number ORDER BY place)
    FROM unnest(ARRAY[{targets}]) AS target (name)
    JOIN pg_constraint k ON k.confrelid = to_regclass(concat(quote_ident(:schema) || '.', target.name))
    JOIN pg_class c ON c.oid = k.conrelid
    JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE k.contype = 'f' AND k.conparentid = 0 AND k.confdeltype IN ('a', 'r')
      AND NOT starts_with(k.conname, 'fk_chamvi_')
      AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
      AND strpos(n.nspname || c.relname || pg_get_constraintdef(k.oid), chr(37)) = 0
    ORDER BY k.oid"""


class Reference(NamedTuple):
    schema: str
    table: str
    target: str
    columns: tuple[str, ...]
    target_columns: tuple[str, ...]


def _references() -> Any:
    query = text(_CATALOG.format(targets=", ".join(f"'{name}'" for name in _TARGETS)))
    return query.bindparams(bindparam("schema", type_=Text)).columns(*map(column, Reference._fields))


_REFERENCES: Final = read(_references)


def references(executor: Executor) -> tuple[Reference, ...]:
    rows = executor.run(_REFERENCES, {"schema": executor.schema})
    return tuple(
        Reference(schema, name, target, tuple(ours), tuple(theirs))
        for schema, name, target, ours, theirs in rows
    )


def is_referred_to(run: FromClause, key: Reference) -> Sql:
    names: list[Any] = [column(quoted_name(name, quote=True)) for name in key.columns]
    theirs = table(
        quoted_name(key.table, quote=True), *names, schema=quoted_name(key.schema, quote=True)
    ).alias("theirs")
    ours = _TARGETS[key.target].alias("ours")
    same = (
        theirs.c[one] == ours.c[other] for one, other in zip(key.columns, key.target_columns, strict=True)
    )
    referred = select(true()).where(*same).correlate_except(theirs).exists()
    of_run = ours.c["id" if key.target == RUNS.name else "run_id"] == run.c.id
    return found(select(true()).where(of_run, unindexed(referred)).correlate_except(ours))
