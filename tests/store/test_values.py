"""The value codec, through the API: properties, and the objects that the contract suite cannot import."""

import json
from collections import deque
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    RootModel,
    SecretStr,
    TypeAdapter,
    computed_field,
    field_serializer,
)

from chamvi_store_db import ValidationError, create_database_store, create_memory_store
from chamvi_store_db.testing.contract.samples import make_checkpoint, make_run
from tests.support.strategies import SEEDED, json_values, texts


def round_trip(store, value):
    store.state.set("agent", "key", value)
    return store.state.find_one("agent", "key")


@SEEDED
@given(value=json_values)
def test_any_json_value_comes_back_exactly(any_store, value):
    assert repr(round_trip(any_store, value)) == repr(value)


def json_equal(a, b):
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(json_equal(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(json_equal, a, b))
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def respelled(value):
    """A value that looks like `value`: its keys in reverse, and numbers of another type."""
    if isinstance(value, dict):
        return {key: respelled(value[key]) for key in reversed(value)}
    if isinstance(value, list):
        return list(map(respelled, value))
    return {int: float, float: int, bool: int}.get(type(value), lambda same: same)(value)


@SEEDED
@given(key=texts, value=json_values, other=json_values)
def test_a_filter_matches_exactly_the_equal_values(any_store, key, value, other):
    any_store.state.upsert_document("agent", "docs", "id", {key: value})
    for wanted in (value, respelled(value), other):
        found = any_store.state.find_documents("agent", "docs", where={key: wanted})
        assert bool(found) == json_equal(value, wanted)


@SEEDED
@given(
    path=st.lists(st.integers(0, 3) | st.sampled_from(["a", "b_c"]), max_size=6),
    bad=st.sampled_from([float("nan"), b"", {1}, object()]),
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
    st.lists(st.sampled_from([1, 1.0, True, 12, "a", [1], {"a": 1, "b": 2}, {"b": 2, "a": 1}]), max_size=20),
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


class Part(BaseModel):
    model_config = ConfigDict(extra="allow")
    __api_exclude__ = frozenset({"parsed"})

    kind: str = Field("text", alias="type")
    note: str | None = None
    parsed: Any = None


class Holder(BaseModel):
    value: Any = None


class Price(BaseModel):
    amount: Decimal
    secret: str = Field("hidden", exclude=True)

    @field_serializer("amount")
    def in_cents(self, amount):
        return int(amount * 100)

    @computed_field
    def currency(self) -> str:
        return "EUR"


@dataclass
class Box:
    part: Any


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (Part(), {"type": "text"}),
        (Part(note=None, extra=None), {"type": "text", "note": None, "extra": None}),
        (Part(parsed=object()), {"type": "text"}),
        (Holder(value={"a": [(Part(parsed=1),)]}), {"value": {"a": [[{"type": "text"}]]}}),
        (Box(Holder(value=Box(Part()))), {"part": {"value": {"part": {"type": "text"}}}}),
        (RootModel[list[Part]]([Part()]), [{"type": "text"}]),
        (Price(amount="1.5"), {"amount": 150, "currency": "EUR"}),
        (
            Holder(value=["a\0", 2**70, -0.0, 1e100, {"z": None}]),
            {"value": ["a\0", 2**70, -0.0, 1e100, {"z": None}]},
        ),
        (Holder(value="x\ud83d"), {"value": "x\ud83d"}),
    ],
)
def test_a_pydantic_model_is_stored_by_alias_without_unset_nones_and_excluded_fields(any_store, model, form):
    assert json.dumps(round_trip(any_store, model)) == json.dumps(form)


def test_a_nested_exclusion_leaves_out_only_the_inner_field(any_store):
    class Outer(Holder):
        __api_exclude__ = {"value": {0: {"left"}}}

    model = Outer(value=[{"left": 1, "kept": 2}, {"left": 3}, Part()])
    assert round_trip(any_store, model) == {"value": [{"kept": 2}, {"left": 3}, {"type": "text"}]}


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), object(), {1: "a", "1": "b"}, iter([1])])
def test_a_pydantic_model_cannot_smuggle_in_what_has_no_json_form(any_store, bad):
    with pytest.raises(ValidationError, match=r"output\[0\]"):
        any_store.runs.insert(make_run(output=[Holder(value=bad)]))


def test_a_pydantic_model_that_contains_itself_is_refused(any_store):
    model = Holder()
    model.value = [model]
    with pytest.raises(ValidationError, match="contains itself"):
        round_trip(any_store, model)


@pytest.mark.parametrize("wrap", [Box, lambda value: Holder(value=value), lambda value: (value,)])
def test_an_edit_inside_a_saved_object_is_saved(any_store, wrap):
    any_store.runs.insert(make_run())
    inner = {"n": 1}
    messages = [wrap(inner), *range(40)]
    for n in (1, 1.0, True, "1", Decimal(1), Decimal("1.0"), None):
        inner["n"] = n
        messages.append("more")
        any_store.checkpoints.save(make_checkpoint(messages=messages))
        assert repr(any_store.checkpoints.find_one("run").messages) == repr(round_trip(any_store, messages))


class Sparse(BaseModel):
    a: int | None = None
    b: int = 1


def test_pydantics_own_field_types_take_their_json_form(any_store):
    class Link(BaseModel):
        url: HttpUrl
        token: SecretStr

    link = Link(url="https://example.com/a", token="hidden")
    assert round_trip(any_store, link) == {"url": "https://example.com/a", "token": "**********"}


def test_a_cached_computed_field_is_stored_each_time(any_store):
    class Invoice(BaseModel):
        net: int = 10

        @computed_field
        @cached_property
        def total(self) -> int:
            return self.net * 2

    invoice = Invoice()
    assert round_trip(any_store, invoice) == round_trip(any_store, invoice) == {"net": 10, "total": 20}


def test_leaving_out_unset_fields_never_takes_a_value_that_was_set(any_store):
    class Last(BaseModel):
        items: list[Sparse]

        @field_serializer("items", mode="wrap")
        def only_the_last(self, items, dump):
            return dump(items[-1:])

    assert round_trip(any_store, Last(items=[Sparse(), Sparse(a=5)])) == {"items": [{"a": 5, "b": 1}]}
    odd = Holder(value={"__all__": Sparse(), "plain": {"a": "kept"}, 7: deque([Sparse()])})
    assert round_trip(any_store, odd)["value"] == {
        "__all__": {"b": 1},
        "plain": {"a": "kept"},
        "7": [{"b": 1}],
    }


def test_a_dataclass_field_that_was_never_set_is_left_out(any_store):
    @dataclass
    class Late:
        early: int = 1
        late: int = field(init=False)

    assert round_trip(any_store, Late()) == {"early": 1}


def test_an_edit_that_only_a_computed_field_shows_is_saved(any_store):
    @pydantic.dataclasses.dataclass
    class Counter:
        @computed_field
        def n(self) -> int:
            return getattr(self, "_n", 0)

    any_store.runs.insert(make_run())
    counter = Counter()
    any_store.checkpoints.save(make_checkpoint(messages=[counter]))
    counter._n = 3
    any_store.checkpoints.save(make_checkpoint(messages=[counter, 1]))
    assert any_store.checkpoints.find_one("run").messages == [{"n": 3}, 1]
