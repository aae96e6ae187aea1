"""Cron, and the purge."""

from datetime import UTC, datetime

import pytest

from chamvi_store_db import ValidationError, Worker, create_memory_store
from tests.worker.rig import DAY, HOUR, MINUTE, eventually


def schedule(rig, cron, **options):
    @rig.agent(cron=cron, **options)
    async def nightly(job, tick):
        rig.did(tick)

    return rig.worker()


def go_to(rig, *moment):
    rig.clock.advance(datetime(*moment, tzinfo=UTC) - rig.clock.now())


def test_each_tick_starts_one_run_in_the_whole_fleet(rig):
    go_to(rig, 2030, 1, 1, 0, 30)
    fleet = [schedule(rig, "0 * * * *", timezone="Asia/Tokyo") for _ in range(2)]
    for _ in range(4):
        for worker in (*fleet, rig.worker()):
            rig.work(worker)
            rig.store.retention.purge_finished(rig.clock.now() + DAY)
        rig.clock.advance(30 * MINUTE)
    assert rig.calls == ["2030-01-01T10:00:00+09:00", "2030-01-01T11:00:00+09:00"]


def test_running_workers_follow_the_stores_clock(rig):
    rig.work(schedule(rig, "0 3 * * *"))
    with rig.working(), rig.working():
        rig.clock.advance(3 * HOUR)
        eventually(lambda: rig.calls)
    assert (rig.calls, rig.store.runs.find().total) == (["1970-01-01T03:00:00+00:00"], 1)


@pytest.mark.parametrize(
    ("cron", "tick"), [("* * * * *", "1979-12-30T00:00"), ("0 0 1 7 *", "1979-07-01T00:00")]
)
def test_after_downtime_one_late_run_starts(rig, cron, tick):
    rig.work(schedule(rig, cron))
    rig.clock.advance(3650 * DAY)
    rig.work()
    rig.work()
    assert rig.calls == [f"{tick}:00+00:00"]


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize(
    ("day", "tick"), [((3, 30), "03-31T03:00:00+02:00"), ((10, 26), "10-27T02:30:00+02:00")]
)
def test_a_time_that_a_clock_change_skips_or_repeats_starts_one_run(rig, day, tick, is_restarted):
    go_to(rig, 2030, *day, 23)
    worker = schedule(rig, "30 2 * * *", timezone="Europe/Berlin")
    for _ in range(12):
        rig.work(None if is_restarted else worker)
        rig.clock.advance(20 * MINUTE)
    assert rig.calls == [f"2030-{tick}"]


def test_a_new_or_changed_schedule_starts_from_now_and_a_removed_one_leaves_no_run(rig):
    for cron in ("0 3 * * *", "0 4 * * *", None, "0 4 * * *"):
        rig.clock.advance(2 * DAY)
        rig.work(schedule(rig, cron))
    assert rig.store.runs.find().total == 0
    rig.clock.advance(DAY)
    rig.work()
    assert rig.calls == ["1970-01-09T04:00:00+00:00"]


def test_a_new_schedule_ticks_beside_a_worker_of_the_old_one(rig):
    old, new = schedule(rig, "0 3 * * *"), schedule(rig, "0 4 * * *")
    for _ in range(5):
        rig.work(new)
        rig.work(old)
        rig.clock.advance(HOUR)
    assert rig.calls == ["1970-01-01T03:00:00+00:00", "1970-01-01T04:00:00+00:00"]


@pytest.mark.parametrize(
    ("field", "options"),
    [
        *(("cron", {"cron": cron}) for cron in ("", "@daily", "* * * * * *", "61 * * * *", "0 0 30 2 *", 5)),
        *(
            ("timezone", {"cron": "* * * * *", "timezone": zone})
            for zone in ("Mars/Base", "", "../x", "Europe", UTC)
        ),
    ],
)
def test_a_bad_schedule_is_refused(field, options):
    with pytest.raises(ValidationError) as caught:
        Worker(create_memory_store()).agent(**options)
    assert caught.value.field == field


def test_the_worker_purges_once_an_hour(rig):
    worker = rig.worker()
    rig.work(worker)
    rig.store.locks.acquire("lock", "owner", MINUTE)
    for minutes, left in ((59, 1), (1, 0)):
        rig.clock.advance(minutes * MINUTE)
        rig.work(worker)
        assert rig.store.purge_expired(dry_run=True).locks == left
    with rig.working():
        rig.store.locks.acquire("lock", "owner", MINUTE)
        rig.clock.advance(HOUR)
        eventually(lambda: rig.clock.advance(HOUR) or rig.store.purge_expired(dry_run=True).locks == 0)
