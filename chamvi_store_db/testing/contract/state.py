"""`state`, with its documents."""

from math import inf, nan
from typing import Any

import pytest

from chamvi_store_db import MISSING, Document, Effect, StateEntry, ValidationError
from chamvi_store_db.testing.contract.base import BY_CODE_POINT, SHUFFLED, Cases, ids
from chamvi_store_db.testing.contract.samples import AGENT

# The values of one group are equal as JSON, and differ from those of every other group.
EQUAL: list[list[Any]] = [
    [1, 1.0],
    [0, 0.0, -0.0],
    [2**70, float(2**70)],
    [{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}],
    [["a", "b"], ("a", "b"), {"b", "a"}],
    [b"a", bytearray(b"a"), memoryview(b"a")],
    [{"a": b"a", "b": 1}, {"b": 1.0, "a": b"a"}],
    [nan, -nan],
    *(
        [value]
        for value in (b"", inf, -inf, "NaN", "YQ==", [0.0, "YQ=="], {"$bytes": "YQ=="}, {"$float": "NaN"})
    ),
    *([value] for value in (True, False, None, "1", "", "null", 1.5, 2**70 + 1, "a", "A", "a\0", "\ud83d")),
    *([value] for value in ([], {}, ["a"], ["b", "a"], ["a", "a"], [1], [True], {"a": 1}, {"a": None})),
]


class StateCases(Cases):
    @pytest.mark.parametrize("value", [None, False, 0, "", [], {}], ids=repr)
    def test_a_falsy_value_is_present(self, value: Any) -> None:
        self.effects.save("key", value)
        self.state.set(AGENT, "key", value)
        self.state.upsert_document(AGENT, "docs", "id", value)
        assert self.effects.find_one_or_fail("key") == Effect(value)
        assert self.state.find_one(AGENT, "key", "default") == value
        assert self.state.find_one_or_fail(AGENT, "key") == value
        assert self.state.find_or_fail(AGENT) == [StateEntry("key", value)]
        assert self.state.find_documents_or_fail(AGENT, "docs") == [Document("id", value)]

    def test_state_is_replaced_and_deleted_for_one_agent_and_key(self) -> None:
        for agent, key in [(AGENT, "key"), (AGENT, "other"), ("billing", "key")]:
            self.state.set(agent, key, {"old": 1})
        self.state.set(AGENT, "key", {"new": 2})
        assert self.state.find_one(AGENT, "key") == {"new": 2}
        self.state.delete(AGENT, "key")
        self.state.delete(AGENT, "key")
        assert self.state.find_one(AGENT, "key", default="default") == "default"
        assert self.state.find(AGENT) == [StateEntry("other", {"old": 1})]
        assert self.state.find("billing") == [StateEntry("key", {"old": 1})]

    def test_state_is_paged_by_code_point(self) -> None:
        for key in SHUFFLED:
            self.state.set(AGENT, key, key)
        entries = [StateEntry(key, key) for key in BY_CODE_POINT]
        assert self.state.find(AGENT) == entries
        assert self.state.find(AGENT, limit=3, offset=2) == entries[2:5]
        assert self.state.find(AGENT, offset=5) == entries[5:]
        assert self.state.find(AGENT, limit=0) == []

    def test_find_many_leaves_out_absent_keys(self) -> None:
        find_many = self.extra("state.find_many")
        self.state.set(AGENT, "a", None)
        self.state.set(AGENT, "b", 2)
        self.state.set("billing", "c", 3)
        assert find_many(AGENT, ["c", "a", "a", "b\0", "b" * 513]) == {"a": None}
        assert find_many(AGENT, []) == {}

    def test_set_many_inserts_and_replaces(self) -> None:
        set_many, find_many = self.extra("state.set_many"), self.extra("state.find_many")
        self.state.set(AGENT, "NULL", "old")
        mapping = {key: [key, "\0", b"\xff"] for key in ["NULL", '"', "\\", "{a,b}", *SHUFFLED]} | {
            "none": None
        }
        set_many(AGENT, mapping)
        set_many(AGENT, {})
        assert find_many(AGENT, mapping.keys()) == mapping

    def test_set_many_writes_all_or_nothing(self) -> None:
        set_many = self.extra("state.set_many")
        self.rejects(
            lambda bad: set_many(AGENT, {"a": 1, **bad, "z": 2}),
            [{"k": object()}, {"k\0": 1}, {1.0: 1}, {1: 1, "1": 2}],
        )

    def test_a_document_is_replaced_whole_and_deleted_in_one_collection(self) -> None:
        places = [(AGENT, "docs"), (AGENT, "other"), ("billing", "docs")]
        for place in places:
            self.state.upsert_document(*place, "id", {"old": 1})
        self.state.upsert_document(AGENT, "docs", "id", {"new": 2})
        assert self.state.find_documents(AGENT, "docs") == [Document("id", {"new": 2})]
        assert [self._matches({"old": 1}), self._matches({"new": 2, "old": MISSING})] == [[], ["id"]]
        self.state.delete_document(AGENT, "docs", "id")
        self.state.delete_document(AGENT, "docs", "id")
        assert [len(self.state.find_documents(*place)) for place in places] == [0, 1, 1]

    def _put(self, documents: dict[str, Any]) -> None:
        for id, doc in documents.items():
            self.state.upsert_document(AGENT, "docs", id, doc)

    def _matches(self, where: dict[str, Any] | None, limit: int | None = None) -> list[str]:
        return ids(self.state.find_documents(AGENT, "docs", where=where, limit=limit))

    def test_documents_are_listed_by_code_point_and_limited_after_the_filter(self) -> None:
        self._put({id: {"odd": BY_CODE_POINT.index(id) % 2} for id in SHUFFLED})
        assert self._matches(None) == BY_CODE_POINT
        assert self._matches({"odd": 1}, limit=3) == BY_CODE_POINT[1:7:2]
        assert self._matches(None, limit=0) == []

    def test_a_filter_compares_by_deep_equality(self) -> None:
        groups = [{f"{g}.{n}": value for n, value in enumerate(group)} for g, group in enumerate(EQUAL)]
        self._put({id: {"t": value, "other": 1} for group in groups for id, value in group.items()})
        for group in groups:
            for value in group.values():
                assert self._matches({"t": value}) == list(group), ascii(value)

    def test_a_filter_finds_a_plain_field_beside_bytes(self) -> None:
        self._put({"id": {"n": 1.0, "in": {"b": 1, "a": 2}, "data": b"x"}})
        assert self._matches({"n": 1, "in": {"a": 2, "b": 1}}) == ["id"]

    def test_a_filter_needs_all_its_fields_at_the_top_level(self) -> None:
        self._put({"both": {"a": 1, "b": 2}, "one": {"a": 1}, "swapped": {"a": 2, "b": 1}})
        self._put({"nested": {"in": {"a": 1, "b": 2}}})
        assert self._matches({"b": 2, "a": 1}) == ["both"]

    def test_a_filter_tells_null_from_missing_and_matches_only_objects(self) -> None:
        documents = {
            "absent": {},
            "bytes": b"t",
            "list": ["t"],
            "none": None,
            "null": {"t": None},
            "set": {"t": 1},
            "text": "t",
        }
        self._put(documents)
        assert self._matches({"t": None}) == ["null"]
        assert self._matches({"t": MISSING}) == ["absent"]
        assert self._matches({"t": 1, "u": MISSING}) == ["set"]
        assert self._matches({}) == list(documents)

    def test_a_filter_key_is_only_ever_a_key(self) -> None:
        keys = ["x' OR '1'='1", "%s", ":x", "a.b", "", "$", "a\0b", "x\ud83d", "\\u0000"]
        self._put({str(n): {key: 1} for n, key in enumerate(keys)} | {"nested": {"a": {"b": 1}}})
        for n, key in enumerate(keys):
            assert self._matches({key: 1}) == [str(n)]
            assert len(self._matches({key: MISSING})) == len(keys)

    def test_a_filter_sees_a_document_in_its_stored_form(self) -> None:
        self._put({"id": {1: (2, {3: 4})}})
        assert self._matches({"1": [2, {"3": 4}]}) == ["id"]

    def test_a_filter_with_no_json_form_is_refused(self) -> None:
        with pytest.raises(ValidationError, match="score"):
            self._matches({"score": [MISSING]})
