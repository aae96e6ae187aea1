"""`checkpoints`."""

from collections import deque
from collections.abc import Callable
from math import inf, nan
from typing import Any

from chamvi_store_db import RunNotFoundError, ValidationError
from chamvi_store_db.testing.contract.base import Cases, each
from chamvi_store_db.testing.contract.samples import at, make_checkpoint, make_step

EDITS: dict[str, Callable[[list[Any]], object]] = {
    "an integer to a float": lambda messages: messages[0].update(n=1.0),
    "an integer to a boolean": lambda messages: messages[0].update(n=True),
    "zero to minus zero": lambda messages: messages[0].update(zero=-0.0),
    "key order": lambda messages: messages[0].update(n=messages[0].pop("n")),
    "a nested text": lambda messages: messages[1]["parts"].__setitem__(0, "b"),
    "a nested list": lambda messages: messages[1]["parts"].append("b"),
    "a swap": lambda messages: messages.reverse(),
    "trimming the start": lambda messages: messages.pop(0),
    "trimming the end": lambda messages: messages.pop(),
    "trimming all": lambda messages: messages.clear(),
    "digits moved between messages": lambda messages: messages.__setitem__(slice(2, 4), [1, 23]),
    "a longer last number": lambda messages: messages.__setitem__(3, 34),
}

# A message, an edit of it in place, and what must then be read back.
MUTABLE: dict[str, tuple[Callable[[], Any], Callable[[Any], object], object]] = {
    "bytearray": (lambda: bytearray(b"ab"), lambda data: data.reverse(), b"ba"),
    "memoryview": (lambda: memoryview(bytearray(b"ab")).toreadonly(), lambda view: view.obj.reverse(), b"ba"),
    "deque": (lambda: deque([1, 2], maxlen=2), lambda items: items.append(3), [2, 3]),
    "inside a deque": (lambda: deque([[1]]), lambda items: items[0].append(2), [[1, 2]]),
    "set": (lambda: {1, 2}, lambda items: items.symmetric_difference_update({2, 3}), [1, 3]),
    "bytes": (lambda: [b"a"], lambda items: items.__setitem__(0, b"b"), [b"b"]),
    "NaN": (lambda: [None], lambda items: items.__setitem__(0, nan), [nan]),
}


class CheckpointCases(Cases):
    def test_progress_of_an_unknown_run_is_refused(self) -> None:
        with self.refused(RunNotFoundError, "run"):
            self.steps.insert(make_step())
        with self.refused(RunNotFoundError, "run"):
            self.checkpoints.save(make_checkpoint())

    def test_each_run_has_its_own_progress(self) -> None:
        for id in "ab":
            self.add(id)
            self.steps.insert(make_step(id))
            self.checkpoints.save(make_checkpoint(id))
        assert self.steps.find("a") == [make_step("a")]
        assert self.checkpoints.find_one("a") == make_checkpoint("a")

    @each("step_index", {"equal": 5, "higher": 6})
    def test_a_checkpoint_replaces_every_field(self, step_index: int) -> None:
        self.add()
        first = make_checkpoint(step_index=5, messages=["a", "b"], finish_reason="tool_calls")
        second = make_checkpoint(step_index=step_index, messages=["c"], created_at=at(-9))
        for checkpoint in (first, second):
            self.checkpoints.save(checkpoint)
            assert self.checkpoints.find_one("run") == checkpoint

    def test_a_checkpoint_with_the_same_messages_replaces_the_other_fields(self) -> None:
        self.add()
        for checkpoint in (make_checkpoint(), make_checkpoint(finish_reason="stop", created_at=at(1))):
            self.checkpoints.save(checkpoint)
            assert self.checkpoints.find_one("run") == checkpoint

    @each("messages", {"longer": ["a", "b", "c"], "different": ["x"]})
    def test_a_lower_checkpoint_is_ignored_and_leaves_no_trace(self, messages: list[str]) -> None:
        self.add()
        kept = make_checkpoint(step_index=5, messages=["a", "b"])
        self.checkpoints.save(kept)
        self.checkpoints.save(make_checkpoint(step_index=4, messages=messages, finish_reason="stop"))
        assert self.checkpoints.find_one("run") == kept
        self._round_trip(6, [*messages, "next"])

    def _round_trip(self, step_index: int, messages: list[Any]) -> None:
        self.checkpoints.save(make_checkpoint(step_index=step_index, messages=messages))
        assert repr(self.checkpoints.find_one_or_fail("run").messages) == repr(messages)

    def test_a_growing_transcript_reads_back_after_every_save(self) -> None:
        self.add()
        messages: list[Any] = []
        turns: list[list[Any]] = [
            [],
            [],
            [None],
            [[], {}],
            [],
            ["],["],
            [b"\xff"],
            [nan, {"a": inf}],
            *([n, [n]] for n in range(9)),
        ]
        for turn, more in enumerate(turns):
            messages += more
            self._round_trip(turn // 2, messages)

    @each("edit", EDITS)
    def test_an_edit_of_saved_messages_is_saved(self, edit: Callable[[list[Any]], object]) -> None:
        self.add()
        for appended in ([], ["new"]):
            messages: list[Any] = [{"n": 1, "zero": 0.0}, {"parts": ["a"]}, 12, 3]
            self._round_trip(0, messages[:2])
            self._round_trip(0, messages)
            edit(messages)
            messages += appended
            self._round_trip(0, messages)
            self._round_trip(0, [*messages, "later"])

    @each("case", MUTABLE)
    def test_an_edit_in_place_of_any_kind_of_value_is_saved(self, case: Any) -> None:
        make, edit, expected = case
        self.add()
        messages = ["first", make()]
        for count in (1, 2):
            self.checkpoints.save(make_checkpoint(messages=messages[:count]))
        edit(messages[1])
        self.checkpoints.save(make_checkpoint(messages=[*messages, "last"]))
        assert repr(self.checkpoints.find_one_or_fail("run").messages) == repr(["first", expected, "last"])

    def test_a_transcript_can_return_to_an_earlier_state(self) -> None:
        self.add()
        for turn, letters in enumerate(["a", "ab", "abc", "x", "abc", "ab", "abd", "", "abde"]):
            self._round_trip(turn, list(letters))

    def test_a_saved_message_that_is_edited_to_have_no_json_form_is_refused(self) -> None:
        self.add()
        messages: list[Any] = [{"score": None}]
        self._round_trip(0, messages)
        messages[0]["score"] = object()
        with self.refused(ValidationError, r"messages\[0\]\.score"):
            self._round_trip(1, [*messages, "new"])

    def test_a_bad_new_message_is_named_by_its_place_in_the_transcript(self) -> None:
        self.add()
        self._round_trip(0, ["a", "b"])
        with self.refused(ValidationError, r"messages\[3\]\.data"):
            self._round_trip(1, ["a", "b", "c", {"data": object()}])
        self._round_trip(1, ["a", "b", "c", "d"])

    def test_messages_must_be_a_list(self) -> None:
        self.add()
        self.rejects(lambda bad: self.checkpoints.save(make_checkpoint(messages=bad)), ["hi", {"a": 1}, None])
