"""The value codec, through the API: its properties."""

import math
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    TypeAdapter,
)

from chamvi_store_db import MISSING, ValidationError, create_database_store, create_memory_store
from chamvi_store_db.testing.contract.samples import make_checkpoint, make_run
from tests.support.strategies import SEEDED, exact_values, texts, values_and_forms


def round_trip(store, value):
    store.state.set("agent", "key", value)
    return store.state.find_one("agent", "key")


@SEEDED
@given(value=exact_values)
def test_any_json_value_with_bytes_and_nan_comes_back_exactly(any_store, value):
    assert repr(round_trip(any_store, value)) == repr(value)


@SEEDED
@given(pair=values_and_forms)
def test_any_value_comes_back_as_its_form_which_is_stored_as_itself(any_store, pair):
    value, form = pair
    assert repr(round_trip(any_store, value)) == repr(round_trip(any_store, form)) == repr(form)


def json_equal(a, b):
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(json_equal(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(json_equal, a, b))
    return (a == b or (a != a and b != b)) and isinstance(a, bool) == isinstance(b, bool)


def respelled(value):
    """A value that looks like `value`: its keys in reverse, and numbers of another type."""
    if isinstance(value, dict):
        return {key: respelled(value[key]) for key in reversed(value)}
    if isinstance(value, list):
        return list(map(respelled, value))
    if isinstance(value, float) and not math.isfinite(value):
        return -value
    return {bytes: bytearray, int: float, float: int, bool: int}.get(type(value), lambda same: same)(value)


@SEEDED
@given(key=texts, value=exact_values, other=exact_values)
def test_a_filter_matches_exactly_the_equal_values(any_store, key, value, other):
    any_store.state.upsert_document("agent", "docs", "id", {key: value})
    for wanted in (value, respelled(value), other):
        found = any_store.state.find_documents("agent", "docs", where={key: wanted})
        assert bool(found) == json_equal(value, wanted)


@SEEDED
@given(
    path=st.lists(st.integers(0, 3) | st.sampled_from(["a", "b_c"]), max_size=6),
    bad=st.sampled_from([MISSING, 1j, object()]),
)
def test_a_refusal_names_the_path_of_the_bad_part(path, bad):
    value = bad
    for part in reversed(path):
        value = [None] * part + [value] if isinstance(part, int) else {"fine": [], part: value}
    with pytest.raises(ValidationError) as caught:
        create_memory_store().runs.insert(make_run(output=value))
    expected = "output" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    assert str(caught.value).startswith(f"{expected} ")


@SEEDED
@given(span=st.timedeltas(timedelta(days=-9999), timedelta(days=9999)))
def test_a_timedelta_is_stored_as_iso_8601(span):
    stored = round_trip(create_memory_store(), span)
    assert stored.lstrip("-").startswith("P")
    assert TypeAdapter(timedelta).validate_python(stored) == span


edits = st.tuples(
    st.integers(0, 1),  # which store saves
    st.sampled_from([slice(99, 99)] * 4 + [slice(0, 1), slice(-1, None), slice(17, 18), slice(None)]),
    st.lists(
        st.sampled_from([1, 1.0, True, 12, "a", [1], {"a": 1, "b": 2}, {"b": 2, "a": 1}, b"a", math.nan]),
        max_size=20,
    ),
    st.sampled_from([1, 1, 0, -1]),  # how the step index moves
)


@SEEDED
@given(edits=st.lists(edits, max_size=8))
def test_two_stores_that_alternate_on_a_run_always_leave_the_last_transcript(engine, edits):
    """Each store remembers what it saved last, and the other makes that wrong."""
    stores = [create_database_store(engine), create_database_store(engine)]
    stores[0].retention.delete_run("run")
    stores[0].runs.insert(make_run(status="completed"))
    views, step_index, expected = [[], []], 9, None
    for who, where, new, move in edits:
        views[who][where] = new
        stores[who].checkpoints.save(make_checkpoint(step_index=step_index + move, messages=views[who]))
        if move >= 0 or expected is None:
            step_index, expected = step_index + move, repr(views[who])
        assert repr(create_database_store(engine).checkpoints.find_one("run").messages) == expected
        if len(new) % 2:  # the other takes the run over, as a worker does
            views[1 - who] = stores[1 - who].checkpoints.find_one("run").messages
