"""JSON values and datetimes: what comes back, what is refused, and that nothing is shared."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from math import inf, nan
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID

from chamvi_store_db import MISSING, Claim, RunError, RunStatus, Taint, ValidationError
from chamvi_store_db.testing.contract.base import Cases, each
from chamvi_store_db.testing.contract.samples import (
    AGENT,
    START,
    TTL,
    make_artifact,
    make_checkpoint,
    make_full_run,
    make_revision,
    make_run,
    make_step,
    make_trigger,
    make_wait,
)

Write = Callable[[Cases, Any], object]
Place = tuple[Write, Callable[[Cases], Any]]


def _in_step(field: str) -> Place:
    return (
        lambda c, value: c.steps.insert(make_step(**{field: value})),
        lambda c: getattr(c.steps.find("run")[-1], field),
    )


PLACES: dict[str, Place] = {
    "effect": (lambda c, v: c.effects.save("key", v), lambda c: c.effects.find_one_or_fail("key").result),
    "state": (lambda c, v: c.state.set(AGENT, "key", v), lambda c: c.state.find_one(AGENT, "key")),
    "document": (
        lambda c, v: c.state.upsert_document(AGENT, "docs", "id", v),
        lambda c: c.state.find_documents(AGENT, "docs")[0].doc,
    ),
    "message": (
        lambda c, v: c.checkpoints.save(make_checkpoint(messages=["first", v])),
        lambda c: c.checkpoints.find_one_or_fail("run").messages[1],
    ),
    "payload": (
        lambda c, v: c.runs.update("run", trigger=make_trigger(payload=v)),
        lambda c: c.stored().trigger.payload,
    ),
    "output": (lambda c, v: c.runs.update("run", output=v), lambda c: c.stored().output),
    "answer": (lambda c, v: c.runs.update("run", answer=v), lambda c: c.runs.find().data[0].answer),
    **{f"step {field}": _in_step(field) for field in ("input", "output", "error")},
}
MOMENTS: dict[str, Place] = {
    "run": (lambda c, t: c.runs.update("run", created_at=t), lambda c: c.stored().created_at),
    "claim": (
        lambda c, t: c.runs.update("run", claim=Claim(owner="worker", expires_at=t)),
        lambda c: getattr(c.stored().claim, "expires_at", None),
    ),
    "trigger": (
        lambda c, t: c.runs.update("run", trigger=make_trigger(received_at=t)),
        lambda c: c.stored().trigger.received_at,
    ),
    "wait": (
        lambda c, t: c.runs.update("run", waiting=make_wait(notified_at=t)),
        lambda c: getattr(c.stored().waiting, "notified_at", None),
    ),
    "step": _in_step("started_at"),
    "checkpoint": (
        lambda c, t: c.checkpoints.save(make_checkpoint(created_at=t)),
        lambda c: c.checkpoints.find_one_or_fail("run").created_at,
    ),
    "artifact": (
        lambda c, t: c.artifacts.insert(make_artifact(str(t), created_at=t), b""),
        lambda c: c.artifacts.find("run")[-1].created_at,
    ),
    "revision": (
        lambda c, t: c.revisions.save(make_revision(changed_at=t)),
        lambda c: c.revisions.find()[0].changed_at,
    ),
}


class Colour(Enum):
    RED = "red"


class Level(IntEnum):
    HIGH = 3


@dataclass
class Point:
    x_value: Any
    label: str | None = None


def nested(levels: int, value: Any = 0) -> Any:
    for level in range(levels):
        value = {"in": value} if level % 2 else [value]
    return value


AWKWARD_TEXT = ["a\0b", "x\ud83d", "\udc08\ud83d", "\\u0000", "🐈 é\u2028\uffff", "'\"\\%s:x{}\n", "null"]
EXACT = [
    *AWKWARD_TEXT,
    dict.fromkeys(AWKWARD_TEXT, AWKWARD_TEXT),
    {"zeta": 1, "a": 2, "10": {"b": None, "a": []}, "9": {}},
    [1e100, 1.0, -0.0, 2**70, True, -(2**63) - 1, 2**64, 0.1, 5e-324, 1.7976931348623157e308],
    {"__type__": "datetime", "value": "x"},
    "2026-01-01T00:00:00+00:00",
    *(1.0, -0.0, 10**4300 - 1, False, "", None),
]
BEYOND_JSON = [
    *(b"", bytes(range(256)), nan, [inf, -inf, "\t"]),
    {"\ud83d": [b"\xff", nan, 2**70, -0.0, 10**4300 - 1]},
    # These only look like the marks of bytes and NaN, alone and beside real ones.
    [{"$bytes": "AA=="}, {"$float": "NaN"}, '{"$bytes":0,\t"$bytes":"AA=="}'],
    [{"$bytes": "AA=="}, {"$bytes": b"\0", "$float": nan}, {"$float": "NaN"}],
]
STANDARD_FORMS = [
    ((1, (2,)), [1, [2]]),
    ({1: "a", -2: "b"}, {"1": "a", "-2": "b"}),
    (date(2026, 1, 2), "2026-01-02"),
    (timedelta(seconds=30), "PT30S"),
    (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    (Decimal("1.10"), "1.10"),
    ([Colour.RED, Level.HIGH, RunStatus.QUEUED], ["red", 3, "queued"]),
    (Point((Point(1, "a"),)), {"x_value": [{"x_value": 1, "label": "a"}], "label": None}),
    ("\ud83d" + "\udc08", "🐈"),
    (
        [bytearray(b"\xff"), memoryview(b"abcd")[::2], Point(b"a")],
        [b"\xff", b"ac", {"x_value": b"a", "label": None}],
    ),
    ([deque([2, (1,)]), {PurePosixPath("a"): PurePosixPath("/b/c")}], [[2, [1]], {"a": "/b/c"}]),
    ([set("hgfedcba"), frozenset({10, 9, -1.5}), set()], [list("abcdefgh"), [-1.5, 9, 10], []]),
    ({None, (10,), (9, "a"), Colour.RED, "z", 1, b"a"}, [1, "red", "z", [9, "a"], [10], None, b"a"]),
]
NOT_JSON = [
    *(object(), 1j, Point, MISSING, {object()}, deque([object()]), Point(MISSING), 10**4300, -(10**4300)),
    *({1: "a", "1": "b"}, {(1, 2): "a"}, {b"key": 1}, {MISSING: 1}),
]


class ValueCases(Cases):
    @each("place", PLACES)
    def test_a_value_comes_back_exactly(self, place: Place) -> None:
        write, read = place
        self.add()
        for value in EXACT + BEYOND_JSON:
            write(self, value)
            assert repr(read(self)) == repr(value)

    @each("place", PLACES)
    def test_a_value_with_a_standard_json_form_comes_back_as_it(self, place: Place) -> None:
        write, read = place
        self.add()
        for value, form in STANDARD_FORMS:
            write(self, value)
            assert repr(read(self)) == repr(form)
        write(self, [START])
        assert datetime.fromisoformat(read(self)[0]) == START

    @each("place", PLACES)
    def test_a_value_with_no_json_form_is_refused_with_its_path(self, place: Place) -> None:
        self.add()
        cycle: list[Any] = []
        cycle.append(cycle)
        errors = self.rejects(lambda bad: place[0](self, {"scores": ["private", 1, bad]}), [*NOT_JSON, cycle])
        for error in errors:
            assert ".scores[2]" in str(error)
            assert "private" not in str(error)

    def test_the_path_of_a_bad_value_starts_at_its_field(self) -> None:
        with self.refused(ValidationError, r"output\.scores\[2\]"):
            self.runs.insert(make_run(output={"scores": [0, 1, object()]}))

    @each("place", PLACES)
    def test_a_value_nests_200_levels_deep_and_no_more(self, place: Place) -> None:
        write, read = place
        self.add()
        # A transcript or a trigger may count as one level of the value inside it.
        levels = 199 if place in (PLACES["message"], PLACES["payload"]) else 200
        for deepest in (nested(levels), nested(levels, b"x")):
            write(self, deepest)
            assert read(self) == deepest
        too_deep = [nested(201), nested(5000), nested(200, {1}), nested(200, deque())]
        errors = self.rejects(lambda value: write(self, value), too_deep)
        assert all("200" in str(error) for error in errors)

    @each("place", PLACES)
    def test_a_value_is_not_shared_with_the_caller(self, place: Place) -> None:
        write, read = place
        self.add()
        shared: list[Any] = [1]
        write(self, {"a": shared, "b": shared})
        shared.append("after the write")
        first = read(self)
        first["a"].append("after the read")
        assert first["b"] == [1]
        assert read(self) == {"a": [1], "b": [1]}

    def test_a_run_is_not_shared_with_the_caller(self) -> None:
        def spoil(run: Any) -> None:
            for part in (run.trigger.payload, run.trigger.attachments, run.trigger.invoker.permissions):
                part.clear()
            for part in (run.waiting.options[0].artifacts, run.waiting.options, run.output, run.answer):
                part.clear()

        run = make_full_run()
        self.runs.insert(run)
        spoil(run)
        spoil(self.stored())
        spoil(self.runs.update("run", updated_at=run.updated_at))
        spoil(self.runs.find().data.pop())
        assert self.runs.find().data == [make_full_run()]

    def test_a_result_list_is_not_shared_with_the_caller(self) -> None:
        self.add()
        self.steps.insert(make_step())
        checkpoint = make_checkpoint()
        self.checkpoints.save(checkpoint)
        for result in (checkpoint.messages, self.checkpoints.find_one_or_fail("run").messages):
            result.clear()
        self.steps.find("run").clear()
        assert (self.steps.find("run"), self.checkpoints.find_one("run")) == (
            [make_step()],
            make_checkpoint(),
        )

    def test_the_json_records_of_a_run_hold_any_text(self) -> None:
        text = " ".join(AWKWARD_TEXT)
        run = self.add(
            trigger=make_trigger(id=text, channel=text, address=text * 99, payload=EXACT),
            error=RunError(code=text, message="\0" + "x" * 2**20),
            waiting=make_wait(title=text, body=text),
            taint=Taint(at=START, source=text),
        )
        assert self.runs.find(agent=AGENT).data == [run]
        assert self.runs.update("run", expect_status="queued") == run
        assert self.runs.claim("run", "worker", TTL) is True

    @each("place", MOMENTS)
    def test_a_datetime_comes_back_in_utc_to_the_microsecond(self, place: Place) -> None:
        write, read = place
        self.add()
        kathmandu = datetime(2026, 1, 2, 3, 4, 5, 678901, timezone(timedelta(hours=5, minutes=45)))
        for moment in (datetime.min.replace(tzinfo=UTC), kathmandu, datetime.max.replace(tzinfo=UTC)):
            write(self, moment)
            assert (read(self), read(self).utcoffset()) == (moment, timedelta(0))

    @each("place", MOMENTS)
    def test_a_datetime_must_be_aware_and_within_the_year_9999(self, place: Place) -> None:
        self.add()
        too_late = datetime.max.replace(tzinfo=timezone(timedelta(hours=-1)))
        bad = [START.replace(tzinfo=None), START.date(), START.isoformat(), 0, too_late]
        self.rejects(lambda moment: place[0](self, moment), bad)

    def test_a_record_of_the_wrong_type_is_refused(self) -> None:
        self.add()
        for write in (self.runs.insert, self.steps.insert, self.checkpoints.save, self.revisions.save):
            self.rejects(write, [None, {"id": "run"}])
        names = ["trigger", "usage", "error", "waiting", "taint", "claim", "cancel_requested", "conversation"]
        wrong = [{name: "text"} for name in names]
        self.rejects(lambda change: self.runs.insert(make_run("new", **change)), wrong)
        self.rejects(lambda change: self.runs.update("run", **change), wrong)
