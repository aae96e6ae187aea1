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
    input: bytes | None
    output: bytes | None
    error: bytes | None
    started_at: datetime
    finished_at: datetime
    usage: values.Text | None
    key: str | None


def step_row(step: Step) -> StepRow:
    limits.instance(step, Step, "step")
    name, given, made, error, usage, key = (
        step.name,
        step.input,
        step.output,
        step.error,
        step.usage,
        step.key,
    )
    return {
        "run_id": limits.identifier(step.run_id, "run_id", limits.ID),
        "step_index": limits.integer(step.index, "index"),
        "kind": limits.choice(step.kind, "kind", ("llm", "tool", "wait")),
        "name": None if name is None else limits.text(name, "name", limits.NAME),
        "input": None if given is None else values.encode_bytes(given, "input"),
        "output": None if made is None else values.encode_bytes(made, "output"),
        "error": None if error is None else values.encode_bytes(error, "error"),
        "started_at": limits.moment(step.started_at, "started_at"),
        "finished_at": limits.moment(step.finished_at, "finished_at"),
        "usage": None if usage is None else json_records.encode(usage, Usage, "usage"),
        "key": None if key is None else limits.identifier(key, "key", limits.NAME),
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
