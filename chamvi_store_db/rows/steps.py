"""Steps as rows."""

from datetime import datetime
from typing import Final, TypedDict

from chamvi_store_db import limits, values
from chamvi_store_db.records.runs import (
    Step,
    StepKind,
    Usage,
)
from chamvi_store_db.rows import json_records
from chamvi_store_db.rows.building import builder
from chamvi_store_db.rows.times import utc

_build_step: Final = builder(Step)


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
    given, made, error = row["input"], row["output"], row["error"]
    return _build_step(  # by position, which is quicker, in the order of the fields of `Step`
        row["run_id"],
        row["step_index"],
        row["kind"],
        utc(row["started_at"]),
        utc(row["finished_at"]),
        row["name"],
        given and values.decode(given),
        made and values.decode(made),
        error and values.decode(error),
        json_records.decode_optional(row["usage"], Usage),
        row["key"],
    )
