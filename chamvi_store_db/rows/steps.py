"""Steps as rows."""

from datetime import datetime
from typing import TypedDict

from chamvi_store_db import limits, values
from chamvi_store_db.records.runs import (
    Step,
    StepKind,
    Usage,
)
from chamvi_store_db.rows import json_records
from chamvi_store_db.rows.times import utc


class StepRow(TypedDict):
    run_id: str
    step_index: int
    kind: StepKind
    name: str | None
    input: values.Text | None
    output: values.Text | None
    error: values.Text | None
    started_at: datetime
    finished_at: datetime
    usage: values.Text | None
    key: str | None


def step_row(step: Step, path: str = "") -> StepRow:
    limits.instance(step, Step, path[:-1] or "step")
    return {
        "run_id": limits.identifier(step.run_id, f"{path}run_id", limits.ID),
        "step_index": limits.integer(step.index, f"{path}index"),
        "kind": limits.choice(step.kind, f"{path}kind", ("llm", "tool", "wait")),
        "name": limits.optional_text(step.name, f"{path}name", limits.NAME),
        "input": values.encode_optional(step.input, f"{path}input"),
        "output": values.encode_optional(step.output, f"{path}output"),
        "error": values.encode_optional(step.error, f"{path}error"),
        "started_at": limits.moment(step.started_at, f"{path}started_at"),
        "finished_at": limits.moment(step.finished_at, f"{path}finished_at"),
        "usage": None if step.usage is None else json_records.encode(step.usage, Usage, f"{path}usage"),
        "key": limits.optional_identifier(step.key, f"{path}key", limits.NAME),
    }


def to_step(row: StepRow) -> Step:
    return Step(
        run_id=row["run_id"],
        index=row["step_index"],
        kind=row["kind"],
        name=row["name"],
        input=values.decode_optional(row["input"]),
        output=values.decode_optional(row["output"]),
        error=values.decode_optional(row["error"]),
        started_at=utc(row["started_at"]),
        finished_at=utc(row["finished_at"]),
        usage=json_records.decode_optional(row["usage"], Usage),
        key=row["key"],
    )
