"""`artifacts`."""

from dataclasses import replace
from typing import Any

import pytest

from chamvi_store_db import InvalidRunStateError
from chamvi_store_db.testing.contract.base import BY_CODE_POINT, SHUFFLED, Cases, each, ids
from chamvi_store_db.testing.contract.samples import at, make_artifact

BYTES = {
    "empty": b"",
    "every byte": bytes(range(256)),
    "bytearray": bytearray(b"\\x00"),
    "strided memoryview": memoryview(b"abcdef")[::2],
    "memoryview of words": memoryview(b"abcdefgh").cast("I"),
}


class ArtifactCases(Cases):
    @each("data", BYTES)
    def test_an_artifact_is_stored_as_given_before_its_run_exists(self, data: Any) -> None:
        artifact = make_artifact(size=999, filename="résumé.pdf")
        assert self.artifacts.insert(artifact, data) is True
        assert self.artifacts.find_one("file") == artifact
        assert repr(self.artifacts.read("file")) == repr(bytes(data))

    def test_a_second_insert_keeps_the_first_artifact(self) -> None:
        self.artifacts.insert(make_artifact(), b"first")
        assert self.artifacts.insert(make_artifact(run_id="other", size=6), b"second") is False
        assert (self.artifacts.find_one("file"), self.artifacts.read("file")) == (make_artifact(), b"first")

    def test_save_replaces_the_content_and_keeps_the_origin(self) -> None:
        first = make_artifact(filename="a.txt")
        assert self.artifacts.save(first, b"first") == first
        second = make_artifact(agent="billing", created_at=at(9), media_type="image/png", size=6)
        expected = replace(second, agent=first.agent, created_at=first.created_at)
        assert self.artifacts.save(second, b"second") == expected
        assert (self.artifacts.find("run"), self.artifacts.read("file")) == ([expected], b"second")

    def test_save_refuses_the_id_of_another_runs_artifact(self) -> None:
        self.artifacts.insert(make_artifact(), b"first")
        with self.refused(InvalidRunStateError):
            self.artifacts.save(make_artifact(run_id="other"), b"second")
        assert self.artifacts.read("file") == b"first"

    def test_artifacts_are_listed_by_time_and_then_by_code_point(self) -> None:
        self.artifacts.insert(make_artifact("elsewhere", "other"), b"")
        for id in SHUFFLED:
            self.artifacts.insert(make_artifact(id), b"")
        self.artifacts.insert(make_artifact("z early", created_at=at(-1)), b"")
        assert ids(self.artifacts.find("run")) == ["z early", *BY_CODE_POINT]

    @pytest.mark.parametrize("call", ["insert", "save"])
    def test_an_artifact_shares_no_buffer_with_its_caller(self, call: str) -> None:
        data = bytearray(b"data")
        getattr(self.artifacts, call)(make_artifact(), memoryview(data))
        data[0] = 0
        assert self.artifacts.read("file") == b"data"

    @pytest.mark.parametrize("call", ["insert", "save"])
    def test_artifact_data_must_be_bytes_like(self, call: str) -> None:
        self.rejects(
            lambda data: getattr(self.artifacts, call)(make_artifact(), data), ["text", 4, [1], None]
        )
