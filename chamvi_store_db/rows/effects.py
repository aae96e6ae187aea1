"""Effects as rows."""

from typing import TypedDict

from chamvi_store_db import limits, values


class EffectRow(TypedDict):
    key: str
    run_id: str | None
    result: str


def effect_row(key: object, result: object, run_id: object) -> EffectRow:
    return {
        "key": limits.identifier(key, "key", limits.KEY),
        "run_id": limits.optional_identifier(run_id, "run_id", limits.ID),
        "result": values.encode(result, "result"),
    }
