"""The quick ways to write and build records give just what the plain ones would."""

import pickle
from dataclasses import FrozenInstanceError, astuple, replace
from datetime import UTC, datetime
from enum import IntEnum

import pytest

from chamvi_store_db import Step, Taint, TriggerParent, Usage, ValidationError
from chamvi_store_db.rows import json_records
from chamvi_store_db.rows.building import builder
from chamvi_store_db.testing.contract.samples import make_step, make_trigger

Count = IntEnum("Count", {"THREE": 3})


def test_a_built_record_is_like_any_other():
    step = make_step(name="search", key="k")
    built = builder(Step)(*astuple(step))
    assert (type(built), built, hash(built), repr(built)) == (Step, step, hash(step), repr(step))
    assert pickle.loads(pickle.dumps(built)) == step
    with pytest.raises(FrozenInstanceError):
        built.name = "other"


@pytest.mark.parametrize("count", [3, Count.THREE])
def test_usage_has_one_stored_text(count):
    stored = json_records.encode(Usage(count, 2**63 - 1), Usage, "usage")
    assert stored == '{"inputTokens":3,"outputTokens":9223372036854775807}'


@pytest.mark.parametrize("bad", [-1, 2**63, True, 1.0, "1", None])
@pytest.mark.parametrize("name", ["input_tokens", "output_tokens"])
def test_a_bad_count_is_named(name, bad):
    with pytest.raises(ValidationError, match=rf"usage\.{name} must be an integer"):
        json_records.encode(Usage(**{name: bad}), Usage, "usage")


def test_what_a_stored_record_lacks_has_its_default_and_what_it_adds_is_ignored():
    assert json_records.decode('{"inputTokens":null,"outputTokens":2,"cost":1}', Usage) == Usage(0, 2)


@pytest.mark.parametrize("year", [1, 2026, 9999])
@pytest.mark.parametrize("microsecond", [0, 1, 120_000])
def test_a_time_is_stored_as_iso_text_ending_in_z(year, microsecond):
    taint = Taint(datetime(year, 1, 2, 3, 4, 5, microsecond, UTC), "web")
    stored = json_records.encode(taint, Taint, "taint")
    assert stored == f'{{"at":"{taint.at.replace(tzinfo=None).isoformat()}Z","source":"web"}}'
    assert json_records.decode(stored, Taint) == taint


def test_a_submitted_trigger_has_the_stored_text_of_any_other():
    plain = make_trigger(trigger="submit", channel="queue", payload={"é": [1]})
    parent = TriggerParent(kind="child", run_id="p", agent="a", depth=1)
    texts = dict.fromkeys(("idempotency_key", "concurrency_key", "address", "traceparent"), 'é"')
    for trigger in plain, replace(plain, parent=parent, **texts):
        checked = {name: getattr(trigger, name) for name in ("id", "agent", "received_at", *texts)}
        quick = json_records.encode_submitted(trigger.payload, "payload", trigger.parent, **checked)
        assert quick.decode() == json_records.encode_trigger(trigger, "trigger")
