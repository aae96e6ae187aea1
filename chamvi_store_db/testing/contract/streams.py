"""The cases about `streams`."""

from functools import partial
from typing import Any

import pytest

from chamvi_store_db import InvalidRunStateError, KeyRange, Stream, StreamEntry, limits
from chamvi_store_db.testing.contract.base import BY_CODE_POINT, SHUFFLED, each, ids
from chamvi_store_db.testing.contract.queue.base import QueueBase
from chamvi_store_db.testing.contract.samples import START, TICK, TTL, at

A, B, C = StreamEntry("a", b"\0\xff", "first"), StreamEntry("b", b""), StreamEntry("c", b"c", "é")
CHANGES: dict[str, Any] = {
    "write": lambda streams, **options: streams.write("s", [C], **options),
    "append": lambda streams, **options: streams.append("s", [b"new"], **options),
    "pop": lambda streams, **options: streams.pop("s", **options),
    "delete": lambda streams, **options: streams.delete("s", **options),
}


class StreamCases(QueueBase):
    @property
    def streams(self) -> Any:
        return self.extra("streams")

    def stream_keys(self, **options: Any) -> list[str]:
        return [entry.key for entry in self.streams.find("s", **options)]

    def stream_contents(self) -> object:
        return self.streams.find("s"), self.streams.find_streams()

    def test_a_stream_write_replaces_keeps_and_deletes(self) -> None:
        assert self.streams.write("s", [A, B, StreamEntry("d", b"")]) is True
        new = StreamEntry("a", b"new")
        assert self.streams.write("s", [new], if_absent=[B._replace(data=b"late"), C], delete=["d", "e"])
        assert self.streams.find("s") == [new, B, C]
        assert self.streams.find("s", prefix="c", data=False) == [C._replace(data=b"")]
        assert self.streams.find("other") == self.streams.find("\0") == []

    def test_a_stream_write_needs_all_that_it_requires(self) -> None:
        assert self.streams.write("s", [C], requires={"a": "first"}) is False
        assert self.stream_contents() == ([], [])
        assert self.streams.write("s", [A, B], requires={"a": None}) is True
        before = self.stream_contents()
        self.time.advance(TICK)
        unmet: list[dict[str, str | None]] = [{"a": None}, {"b": None}, {"z": ""}, {"a": "first", "b": "x"}]
        for requires in unmet:
            assert self.streams.write("s", [C], delete=["a"], requires=requires) is False
        assert self.stream_contents() == before
        assert self.streams.write("s", [C], requires={"a": "first", "b": "", "c": None}) is True

    @pytest.mark.parametrize(("count", "size"), [(3, 0), (40, 7), (3, 30_000)])
    def test_a_stream_call_takes_parts_of_any_number_and_size(self, count: int, size: int) -> None:
        old, new, more = (
            [StreamEntry(f"{key}{n:02}", bytes([n]) * size, tag) for n in range(count)]
            for key, tag in ("ao", "an", "bn")
        )
        requires = {entry.key: entry.tag for entry in old}
        assert self.streams.write("s", [*old, C]) is True
        assert self.streams.write("s", new, if_absent=more, delete=["c"], requires=requires) is True
        assert self.streams.write("s", old, requires=requires) is False
        found = self.streams.find_ranges("s", [KeyRange(entry.key) for entry in new])
        assert (found, self.streams.find("s", after="b")) == ([[entry] for entry in new], more)

    def test_the_items_of_a_stream_are_its_data_in_order(self) -> None:
        self.streams.append("s", [b"1", b""])
        self.streams.append("s", [b"\0"])
        found = [self.streams.find_items("s", limit=limit) for limit in (None, 9, 2, 0)]
        assert found == [[b"1", b"", b"\0"], [b"1", b"", b"\0"], [b"", b"\0"], []]
        assert self.streams.find_items("other") == self.streams.find_items("\0") == []

    def test_only_entries_create_a_stream(self) -> None:
        assert self.streams.write("s", delete=["a"]) is self.streams.append("s", []) is True
        assert (self.streams.pop("s"), self.streams.delete("s"), self.streams.lock("s")) == (
            None,
            False,
            False,
        )
        assert self.streams.find_streams() == []

    def test_stream_keys_and_ids_are_ordered_by_code_point(self) -> None:
        self.streams.write("s", [StreamEntry(key, b"") for key in SHUFFLED])
        assert self.stream_keys() == BY_CODE_POINT
        assert self.stream_keys(order="desc", limit=3) == BY_CODE_POINT[:-4:-1]
        assert self.stream_keys(prefix="a") == ["a", "a-c", "ab"]
        assert self.stream_keys(after="a", before="k10") == ["a-c", "ab", "k1"]
        assert self.stream_keys(after="k", before="a") == self.stream_keys(limit=0) == []
        ranges = [KeyRange("k", limit=2), KeyRange("none"), KeyRange("k", before="k2")]
        found = self.streams.find_ranges("s", ranges, order="desc")
        assert [[entry.key for entry in part] for part in found] == [["k2", "k10"], [], ["k10", "k1"]]
        self.streams.delete("s")
        for id in SHUFFLED:
            self.streams.append(id, [b""])
        assert ids(self.streams.find_streams()) == BY_CODE_POINT
        assert self.streams.find_streams(prefix="k", after="k1", limit=1) == [Stream("k10", None, START)]

    def test_a_stream_prefix_may_end_in_any_character(self) -> None:
        keys = ["%", "\ud7ff", "\ud7ff\U0010ffff", "\ue000", "\U0010ffff" * limits.NAME]
        self.streams.write("s", [StreamEntry(key, b"") for key in keys])
        for prefix in ("", "%", "_", "\ud7ff", "\ud7ff\U0010ffff", "\U0010ffff"):
            assert self.stream_keys(prefix=prefix) == [key for key in keys if key.startswith(prefix)]

    def test_appended_items_keep_their_order(self) -> None:
        items = [str(number).encode() for number in range(24)]
        for batch in (items[:12], *([item] for item in items[12:]), [b"popped"]):
            assert self.streams.append("s", batch, tag="t") is True
        assert self.streams.pop("s")[1:] == (b"popped", "t")
        self.streams.append("s", [b"last"])
        assert [entry.data for entry in self.streams.find("s")] == [*items, b"last"]
        assert self.streams.delete("s") is True
        assert self.stream_contents() == ([], [])

    @each("change", CHANGES)
    def test_a_replaced_worker_cannot_change_a_stream(self, change: Any) -> None:
        old = self.start()
        self.time.advance(TTL)
        [new] = self.claim_all()
        for _ in ("unknown", "stored"):
            with self.refused(InvalidRunStateError, "claim owner", watch=self.stream_contents):
                change(self.streams, fence=old, once="name")
            self.streams.write("s", [A], fence=new)
        assert change(self.streams, fence=new, once="name")
        self.queue.finish(new, "completed")
        with self.refused(InvalidRunStateError, "is completed", watch=self.stream_contents):
            change(self.streams, fence=new, once="name")

    @each("change", CHANGES)
    def test_a_stream_change_with_a_name_is_made_once_for_each_run(self, change: Any) -> None:
        name = "n" * 5000
        self.streams.write("s", [A, B])
        first = change(self.streams, fence=self.start(), once=name)
        self.streams.delete("s")
        self.streams.write("s", [A])
        before = self.stream_contents()
        self.time.advance(TTL)
        [again] = self.claim_all()
        assert change(self.streams, fence=again, once=name) == (B if first == B else False)
        assert self.stream_contents() == before
        assert self.streams.append("other", [b""], fence=again, once=name) is True
        assert change(self.streams, fence=self.start("second"), once=name)

    def test_a_pop_that_found_nothing_finds_nothing_again(self) -> None:
        pop = partial(self.streams.pop, "s", fence=self.start(), once="pop")
        assert pop() is None
        self.streams.write("s", [A])
        assert (pop(), self.streams.find("s")) == (None, [A])

    @pytest.mark.parametrize("how", ["delete_run", "purge_finished"])
    def test_a_stream_goes_with_the_run_that_it_was_created_for(self, how: str) -> None:
        run = self.start()
        self.streams.write("s", [A], run_id="run")
        self.streams.write("s", [B], run_id="other")
        self.streams.write("shared", [A])
        self.streams.append("shared", [b""], fence=run, once="name", run_id="run")
        self.queue.finish(run, "completed")
        assert getattr(self.retention, how)("run" if how == "delete_run" else at(1))
        assert self.stream_contents() == ([], [Stream("shared", None, START)])
        assert self.streams.append("shared", [b""], fence=self.start(), once="name") is True

    def test_purge_streams_goes_by_the_last_write_and_spares_unfinished_runs(self) -> None:
        run = self.start()
        for id in ["s", *range(45)]:
            self.streams.write(id, [A])
        self.streams.write("owned", [A], run_id="run")
        self.streams.write("written", [A], fence=run)
        self.time.advance(TICK)
        self.streams.write("s", [B])
        assert self.retention.purge_streams(START) == 0
        assert self.retention.purge_streams(START + TICK, dry_run=True) == 45
        assert self.retention.purge_streams(START + TICK) == 45
        assert ids(self.streams.find_streams()) == ["owned", "s", "written"]
        self.queue.finish(run, "completed")
        assert self.retention.purge_streams(at(1)) == 3
        assert self.stream_contents() == ([], [])

    def test_a_transaction_undoes_changes_to_streams(self) -> None:
        run = self.start()
        self.streams.write("s", [A, B])
        before = self.stream_contents()
        self.time.advance(TICK)
        with pytest.raises(ZeroDivisionError), self.extra("transaction")() as view:  # noqa: PT012
            assert view.streams.lock("s") is True
            view.streams.write("s", [A._replace(tag="new"), C], delete=["b"])
            for change in CHANGES.values():
                change(view.streams, fence=run, once=id(change))
            view.streams.append("s", [b""], fence=run, once="name")
            raise ZeroDivisionError
        assert self.stream_contents() == before
        assert self.streams.append("s", [b""], fence=run, once="name") is True

    def test_the_longest_stream_id_and_key_fit_together(self) -> None:
        id, key = (
            "".join(chr(0x10000 + index * 7919 % 0xFFFFF) for index in range(size))
            for size in (limits.STREAM, limits.NAME)
        )
        self.streams.write(id, [StreamEntry(key, b"")])
        assert self.streams.find(id) == [(key, b"", "")]

    def test_bad_input_changes_no_stream(self) -> None:
        text: Any = "text"
        bad = [
            A._replace(key="k" * (limits.NAME + 1)),
            A._replace(key="#1"),
            A._replace(tag="\0"),
            A._replace(data=text),
            A._replace(data=bytes(limits.VALUE_BYTES + 1)),
            B,
            None,
        ]
        self.rejects(lambda entry: self.streams.write("s", [B, entry]), bad)
        self.rejects(lambda id: self.streams.append(id, [b""]), ["s" * (limits.STREAM + 1), "\0", None])
        too_much = [bytes(limits.VALUE_BYTES)] * 5
        self.rejects(lambda items: self.streams.append("s", items), [b"one", [b"", text], too_much])
        self.rejects(lambda options: self.streams.pop("s", **options), [{"once": "a"}, {"fence": "run"}])
        self.rejects(lambda options: self.streams.find("s", **options), [{"order": "up"}, {"limit": -1}])
        assert self.stream_contents() == ([], [])
