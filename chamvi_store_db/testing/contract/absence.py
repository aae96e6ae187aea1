"""Queries that find nothing, their `*_or_fail` twins, and the errors."""

import pickle
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import pytest

from chamvi_store_db import (
    ArtifactNotFoundError,
    ChamviError,
    InvalidRunStateError,
    NotFoundError,
    Page,
    RepositoryNotFoundError,
    RunNotFoundError,
    ValidationError,
)
from chamvi_store_db.testing.contract.base import Cases
from chamvi_store_db.testing.contract.samples import (
    TTL,
    make_artifact,
    make_checkpoint,
    make_revision,
    make_step,
)

NAME = "name\ufffd"
UNSTORABLE = ["name\0", "name\ud83d", NAME + "\0", NAME + " " * 2000]
"""Cutting one of these short, or replacing what is wrong with it, would give `NAME`."""


class Query(NamedTuple):
    arguments: list[str]
    empty: object
    error: type[NotFoundError] = RepositoryNotFoundError


QUERIES = {
    "runs.find_one": Query([NAME], None, RunNotFoundError),
    "steps.find": Query([NAME], []),
    "checkpoints.find_one": Query([NAME], None),
    "effects.find_one": Query([NAME], None),
    "state.find_one": Query([NAME, NAME], None),
    "state.find": Query([NAME], []),
    "state.find_documents": Query([NAME, NAME], []),
    "artifacts.find_one": Query([NAME], None, ArtifactNotFoundError),
    "artifacts.find": Query([NAME], []),
    "agent_revisions.find_one": Query([NAME], None),
}
ERRORS: dict[str, tuple[Callable[[Cases], object], type[Exception], dict[str, str]]] = {
    "run_not_found": (lambda c: c.runs.find_one_or_fail("x"), LookupError, {"run_id": "x"}),
    "artifact_not_found": (lambda c: c.artifacts.find_one_or_fail("x"), LookupError, {"artifact_id": "x"}),
    "repository_not_found": (lambda c: c.effects.find_one_or_fail("x"), LookupError, {}),
    "invalid_run_state": (
        lambda c: c.runs.update("run", expect_status="failed"),
        InvalidRunStateError,
        {"run_id": "run"},
    ),
    "validation_error": (lambda c: c.effects.save("x", object()), ValueError, {}),
}


class AbsenceCases(Cases):
    def _fill(self) -> None:
        """Stores something in every role, with `NAME` for each identifier."""
        self.add(NAME, agent=NAME, concurrency_key=NAME)
        self.runs.claim(NAME, NAME, TTL)
        self.locks.acquire(NAME, NAME, TTL)
        self.steps.insert(make_step(NAME))
        self.checkpoints.save(make_checkpoint(NAME))
        self.effects.save(NAME, 1)
        self.state.set(NAME, NAME, 1)
        self.state.upsert_document(NAME, NAME, NAME, {"n": 1})
        self.artifacts.insert(make_artifact(NAME, NAME), b"data")
        self.revisions.save(make_revision(NAME))

    def test_a_twin_raises_where_its_query_finds_nothing(self) -> None:
        queries = QUERIES | {"runs.find": Query([], Page([], 0)), "agent_revisions.find": Query([], [])}
        for path, (arguments, empty, error) in queries.items():
            assert attrgetter(path)(self.subject)(*arguments) == empty, path
            with pytest.raises(error):
                attrgetter(f"{path}_or_fail")(self.subject)(*arguments)
        self._fill()
        for path, (arguments, empty, _) in queries.items():
            query, twin = attrgetter(path, f"{path}_or_fail")(self.subject)
            assert twin(*arguments) == query(*arguments) != empty, path

    def test_a_twin_takes_the_arguments_of_its_query_and_raises_on_an_empty_page(self) -> None:
        self._fill()
        calls: list[Callable[[], object]] = [
            lambda: self.runs.find_or_fail(limit=0),
            lambda: self.runs.find_or_fail(offset=1, order="desc"),
            lambda: self.runs.find_or_fail(agent="other"),
            lambda: self.runs.find_or_fail(status="failed"),
            lambda: self.runs.find_or_fail(concurrency_key="other"),
            lambda: self.state.find_or_fail(NAME, limit=0),
            lambda: self.state.find_or_fail(NAME, offset=1),
            lambda: self.state.find_documents_or_fail(NAME, NAME, where={"n": 2}),
            lambda: self.state.find_documents_or_fail(NAME, NAME, limit=0),
        ]
        for call in calls:
            with pytest.raises(RepositoryNotFoundError):
                call()

    def test_looking_up_what_could_not_be_stored_finds_nothing(self) -> None:
        self._fill()
        for bad in UNSTORABLE:
            for path, (arguments, empty, error) in QUERIES.items():
                query, twin = attrgetter(path, f"{path}_or_fail")(self.subject)
                assert query(bad, *arguments[1:]) == query(*arguments[:-1], bad) == empty, path
                with pytest.raises(error):
                    twin(bad, *arguments[1:])
            assert self.runs.find(agent=bad) == self.runs.find(concurrency_key=bad) == Page([], 0)
            assert self.artifacts.read(bad) is None

    def test_a_lookup_by_something_other_than_text_is_refused(self) -> None:
        bad: Any
        for path, query in QUERIES.items():
            for bad in (None, 1.0, True, b"name"):
                with pytest.raises(ValidationError):
                    attrgetter(path)(self.subject)(*query.arguments[:-1], bad)

    @pytest.mark.parametrize("code", ERRORS)
    def test_an_error_carries_its_code_and_ids_through_pickling(self, code: str) -> None:
        call, base, attributes = ERRORS[code]
        self.add()
        with pytest.raises(ChamviError) as caught:
            call(self)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy), copy.code) == (caught.type, str(caught.value), code)
        assert isinstance(copy, base)
        assert isinstance(copy, NotFoundError) is (base is LookupError)
        assert {name: getattr(copy, name) for name in attributes} == attributes
