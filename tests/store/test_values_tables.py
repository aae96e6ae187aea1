"""What numpy and pandas give a tool to return."""

import io
import subprocess
import sys
from math import inf, nan
from typing import Any

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from pydantic import BaseModel

from chamvi_store_db import ValidationError
from chamvi_store_db.testing.contract.samples import make_checkpoint, make_run
from tests.store.test_values import round_trip
from tests.support.strategies import SEEDED

MOMENT = "2030-01-02T03:04:05.000000006"
FORMS = [
    ([np.int8(-1), np.uint64(2**64 - 1), np.bool_(True), np.str_("a")], [-1, 2**64 - 1, True, "a"]),
    ([np.float32(1.5), np.float64(nan), np.float16(inf), np.longdouble(2)], [1.5, nan, inf, 2.0]),
    (np.bytes_(b"\xff"), b"\xff"),
    (np.array([[1, nan], [2, 3]]), [[1.0, nan], [2.0, 3.0]]),
    ([np.array(7), np.empty((2, 0))], [7, [[], []]]),
    (np.array([{"k": np.int64(1)}, None, pd.NA], dtype=object), [{"k": 1}, None, None]),
    ([np.ma.array([1, 2], mask=[False, True]), np.ma.masked], [[1, None], None]),
    (np.array([[MOMENT, "NaT"]], dtype="M8[ns]"), [[MOMENT, None]]),
    (np.array([10**9, -1, "NaT"], dtype="m8[ns]"), ["PT1S", "-PT0.000000001S", None]),
    (
        [np.datetime64("2030-01-02"), np.timedelta64(2, "M"), np.timedelta64(1, "D")],
        ["2030-01-02", "P2M", "P1D"],
    ),
    (np.array([(1, MOMENT)], dtype=[("n", "i4"), ("at", "M8[ns]")]), [[1, MOMENT]]),
    ({"a": pd.NaT, "b": pd.NA}, {"a": None, "b": None}),
]


class Result(BaseModel):
    value: Any


@pytest.mark.parametrize("in_a_model", [False, True], ids=["alone", "in a model"])
def test_scalars_and_arrays_come_back_plain(any_store, in_a_model):
    for value, form in FORMS:
        stored = round_trip(any_store, Result(value=value) if in_a_model else {"value": value})
        assert repr(stored) == repr({"value": form})


def test_numpy_keys_and_pandas_nanoseconds_are_kept(any_store):
    value = {np.int64(1): pd.Timestamp(MOMENT), np.str_("a"): pd.Timedelta(1001)}
    assert round_trip(any_store, value) == {"1": MOMENT, "a": "PT0.000001001S"}


@SEEDED
@given(
    array=arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(min_dims=0))
)
def test_any_array_of_numbers_can_be_built_again(any_store, array):
    np.testing.assert_array_equal(np.array(round_trip(any_store, array), array.dtype), array, strict=True)


def test_a_large_array_comes_back_whole(any_store):
    array = np.arange(300_000).reshape(1000, 300).T
    assert round_trip(any_store, array) == array.tolist()


@pytest.mark.parametrize("bad", [np.complex64(1j), np.clongdouble(1j), np.array([1j]), pd.Series([1])])
def test_what_has_no_plain_form_is_refused(any_store, bad):
    with pytest.raises(ValidationError, match=r"value\.k"):
        round_trip(any_store, {"k": bad})


def test_the_rows_of_a_table_with_empty_cells_can_be_an_effect(any_store):
    text = io.StringIO("n,score,day,name\n1,0.5,2030-01-02,a\n,,,\n")
    table = pd.read_csv(text, dtype={"n": "Int64"}, parse_dates=["day"])
    rows = [[1, 0.5, "2030-01-02T00:00:00", "a"], [None, nan, None, nan]]
    records = [dict(zip(table.columns, row, strict=True)) for row in rows]
    for result, form in [
        (table.to_dict("records"), records),
        (list(table.itertuples(index=False)), rows),
        (table.to_numpy(), rows),
    ]:
        any_store.effects.save("key", result)
        assert repr(any_store.effects.find_one("key").result) == repr(form)


def test_an_array_that_is_edited_between_two_saves_is_saved_as_edited(any_store):
    any_store.runs.insert(make_run())
    array, table = np.zeros(2), np.zeros(1, dtype=[("n", "i4")])
    for edited, messages in [(array, [{"scores": array}]), (table["n"], [table[0]])]:
        any_store.checkpoints.save(make_checkpoint(messages=messages))
        edited[0] = 7
        any_store.checkpoints.save(make_checkpoint(messages=[*messages, "next"]))
        assert any_store.checkpoints.find_one("run").messages[0] in ({"scores": [7, 0]}, [7])


def test_storing_a_value_imports_none_of_these_libraries():
    program = """
import pathlib, sys, chamvi_store_db
chamvi_store_db.create_memory_store().state.set("a", "k", [b"", {1}, pathlib.Path(), float("nan")])
print(*{"numpy", "pandas", "pydantic"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
