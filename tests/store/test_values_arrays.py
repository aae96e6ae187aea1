"""Arrays and other buffers: in a transcript, inside themselves, and pandas' times inside models."""

from datetime import datetime
from typing import Annotated, Any

import numpy
import pandas
import pytest
from pydantic import BaseModel, PlainSerializer

from chamvi_store_db import ValidationError, values
from chamvi_store_db.testing.contract.samples import make_checkpoint, make_run

BUFFERS = {
    "bytearray": (lambda: bytearray(b"ab"), lambda data: data.append(0)),
    "a cell": (lambda: numpy.zeros(4), lambda array: array.put(0, -0.0)),
    "its shape": (lambda: numpy.zeros(4), lambda array: array.resize((2, 2), refcheck=False)),
    "a row of another": (lambda: numpy.zeros((2, 2))[1], lambda row: row.base.fill(1)),
}


class Holder(BaseModel):
    value: Any = None
    at: datetime | None = None
    day: Annotated[datetime, PlainSerializer(lambda at: f"{at:%F}", when_used="json")] | None = None


def stored(value):
    return values.decode(values.encode(value, "value"))


@pytest.mark.parametrize("name", BUFFERS)
def test_a_buffer_in_a_transcript_is_encoded_again_only_after_an_edit(any_store, monkeypatch, name):
    make, edit = BUFFERS[name]
    any_store.runs.insert(make_run())
    messages, encoded, encode = [{"data": make()}], [], values.encode_bytes
    monkeypatch.setattr(
        values,
        "encode_bytes",
        lambda new, *args, **more: encoded.append(len(new)) or encode(new, *args, **more),
    )
    for turn in range(4):
        if turn == 2:
            edit(messages[0]["data"])
        messages.append(turn)
        any_store.checkpoints.save(make_checkpoint(step_index=turn, messages=messages))
        assert repr(any_store.checkpoints.find_one("run").messages) == repr(stored(messages))
    assert encoded == [2, 1, 4, 1]


@pytest.mark.parametrize(
    "view", [memoryview, lambda data: numpy.frombuffer(data, "u1")], ids=["view", "array"]
)
def test_a_saved_view_does_not_keep_its_buffer_from_growing(any_store, view):
    any_store.runs.insert(make_run())
    data = bytearray(b"ab")
    any_store.checkpoints.save(make_checkpoint(messages=[view(data)]))
    data += b"c" * 1000
    assert len(data) == 1002


@pytest.mark.parametrize(
    "wrap", [lambda value: value, lambda value: Holder(value=value)], ids=["bare", "in a model"]
)
def test_an_array_of_no_dimensions_that_contains_itself_is_refused(wrap):
    array = numpy.empty((), object)
    array[()] = array
    with pytest.raises(ValidationError, match="contains itself"):
        stored(wrap(array))
    array[()] = {"a": {2, 1}}
    assert stored(array) == {"a": [1, 2]}


@pytest.mark.parametrize("odd", [1.5, numpy.nan, numpy.inf, -numpy.inf])
@pytest.mark.parametrize("kind", ["f2", "f4", ">f8"])
def test_a_matrix_of_floats_comes_back_exactly(kind, odd):
    assert repr(stored(numpy.array([[0.25, odd], [-0.0, 3]], kind))) == repr([[0.25, odd], [-0.0, 3.0]])


def test_pandas_times_keep_their_nanoseconds_in_a_model_unless_it_has_a_serializer():
    text = "2026-01-02T03:04:05.123456789Z"
    at = pandas.Timestamp(text)
    holder = Holder(value=[at.tz_localize(None), pandas.Timedelta(1001), at.floor("us")], at=at, day=at)
    inside = [text[:-1], "PT0.000001001S", "2026-01-02T03:04:05.123456Z"]
    assert stored(holder) == {"value": inside, "at": text, "day": "2026-01-02"}
