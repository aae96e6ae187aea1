"""The stored text of values: what format 1 wrote, and what other readers see of bytes and NaN."""

import json
from math import inf, nan

import pytest
from sqlalchemy import text

from chamvi_store_db import CheckpointAppend, values
from chamvi_store_db.rows import document_index
from chamvi_store_db.testing.contract.samples import START, make_checkpoint, make_run, make_step, make_trigger
from tests.support.operators import cli

# A value, with the text and the digests that 0.1.0 gave it. The last is spaced like an adopted row.
FORMAT_1 = [
    ({"$bytes": "AA=="}, '{"$bytes":"AA=="}', "304353b2e197bf3fb21c76f41235d034"),
    (
        {"k": {"$float": "NaN"}, "$bytes": 0},
        '{"k":{"$float":"NaN"},"$bytes":0}',
        "cffb2dbcaeb1c4ecb215be4244325e948555ff4ec4dda4d1d9b347757a57d868",
    ),
    (
        {"k": '{"$bytes":0,\t"$bytes":"AA=="}'},
        '{"k":"{\\"$bytes\\":0,\\t\\"$bytes\\":\\"AA==\\"}"}',
        "f163ee26fec003c0753d124eee7532f0",
    ),
    (
        {"k": ["\ud83d\t", 1e100, {"$bytes": "AA=="}]},
        '{"k":["\\ud83d\\t",1e+100,{"$bytes":"AA=="}]}',
        "5b106dff8d9947bf8f1c281b21aa8797",
    ),
    (
        {"k": [0.0, "AA==", 1.0, -0.0, 1.5, 1180591620717411303424, "é\x00", "NaN", None]},
        '{"k":[0.0,"AA==",1.0,-0.0,1.5,1180591620717411303424,"é\\u0000","NaN",null]}',
        "79ec719e34237a1f5d7b42371745f6d6",
    ),
    (
        {"k": {"$bytes": "AA==", "$float": "a\tb"}},
        '{"k": {"$bytes": "AA==", "$float": "a\\tb"}}',
        "54f6c83485576fffee86f409a25fc443",
    ),
]
ODD = {"data": b"\xff", "cells": [nan, -inf]}
DESCRIBED = {"data": {"$bytes": "/w=="}, "cells": [{"$float": "NaN"}, {"$float": "-Infinity"}]}


@pytest.mark.parametrize(("value", "stored", "digests"), FORMAT_1)
def test_what_format_1_stored_reads_and_is_found_as_it_was(value, stored, digests):
    assert repr(values.decode(stored)) == repr(values.decode(stored.encode())) == repr(value)
    assert b"".join(document_index.index("a", "docs", stored)[0]).hex() == digests
    assert b"".join(document_index.compile_filter("a", "docs", value).fields).hex() == digests


def test_a_plain_value_is_written_as_format_1_wrote_it():
    assert all(values.encode(value, "value") == stored for value, stored, _ in FORMAT_1[:-1])


def test_a_row_that_was_indented_by_hand_reads_as_json(store, engine):
    store.state.set("a", "key", 0)
    value = FORMAT_1[1][0]
    with engine.begin() as connection:
        indented = {"value": json.dumps(value, indent="\t")}
        connection.execute(text("UPDATE chamvi_kv SET value = CAST(:value AS json)"), indented)
    assert store.state.find_one("a", "key") == value


def test_sql_sees_bytes_and_nan_as_objects(store, engine):
    store.state.set("a", "key", ODD)
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT CAST(value AS jsonb) FROM chamvi_kv")) == DESCRIBED


def test_an_append_holds_bytes_and_nan(any_store):
    any_store.runs.insert(make_run())
    any_store.checkpoints.save(make_checkpoint(messages=[ODD]))
    any_store.checkpoints.save(
        CheckpointAppend(run_id="run", step_index=1, after=1, messages=[ODD], created_at=START)
    )
    assert repr(any_store.checkpoints.find_one("run").messages) == repr([ODD, ODD])


def test_the_command_prints_bytes_and_nan_as_strict_json(store, database_url):
    store.runs.insert(make_run(trigger=make_trigger(payload=ODD), output=b"\x1b", answer=inf))
    store.steps.insert(make_step(output=ODD, error=b"\xff"))
    store.checkpoints.save(make_checkpoint(messages=[ODD]))
    shown = json.loads(cli("show", "run", "--url", database_url, "--json").stdout, parse_constant=pytest.fail)
    assert shown["run"]["trigger"]["payload"] == shown["steps"][0]["output"] == DESCRIBED
    assert shown["checkpoint"]["messages"] == [DESCRIBED]
    printed = cli("show", "run", "--url", database_url).stdout
    for part in (json.dumps(DESCRIBED, separators=(",", ":")), '{"$bytes":"Gw=="}', '{"$float":"Infinity"}'):
        assert part in printed
