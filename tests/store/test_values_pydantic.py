"""Pydantic's models and dataclasses as values, which the contract suite cannot import."""

import json
from collections import deque
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from math import inf, nan
from typing import Annotated, Any, Generic, TypeVar

import pydantic
import pytest
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    PlainSerializer,
    RootModel,
    Secret,
    SecretBytes,
    SecretStr,
    computed_field,
    field_serializer,
    model_serializer,
)

from chamvi_store_db import MISSING, ValidationError
from chamvi_store_db.testing.contract.samples import START, make_checkpoint, make_run
from tests.store.test_values import round_trip

T = TypeVar("T")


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


@pytest.mark.parametrize("bad", [MISSING, {MISSING: 1}, object(), {1: "a", "1": "b"}, iter([1])])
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
        data: bytes

    link = Link(url="https://example.com/a", data=b"text")
    assert round_trip(any_store, link) == {"url": "https://example.com/a", "data": "text"}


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


class Animal(BaseModel):
    name: str = "a"


class Dog(Animal):
    tricks: list[str] = ["sit"]

    @field_serializer("tricks")
    def shouted(self, tricks):
        return [trick.upper() for trick in tricks]


@dataclass
class Shape:
    sides: int = 3


@dataclass
class Square(Shape):
    length: Any = b"\xff"
    private: Annotated[int, Field(exclude=True)] = 0


@pydantic.dataclasses.dataclass
class Tool:
    name: str = "t"


@pydantic.dataclasses.dataclass
class Saw(Tool):
    teeth: int = 9


class Of(BaseModel, Generic[T]):
    value: T


class OldStyle(Of[list[Animal]]):
    """Takes no newer argument than pydantic 2.0 did."""

    def model_dump(self, *, mode, by_alias, exclude, warnings, include=None):
        return super().model_dump(mode=mode, by_alias=by_alias, exclude=exclude, include=include)


DOG = {"name": "a", "tricks": ["SIT"]}


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (Of[Animal](value=Dog()), DOG),
        (Of[BaseModel](value=Dog()), DOG),
        (Of[dict[str, list[Animal | None]]](value={"k": [Dog(), None]}), {"k": [DOG, None]}),
        (Of[Tool](value=Saw()), {"name": "t", "teeth": 9}),
        (Of[list[Shape]](value=[Square(), Shape()]), [{"sides": 3, "length": b"\xff"}, {"sides": 3}]),
        (OldStyle(value=[Dog(), Animal()]), [DOG, {"name": "a"}]),
    ],
)
def test_a_subclass_keeps_its_own_fields_and_serializers(any_store, model, form):
    assert round_trip(any_store, model) == {"value": form}


@pydantic.dataclasses.dataclass
class Login:
    token: SecretStr


class Frozen(BaseModel, frozen=True):
    value: Any = None


class Derived(BaseModel):
    @computed_field
    def token(self) -> SecretStr:
        return SecretStr("private")


class Keyed(Animal):
    token: SecretStr = SecretStr("private")


SECRET = SecretStr("private")


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (SECRET, ""),
        (Box({"k": SECRET}), ".part.k"),
        (Of[SecretStr](value="private"), ".value"),
        (Of[SecretBytes | None](value=b"private"), ".value"),
        (Of[Secret[int]](value=7), ".value"),
        (Of[dict[int, list[SecretStr]]](value={1: ["private"]}), ".value['1'][0]"),
        (Of[set[SecretStr]](value={"private"}), ".value[0]"),
        (Of[Animal](value=Keyed()), ".value.token"),
        (Of[set[Frozen]](value={Frozen(value=SECRET)}), ".value[0].value"),
        (RootModel[SecretStr]("private"), ""),
        (Holder(value={"k": Box(SECRET)}), ".value.k.part"),
        (Holder(value=[b"\xff", SECRET]), ".value[1]"),
        (Holder(value={SECRET: 1}), ".value"),
        (Part(extra=SECRET), ".extra"),
        (Login("private"), ".token"),
        (Derived(), ".token"),
    ],
)
def test_a_secret_is_refused_with_its_path(any_store, value, path):
    with pytest.raises(ValidationError, match="Secret") as caught:
        round_trip(any_store, value)
    assert caught.value.field == f"value{path}"
    assert "private" not in str(caught.value)


def test_a_secret_is_left_to_a_serializer_of_its_own(any_store):
    class Account(BaseModel):
        always: SecretStr = SECRET
        in_json: Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value, when_used="json")] = SECRET
        masked: Annotated[SecretStr, PlainSerializer(str)] = SECRET
        excluded: SecretStr = Field(SECRET, exclude=True)

        @field_serializer("always")
        def reversed(self, secret):
            return secret.get_secret_value()[::-1]

    class Whole(Keyed):
        @model_serializer
        def by_name(self):
            return self.name

    form = {"always": "etavirp", "in_json": "private", "masked": "**********"}
    assert round_trip(any_store, Holder(value=[Account(), Whole()])) == {"value": [form, "a"]}


class Upload(BaseModel):
    data: bytes = Field(b"\xff", alias="Data")
    url: HttpUrl = HttpUrl("https://example.com/")
    day: Annotated[datetime, PlainSerializer(lambda day: day.year, when_used="json")] = START

    @computed_field
    def head(self) -> bytes:
        return self.data[:1]


class Encoded(BaseModel, ser_json_bytes="base64"):
    data: bytes = b"\xff"


UPLOAD = {"Data": b"\xff", "url": "https://example.com/", "day": 2026, "head": b"\xff"}


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (Of[float](value=nan), nan),
        (Of[list[float | None]](value=[None, -inf]), [None, -inf]),
        (Holder(value={1: (nan, None, Box(inf))}), {"1": [nan, None, {"part": inf}]}),
        (Holder(value={nan, 2, 1}), [1, 2, nan]),
        (
            Holder(value={(n, inf if n % 2 else None) for n in range(40)}),
            [[n, inf if n % 2 else None] for n in range(40)],
        ),
        (Of[set[Frozen]](value={Frozen(value=nan)}), [{"value": nan}]),
        (Of[set[str]](value=set("hgfedcba")), list("abcdefgh")),
        (Of[Annotated[set[int], PlainSerializer(lambda s: sorted(s)[::-1])]](value={1, 2}), [2, 1]),
        (Of[bytes](value=b"\xff"), b"\xff"),
        (Holder(value=memoryview(b"a")), b"a"),
        (
            Holder(value=[bytearray(b"\xff"), HttpUrl("https://example.com/")]),
            [b"\xff", "https://example.com/"],
        ),
        (Holder(value=[Encoded(), Upload(), nan]), [{"data": "_w=="}, UPLOAD, nan]),
        (Of[RootModel[bytes]](value=b"\xff"), b"\xff"),
    ],
)
def test_nan_sets_and_bytes_that_are_not_text_survive_in_a_model(any_store, model, form):
    assert repr(round_trip(any_store, model)) == repr({"value": form})


def test_an_object_with_no_form_is_named_by_its_path_in_a_model(any_store):
    with pytest.raises(ValidationError, match=r"value\.value\[1\]\.value\.k is of type object"):
        round_trip(any_store, Holder(value=[1, Holder(value={"k": object()})]))
