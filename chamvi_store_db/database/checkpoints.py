"""`checkpoints` on PostgreSQL: a head row, and a child row for the messages that each save added."""

from typing import Any, Final, NamedTuple

from sqlalchemy import CTE, delete, literal, select, update
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.base import DatabaseRole, known_scope, scope_gate
from chamvi_store_db.database.sql import (
    CHECKPOINTS,
    MESSAGES,
    array_of,
    matches,
    param,
    params,
    read,
    readable,
    readables,
    variants,
)
from chamvi_store_db.database.steps import locked_run
from chamvi_store_db.roles.checkpoints import CheckpointAccess, Checkpoints
from chamvi_store_db.rows import Row
from chamvi_store_db.transcripts import Delta, Head

_REPLACED: Final = [column.name for column in CHECKPOINTS.c if column.name not in ("run_id", "epoch")]


class SaveShape(NamedTuple):
    appends: bool
    has_messages: bool
    bound: bool


def bind_checkpoint(row: Row, delta: Delta, values: Row) -> SaveShape:
    """Adds the checkpoint to `values`, and gives its shape for `save_checkpoint`."""
    values |= row
    values["message_count"], values["size"], values["digest"] = delta.hint.head
    values["position"], _, values["base_digest"] = delta.base or (0, 0, None)
    values["messages"] = delta.messages
    return SaveShape(delta.base is not None, delta.messages != "[]", bool(row["conversation_scope_id"]))


def save_checkpoint(run: CTE, shape: SaveShape) -> tuple[CTE, list[CTE]]:
    """The write of the head, which has a row if it happened, and the writes that follow from it.

    Both gates are tested under the head's lock. A statement that waited for it cannot see the messages
    that the holder added, so a replacement may miss some. They belong to an old epoch: no reader joins
    them, and the next replacement removes them.
    """
    head, values = CHECKPOINTS.c, params(CHECKPOINTS, _REPLACED)
    not_newer = head.step_index <= values["step_index"]
    statement: Any
    if shape.appends:
        same_messages = head.digest == param(head.digest, "base_digest")
        statement = (
            update(CHECKPOINTS).where(head.run_id == run.c.id, not_newer, same_messages).values(values)
        )
    else:
        source = select(run.c.id, literal(0), *values.values())
        statement = insert(CHECKPOINTS).from_select(["run_id", "epoch", *values], source)
        replaced = {name: statement.excluded[name] for name in values} | {"epoch": head.epoch + 1}
        statement = statement.on_conflict_do_update(index_elements=["run_id"], set_=replaced, where=not_newer)
    saved = statement.returning(head.run_id, head.epoch).cte("saved")

    writes = []
    if shape.has_messages:
        source = select(saved, param(MESSAGES.c.position), param(MESSAGES.c.messages))
        writes.append(insert(MESSAGES).from_select(list(MESSAGES.c), source).cte("added"))
    if not shape.appends:
        old = (MESSAGES.c.run_id == saved.c.run_id, MESSAGES.c.epoch < saved.c.epoch)
        writes.append(delete(MESSAGES).where(*old).cte("dropped"))
    return saved, writes


@variants()
def _save(shape: SaveShape) -> Any:
    run = locked_run().where(*scope_gate(shape.bound)).cte("run")
    saved, writes = save_checkpoint(run, shape)
    result = select(select(saved.c.run_id).correlate(None).exists().label("saved"))
    return result.select_from(saved if shape.appends else run).add_cte(*writes)


def _get() -> Any:
    same_epoch = (MESSAGES.c.run_id == CHECKPOINTS.c.run_id, MESSAGES.c.epoch == CHECKPOINTS.c.epoch)
    chunks = select(readable(MESSAGES.c.messages)).where(*same_epoch).order_by(MESSAGES.c.position)
    return select(*readables(CHECKPOINTS), array_of(chunks).label("chunks")).where(
        *matches(CHECKPOINTS, "run_id")
    )


_GET = read(_get)
_HEAD = read(
    lambda: select(*(CHECKPOINTS.c[name] for name in Head._fields)).where(*matches(CHECKPOINTS, "run_id"))
)
_SCOPE = read(known_scope)


class DatabaseCheckpointAccess(DatabaseRole, CheckpointAccess):
    def _head(self, run_id: str) -> Head | None:
        row = self._db.row(_HEAD, {"run_id": run_id})
        return None if row is None else Head(**row)


class DatabaseCheckpointRepository(DatabaseCheckpointAccess, Checkpoints):
    def _knows_scope(self, scope_id: str) -> bool:
        return bool(self._db.run(_SCOPE, {"conversation_scope_id": scope_id}))

    def _write(self, row: Row, delta: Delta) -> Row | None:
        values: Row = {}
        return self._db.row(_save(bind_checkpoint(row, delta, values)), values)

    def _get(self, run_id: str | None) -> Row | None:
        return self._db.row(_GET, {"run_id": run_id})
