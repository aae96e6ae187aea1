"""Each command as a process."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from contextlib import suppress
from dataclasses import fields, replace
from datetime import UTC, datetime, timedelta

import pytest

import chamvi_store_db as api
from chamvi_store_db.migrations import runner
from chamvi_store_db.testing import ManualClock
from tests.support.operators import cli, finish, migration_lock, role_url, sql, start, structure, tables

ALL = list(runner.history())
SECOND, DAY = timedelta(seconds=1), timedelta(days=1)
HOSTILE = "[bold red]x[/] :smile: \x1b[2J\x9b\u202e\n"


def make_run(id, at, status="queued", agent="support", **more):
    trigger = api.Trigger(
        id=id, agent=agent, trigger="message", channel="chat", payload={"q": 1}, received_at=at
    )
    return api.Run(id=id, agent=agent, status=status, trigger=trigger, created_at=at, updated_at=at, **more)


def on_terminal(*arguments):
    """What an 80-column terminal is sent, less its colours."""
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (24, 80))
    env = {"TERM": "xterm", "COLUMNS": "80"}
    process = start("chamvi_store_db", *arguments, env=env, stdin=slave, stdout=slave, stderr=slave)
    os.close(slave)
    seen = b""
    with suppress(OSError):  # how Linux ends a terminal's output
        while chunk := os.read(master, 4096):
            seen += chunk
    os.close(master)
    assert process.wait() == 0
    return re.sub(r"\x1b\[[\d;]*m", "", seen.decode())


@pytest.fixture
def clock():
    return ManualClock(datetime.now(UTC) - 40 * DAY)


@pytest.fixture
def url(store, clock, database_url):
    """A store as it was left 40 days ago, but for one run that has just finished."""
    then = clock.now()
    store.runs.insert(make_run("old", then, "completed", started_at=then, finished_at=then + 4 * SECOND))
    store.runs.insert(make_run("stuck", then + SECOND, "running", claim=api.Claim("w1", then + DAY)))
    store.runs.insert(make_run("next", then + 2 * SECOND, agent="mailer"))
    store.runs.insert(make_run("new", then + 39 * DAY, "failed", error=api.RunError("boom", "it broke")))
    step = api.Step(
        run_id="old", index=0, kind="llm", name="plan", started_at=then, finished_at=then + SECOND
    )
    store.steps.insert(step)
    store.steps.insert(
        replace(step, index=1, kind="tool", name="search", finished_at=then + SECOND / 4, error="no")
    )
    store.checkpoints.save(api.Checkpoint(run_id="old", step_index=1, messages=["a", "b"], created_at=then))
    file = api.Artifact(
        id="a1", run_id="old", agent="support", media_type="text/csv", size=2000, created_at=then
    )
    store.artifacts.insert(replace(file, filename="report.csv"), b"x" * 2000)
    for name, ttl in ("expired", DAY), ("live", 99 * DAY):
        store.idempotency.claim("scope", name, "next", ttl)
        store.locks.acquire(name, "w1", ttl)
    return database_url


def report(*arguments, code=0):
    done = cli(*arguments, "--json", code=code)
    assert done.stderr == ""
    return json.loads(done.stdout)


def test_migrate_applies_what_check_reports(postgres, empty_url):
    url = role_url(postgres, empty_url, "GRANT CREATE ON DATABASE {0} TO {0}")
    where = ["--url", url, "--schema", "Tenant-A"]
    assert report("migrate", "--check", *where, code=1) == {"pending": ALL}
    assert not tables(empty_url, "Tenant-A")
    assert report("migrate", *where) == {"applied": ALL}
    assert "up to date" in cli("migrate", "--check", "--schema", "Tenant-A", env={"DATABASE_URL": url}).stdout
    assert report("status", *where)["revision"] == ALL[-1]


def test_migrate_says_that_it_waits_and_can_be_interrupted(empty_url):
    with migration_lock(empty_url):
        process = start("chamvi_store_db", "migrate", "--url", empty_url)
        assert "waiting for the migration lock" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "interrupted" in finish(process, 1).stderr
    assert not tables(empty_url)


def test_migrate_prints_sql_that_an_administrator_can_run(empty_url, database_url):
    script = cli("migrate", "--sql").stdout
    assert report("migrate", "--sql").keys() == {"sql"}
    sql(empty_url, script)
    assert structure(empty_url) == structure(database_url)
    assert report("migrate", "--url", empty_url) == {"applied": []}


def test_status_counts_the_queue_and_what_has_expired(url):
    status = report("status", "--url", url)
    assert {name: count for name, count in status["runs"].items() if count} == dict.fromkeys(
        ["queued", "running", "completed", "failed"], 1
    )
    assert round(status["oldest_queued_seconds"] / 86_400) == 40
    assert (status["expired_claims"], status["expired_idempotency_keys"], status["expired_locks"]) == (
        1,
        1,
        1,
    )
    assert status["table_bytes"]["chamvi_runs"] > 0
    assert re.search(r"Expired claims +1 running run\n", cli("status", "--url", url).stdout)


def test_purge_alone_spares_runs_and_what_is_live(url, store):
    assert report("purge", "--url", url) == {"idempotency_keys": 1, "locks": 1, "runs": 0}
    assert store.runs.find().total == 4
    assert cli("purge", "--url", url).stdout == "Deleted 0 idempotency keys and 0 locks.\n"
    assert sql(url, "SELECT key FROM chamvi_locks") == [("live",)]


def test_a_dry_run_reports_the_same_and_neither_deletes_nor_waits(url, store):
    identity = api.ConversationIdentity(agent="a", channel="c", account="a", chat="c", audience="d")
    scope, chats = store.conversations.resolve(identity), store.conversations
    for run_id in ("old", "stuck"):  # only the first is settled
        chats.begin_turn(scope, run_id, "hello")
        source = api.NoteSource(run_id=run_id, tool_call_id="c", step_index=0)
        chats.apply_note(scope, api.SetNote(id=run_id, input_hash="h", source=source, key="k", text="t"))
        chats.end_turn(scope, run_id)
    everything = ["--finished-before", "30d", "--conversations"]
    unnamed = report("purge", "--url", url, "--conversations", "--dry-run")
    assert unnamed["conversations"] == {"items": 0, "notes": 0, "receipts": 1}
    everything += ["--keep-history", "30d"]
    read_only = f"{url}&options=-cdefault_transaction_read_only%3Don"  # which refuses row locks too
    expected = {"idempotency_keys": 1, "locks": 1, "runs": 1}
    expected["conversations"] = {"items": 2, "notes": 0, "receipts": 1}
    assert report("purge", "--url", read_only, *everything, "--dry-run") == expected
    longer = report(
        "purge", "--url", url, *everything, "--dry-run", "--keep-history", "90d", "--keep-items", "1"
    )
    assert longer["conversations"] == {"items": 1, "notes": 0, "receipts": 0}
    assert report("purge", "--url", url, *everything) == expected
    assert [run.id for run in store.runs.find().data] == ["stuck", "next", "new"]


def test_runs_lists_the_newest_first_and_filters(url):
    def ids(*arguments):
        return [run["id"] for run in report("runs", "--url", url, *arguments)]

    assert ids() == ["new", "next", "stuck", "old"]
    assert ids("--status", "FAILED, Queued", "--status", "running", "--agent", "support") == ["new", "stuck"]
    assert re.fullmatch(
        r"RUN .*\nnew +support +failed +1d 00h +-\n", cli("runs", "--url", url, "--limit=1").stdout
    )


def test_runs_stops_at_twenty(store, clock, database_url):
    assert cli("runs", "--url", database_url).stdout == "No runs.\n"
    for n in range(21):
        store.runs.insert(make_run(str(n), clock.now()))
    assert len(report("runs", "--url", database_url)) == 20


def test_show_gives_the_records_by_their_field_names(url, clock):
    shown = report("show", "old", "--url", url)
    assert list(shown["run"]) == [field.name for field in fields(api.Run)]
    assert datetime.fromisoformat(shown["run"]["trigger"]["received_at"]) == clock.now()
    assert [step["name"] for step in shown["steps"]] == ["plan", "search"]
    assert (shown["checkpoint"]["messages"], shown["artifacts"][0]["id"]) == (["a", "b"], "a1")


def test_show_draws_a_timeline(url):
    shown = " ".join(cli("show", "old", "--url", url).stdout.split())
    assert (
        "0 llm +0ms 1.0s ################ plan 1 tool +0ms 250ms ####............ search failed: no" in shown
    )
    assert "step 1, 2 messages" in shown
    assert "a1 report.csv text/csv 2.0 kB" in shown


def test_show_of_an_unknown_run_fails(database_url):
    done = cli("show", "nope", "--url", database_url, "--json", code=1)
    assert (done.stdout, "'nope' was not found" in done.stderr) == ("", True)


def test_stored_text_is_printed_as_text_and_fits_a_terminal(store, clock, database_url):
    now = clock.now()
    error = api.RunError(HOSTILE, "\0\ud83d" + "long " * 999)
    store.runs.insert(make_run(HOSTILE, now, agent=HOSTILE, output={HOSTILE: 1}, error=error))
    store.steps.insert(
        api.Step(run_id=HOSTILE, index=0, kind="llm", name=HOSTILE, started_at=now, finished_at=now)
    )
    for command in (["runs"], ["show", HOSTILE]):
        shown = on_terminal(*command, "--url", database_url)
        assert "[bold red]x[/] :smile:" in shown
        assert all(line.isprintable() and len(line) <= 80 for line in shown.split("\r\n"))
    assert report("show", HOSTILE, "--url", database_url)["run"]["error"]["message"] == error.message


def test_text_that_the_terminal_cannot_encode_is_escaped(store, clock, database_url):
    store.runs.insert(make_run("日", clock.now()))
    assert "\\u65e5" in cli("runs", "--url", database_url, env={"PYTHONIOENCODING": "ascii"}).stdout


def test_long_work_shows_progress_on_a_terminal(database_url):
    assert "Purging" in on_terminal("purge", "--url", database_url)


def test_a_reader_that_leaves_early_causes_no_noise(url):
    process = start("chamvi_store_db", "runs", "--url", url)
    process.stdout.close()
    assert process.stderr.read() == ""
    process.wait()


def test_the_demo_ignores_database_url():
    done = cli("demo", "--json", env={"DATABASE_URL": "not a url"})
    assert json.loads(done.stdout)


def test_importing_the_package_loads_no_tools():
    program = (
        "import sys, chamvi_store_db, chamvi_store_db.asyncio, chamvi_store_db.testing; print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert not {"alembic", "pytest", "click", "rich", "humanize", "pytimeparse2"} & set(loaded.split())
