"""`runs`: inserting, updating and listing."""

from dataclasses import fields, replace
from datetime import timedelta
from typing import Any

import pytest

from chamvi_store_db import (
    Claim,
    InvalidRunStateError,
    Page,
    Run,
    RunNotFoundError,
    RunStatus,
    Usage,
    ValidationError,
)
from chamvi_store_db.records.runs import Order
from chamvi_store_db.testing.contract.base import BY_CODE_POINT, SHUFFLED, Cases, each, ids
from chamvi_store_db.testing.contract.samples import (
    START,
    TTL,
    at,
    make_full_run,
    make_run,
    make_trigger,
    make_wait,
)

COUNTED = ("retries", "lost_claims")  # by the queue alone
OPTIONAL = [field.name for field in fields(Run) if field.default is None]
REQUIRED = [field.name for field in fields(Run) if field.default is not None and field.name not in COUNTED]
FILTERS: dict[str, tuple[dict[str, Any], str]] = {
    "nothing": ({}, "abcd"),
    "agent": ({"agent": "billing"}, "cd"),
    "one status": ({"status": "queued"}, "ac"),
    "an enum": ({"status": RunStatus.FAILED}, "d"),
    "several statuses": ({"status": {RunStatus.RUNNING, "failed"}}, "bd"),
    "a repeated status": ({"status": ["queued", "queued"]}, "ac"),
    "no status": ({"status": []}, ""),
    "concurrency key": ({"concurrency_key": "key"}, "bc"),
    "all at once": ({"agent": "billing", "status": ("queued", "running"), "concurrency_key": "key"}, "c"),
    "an empty agent": ({"agent": ""}, ""),
    "an empty key": ({"concurrency_key": ""}, ""),
}


class RunCases(Cases):
    @each("run", {"bare": make_run(), "full": make_full_run()})
    def test_a_run_is_stored_as_given(self, run: Run) -> None:
        self.time.advance(TTL)
        assert self.runs.insert(run) is True
        assert self.runs.find_one("run") == run
        assert self.runs.find() == Page([run], 1)

    def test_every_status_comes_back_as_the_enum(self) -> None:
        for status in RunStatus:
            self.add(status.value, status=status.value)
            assert self.stored(status.value).status is status

    def test_a_second_insert_keeps_the_first_run(self) -> None:
        first = self.add()
        assert self.runs.insert(make_full_run()) is False
        assert self.stored() == first

    def test_empty_lists_and_texts_in_a_run_are_not_absent(self) -> None:
        trigger = make_trigger(payload=None, attachments=[], address="")
        run = self.add(trigger=trigger, waiting=make_wait("", options=[], body=""), concurrency_key="")
        assert self.stored() == run

    def test_update_sets_each_field_and_leaves_the_others(self) -> None:
        expected, full = self.add(), make_full_run(agent="billing", created_at=at(-1))
        for name in [*REQUIRED[1:], *OPTIONAL]:
            change = {name: getattr(full, name)}
            expected = replace(expected, **{"updated_at": START, **change})
            assert self.runs.update("run", **change) == expected
        assert self.stored() == expected

    def test_update_clears_each_optional_field_with_none(self) -> None:
        expected = make_full_run(updated_at=START)
        self.runs.insert(expected)
        for name in OPTIONAL:
            change: dict[str, Any] = {name: None}
            expected = replace(expected, **change)
            assert self.runs.update("run", **change) == expected
        assert self.stored() == expected

    def test_update_replaces_nested_values_whole(self) -> None:
        self.runs.insert(make_full_run())
        new: dict[str, Any] = {"trigger": make_trigger(), "waiting": make_wait("new"), "output": {"other": 1}}
        self.runs.update("run", usage=Usage(output_tokens=1), **new)
        assert self.stored() == make_full_run(usage=Usage(output_tokens=1), updated_at=START, **new)

    def test_update_takes_its_time_from_the_clock_unless_given(self) -> None:
        self.add()
        self.time.advance(TTL)
        assert self.runs.update("run").updated_at == START + TTL
        assert self.runs.update("run", updated_at=at(1)).updated_at == at(1)

    def test_update_enforces_no_transitions(self) -> None:
        self.add(status="completed")
        assert self.runs.update("run", status="queued").status is RunStatus.QUEUED

    def test_update_reports_an_unknown_run_before_any_guard(self) -> None:
        with self.refused(RunNotFoundError) as caught:
            self.runs.update("run", expect_status=[], expect_owner="worker", status="running")
        assert caught.value.run_id == "run"

    @pytest.mark.parametrize("expected", ["queued", RunStatus.QUEUED, ["waiting", "queued"], {"queued"}])
    def test_update_passes_on_an_expected_status(self, expected: Any) -> None:
        self.add()
        assert self.runs.update("run", expect_status=expected, status="running").status == "running"

    @pytest.mark.parametrize("expected", ["running", ("running", "failed"), []])
    def test_update_names_the_actual_and_the_expected_status(self, expected: Any) -> None:
        self.add()
        with self.refused(InvalidRunStateError, "queued") as caught:
            self.runs.update("run", expect_status=expected, output=1)
        assert caught.value.run_id == "run"
        assert not expected or "running" in str(caught.value)

    @each("claim", {"unclaimed": None, "claimed by another": Claim(owner="other", expires_at=at(9))})
    def test_update_refuses_whoever_does_not_hold_the_claim(self, claim: Claim | None) -> None:
        self.add(claim=claim)
        for owner in ("worker", ""):
            with self.refused(InvalidRunStateError):
                self.runs.update("run", expect_status="queued", expect_owner=owner, output=1)

    def test_update_checks_the_status_before_the_owner(self) -> None:
        self.add()
        with self.refused(InvalidRunStateError, "waiting"):
            self.runs.update("run", expect_status="waiting", expect_owner="worker")

    def test_an_expired_owner_may_update_until_another_claims(self) -> None:
        self.add()
        self.runs.claim("run", "first", TTL)
        self.time.advance(TTL * 2)
        assert self.runs.update("run", expect_owner="first", output=1).output == 1
        self.runs.claim("run", "second", TTL)
        with self.refused(InvalidRunStateError):
            self.runs.update("run", expect_owner="first", output=2)

    def test_update_refuses_unknown_fields_and_clearing_required_ones(self) -> None:
        self.add()
        changes: list[dict[str, Any]] = [
            {"colour": "red"},
            {"id": "other"},
            *({name: None} for name in REQUIRED),
        ]
        errors = self.rejects(lambda change: self.runs.update("run", output=1, **change), changes)
        assert all(name in str(error) for [name], error in zip(changes, errors, strict=True))

    def test_an_unknown_status_or_order_is_refused(self) -> None:
        self.add()
        self.rejects(lambda status: self.runs.insert(make_run("new", status=status)), ["done", "", 1, None])
        self.rejects(lambda status: self.runs.update("run", status=status), ["done", 1])
        with pytest.raises(ValidationError, match="order"):
            self.runs.find(order="sideways")  # type: ignore[arg-type]

    def _add_four(self) -> None:
        self.add("a")
        self.add("b", status="running", concurrency_key="key")
        self.add("c", agent="billing", concurrency_key="key")
        self.add("d", agent="billing", status="failed", concurrency_key="other")

    def test_find_filters(self) -> None:
        self._add_four()
        for name, (filters, expected) in FILTERS.items():
            page = self.runs.find(**filters)
            assert (ids(page.data), page.total) == (list(expected), len(expected)), name

    def test_find_after_filters(self) -> None:
        find_after = self.extra("runs.find_after")
        self._add_four()
        for name, (filters, expected) in FILTERS.items():
            assert ids(find_after(None, limit=9, **filters)) == list(expected), name
            rest = find_after(self.stored("b"), limit=9, **filters)
            assert ids(rest) == [id for id in expected if id > "b"], name

    def test_find_orders_by_time_and_then_by_code_point(self) -> None:
        self.add("0 late", created_at=START + timedelta(microseconds=1))
        for id in SHUFFLED:
            self.add(id)
        self.add("z early", created_at=at(-1))
        expected = ["z early", *BY_CODE_POINT, "0 late"]
        assert ids(self.runs.find().data) == expected
        assert ids(self.runs.find(order="desc").data) == expected[::-1]

    def test_find_counts_every_match_whatever_the_page(self) -> None:
        self._add_four()
        for limit, offset, expected in [(2, 1, "bc"), (0, 0, ""), (None, 3, "d"), (2, 4, ""), (9, 0, "abcd")]:
            page = self.runs.find(limit=limit, offset=offset)
            assert (ids(page.data), page.total) == (list(expected), 4)

    def _add_fifty(self, order: Order) -> list[str]:
        statuses = ["queued", "failed", "running"]
        added = [self.add(f"{n * 37 % 50:02}", status=statuses[n % 3]) for n in range(50)]
        return sorted(ids(added), reverse=order == "desc")

    @pytest.mark.parametrize("order", ["asc", "desc"])
    def test_paging_shows_runs_of_one_instant_once_each(self, order: Order) -> None:
        expected = self._add_fifty(order)
        pages = [self.runs.find(limit=7, offset=offset, order=order) for offset in range(0, 50, 7)]
        assert [run.id for page in pages for run in page.data] == expected
        assert ids(self.runs.find(order=order).data) == expected

    @pytest.mark.parametrize("order", ["asc", "desc"])
    def test_find_after_walks_runs_of_one_instant_once_each(self, order: Order) -> None:
        find_after = self.extra("runs.find_after")
        expected, after = self._add_fifty(order), None
        for offset in range(0, 50, 7):
            page = find_after(after, limit=7, order=order)
            assert ids(page) == expected[offset : offset + 7]
            after = page[-1]
        assert find_after(after, limit=7, order=order) == []

    def test_find_after_goes_on_from_a_run_that_is_not_stored(self) -> None:
        find_after = self.extra("runs.find_after")
        early, late = self.add("z", created_at=at(-1)), self.add("a", created_at=at(1))
        assert find_after(make_run("gone"), limit=9) == [late]
        assert find_after(make_run("gone"), limit=9, order="desc") == [early]
        assert find_after(None, limit=0) == []
