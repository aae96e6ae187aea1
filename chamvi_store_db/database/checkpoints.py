"""`checkpoints` on PostgreSQL: a head row, and a child row for the messages that each save added."""

from operator import itemgetter
from typing import Any, Final, cast

from msgspec import Struct
from sqlalchemy import CTE, delete, literal, null, select, union_all, update
from sqlalchemy.dialects.postgresql import insert

from chamvi_store_db.database.base import DatabaseRepository, known_scope, scope_gate
from chamvi_store_db.database.calls import row_of
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.statements import read, variants
from chamvi_store_db.database.sql import (
    CHECKPOINTS,
    MESSAGES,
    looked_up,
    matches,
    param,
    params,
    readable,
    readables,
)
from chamvi_store_db.database.steps import locked_run
from chamvi_store_db.repositories.checkpoints import (
    Checkpoints,
    CheckpointTable,
    CheckpointWriter,
    StoredCheckpoint,
    Written,
)
from chamvi_store_db.rows.checkpoints import CheckpointRow
from chamvi_store_db.transcripts.deltas import Delta, Head

_GAP: Final = ("kept", "skipped")
_REPLACED: Final = [column.name for column in CHECKPOINTS.c if column.name not in ("run_id", "epoch", *_GAP)]


class SaveShape(Struct, frozen=True):
    appends: bool
    has_messages: bool
    bound: bool
    slides: bool
    """An append that also drops messages."""


def bind_checkpoint(row: CheckpointRow, delta: Delta, values: dict[str, object]) -> SaveShape:
    """Adds the checkpoint to `values`, and gives its shape for `save_checkpoint`."""
    head, base, dropped = delta.hint.head, delta.base, delta.dropped
    values |= row
    values["message_count"], values["size"], values["digest"] = head.message_count, head.size, head.digest
    values["messages"], values["position"] = delta.messages, base.message_count - dropped if base else 0
    if base:
        values["base_index"], values["base_digest"] = base.step_index, base.digest
        if dropped:
            values.update(
                kept=head.kept, skipped=head.skipped, base_kept=base.kept, base_skipped=base.skipped
            )
    return SaveShape(
        base is not None, delta.messages != b"[]", bool(row["conversation_scope_id"]), dropped > 0
    )


def save_checkpoint(runs: CTE, shape: SaveShape) -> tuple[CTE, list[CTE]]:
    """Those of the locked runs whose head was written, and the writes that follow from that.

    Both gates are tested under the head's lock. A statement that waited for it cannot see the messages
    that the holder added, so a replacement may miss some. They belong to an old epoch: no reader joins
    them, and the next replacement removes them.
    """
    head, values = CHECKPOINTS.c, params(CHECKPOINTS, _REPLACED)
    if shape.appends:
        base = [
            head.step_index == param(head.step_index, "base_index"),
            head.digest == param(head.digest, "base_digest"),
        ]
        if shape.slides:
            base += [head[name] == param(head[name], f"base_{name}") for name in _GAP]
            values |= params(CHECKPOINTS, list(_GAP))
        changed = update(CHECKPOINTS).where(row_of(CHECKPOINTS, runs), *base).values(values)
        saved = changed.returning(*runs.c, head.epoch, head.skipped).cte("saved")
    else:
        source = select(runs.c.id, literal(0), *values.values())
        new = insert(CHECKPOINTS).from_select(["run_id", "epoch", *values], source)
        replaced = {name: new.excluded[name] for name in (*values, *_GAP)} | {"epoch": head.epoch + 1}
        not_newer = head.step_index <= new.excluded.step_index
        heads = (
            new.on_conflict_do_update(index_elements=["run_id"], set_=replaced, where=not_newer)
            .returning(head.run_id, head.epoch, head.skipped)
            .cte("heads")
        )
        saved = select(runs, heads.c.epoch, heads.c.skipped).where(heads.c.run_id == runs.c.id).cte("saved")

    writes = []
    if shape.has_messages:
        position = saved.c.skipped + param(MESSAGES.c.position)
        source = select(saved.c.id, saved.c.epoch, position, param(MESSAGES.c.messages))
        writes.append(insert(MESSAGES).from_select(list(MESSAGES.c), source).cte("added"))
    if not shape.appends:
        old = looked_up(MESSAGES.c.run_id, saved.c.id), MESSAGES.c.epoch < saved.c.epoch, saved.c.epoch > 0
        writes.append(delete(MESSAGES).where(*old).cte("dropped"))
    return saved, writes


@variants()
def _save(shape: SaveShape) -> Any:
    run = locked_run().where(*scope_gate(shape.bound)).cte("run")
    saved, writes = save_checkpoint(run, shape)
    answer = select(select(saved).exists().label("saved"))
    return answer.select_from(saved if shape.appends else run).add_cte(*writes)


def _get() -> Any:
    """The head, then a row for each chunk, which loads faster than an array or one long text."""
    head = select(CHECKPOINTS).where(*matches(CHECKPOINTS, "run_id")).cte("head")
    same_epoch = *matches(MESSAGES, "run_id"), MESSAGES.c.epoch == select(head.c.epoch).scalar_subquery()
    chunks = select(MESSAGES.c.position, readable(MESSAGES.c.messages), *(null() for _ in head.c)).where(
        *same_epoch
    )
    return union_all(select(literal(-1).label("position"), null().label("chunk"), *readables(head)), chunks)


_GET = read(_get)
_HEAD = read(
    lambda: select(*(CHECKPOINTS.c[name] for name in Head.__struct_fields__)).where(
        *matches(CHECKPOINTS, "run_id")
    )
)
_SCOPE = read(known_scope)


class DatabaseCheckpointTable(CheckpointTable):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def get(self, run_id: str | None) -> StoredCheckpoint | None:
        found = sorted(self._executor.run(_GET, {"run_id": run_id}), key=itemgetter(0))
        if not found:
            return None
        first = dict(zip(_GET.template[1], found[0], strict=True))
        head = Head(**{name: first[name] for name in Head.__struct_fields__})
        chunks = [row[1] for row in found[1:]]
        return StoredCheckpoint(cast(CheckpointRow, first), head, chunks, first["epoch"])

    def head(self, run_id: str) -> Head | None:
        row = self._executor.row(_HEAD, {"run_id": run_id})
        return None if row is None else Head(**row)

    def knows_scope(self, scope_id: str) -> bool:
        return bool(self._executor.run(_SCOPE, {"conversation_scope_id": scope_id}))

    def write(self, row: CheckpointRow, delta: Delta) -> Written:
        values: dict[str, object] = {}
        saved = self._executor.value(_save(bind_checkpoint(row, delta, values)), values)
        return Written.REFUSED if saved is None else Written.SAVED if saved else Written.IGNORED


class DatabaseCheckpointRepository(DatabaseRepository, Checkpoints):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._table = DatabaseCheckpointTable(executor)
        self._writer = CheckpointWriter(self._table, self._hints)
