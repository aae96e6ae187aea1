"""The commands that act on runs, and what the others show of the queue."""

import json
import logging
import sys
from datetime import UTC, datetime, timedelta

import pytest

import chamvi_store_db as api
from chamvi_store_db.cli import process
from chamvi_store_db.testing import ManualClock
from tests.support.operators import alembic, cli, engine_for, finish, role_url, start

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


@pytest.fixture
def clock():
    return ManualClock(datetime.now(UTC) - 3 * DAY)


@pytest.fixture
def shell(database_url, monkeypatch, capsys, caplog):
    """Runs a command in this process, which is quicker, and gives its output and its complaints."""
    monkeypatch.setenv("DATABASE_URL", database_url)
    caplog.set_level(logging.INFO, notices := "chamvi_store_db.migrations")  # both are restored afterwards
    monkeypatch.setattr(logging.getLogger(notices), "handlers", [])

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["chamvi-store", *arguments])
        assert process.run() == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else " ".join(out.split()), err.splitlines()

    return run


@pytest.fixture
def worker(store):
    worker = api.Worker(store)

    @worker.agent()
    def ask(job, options):
        job.step("plan", lambda: job.add_usage(api.Usage(1200, 34)), kind="llm")
        return job.ask("Refund?", body="Order 7", options=options)

    @worker.agent()
    def parent(job, _):
        return job.call("ask")

    @worker.agent()
    def nap(job, _):
        job.sleep(9 * DAY)

    @worker.agent()
    def flaky(job, _):
        job.step("divide", lambda: 1 / 0)

    @worker.agent(max_attempts=1)
    def mended(job, _):
        return 1 / job.run.retries

    return worker


def started(worker, store, *agents, payload=None):
    for agent in agents:
        store.queue.submit(agent, payload, id=agent)
    worker.run_until_idle()


def test_submit_prints_the_id_and_a_key_starts_one_run(shell, store):
    line = ["submit", "ask", '{"a": [1]}', "--key=k", "--label", "to=a=b", "--priority", "-5"]
    run_id, _ = shell(*line, "--concurrency-key", "c")
    run = store.runs.find_one(run_id)
    assert (run.trigger.payload, run.labels) == ({"a": [1]}, {"to": "a=b"})
    assert (run.priority, run.concurrency_key) == (-5, "c")
    assert shell(*line, "--json") == ({"created": False, "run_id": run_id}, [])
    assert "nothing new was queued" in shell(*line)[1][0]
    assert store.runs.find_one(shell("submit", "ask")[0]).trigger.payload is None


def test_submit_reads_standard_input(store, database_url, tmp_path):
    (tmp_path / "payload").write_text('"é"', encoding="utf-8")
    with (tmp_path / "payload").open() as payload:
        done = finish(start("chamvi_store_db", "submit", "a", "-", "--url", database_url, stdin=payload))
    assert store.runs.find_one(done.stdout.strip()).trigger.payload == "é"


def test_retry_goes_on_after_a_wrong_id_and_a_wrong_state(shell, store, worker, clock):
    started(worker, store, "mended", "ask")
    assert shell("retry", "nope", "ask", "mended", "mended", code=1) == (
        "Run mended is queued.",
        [
            "chamvi-store: run 'nope' was not found",
            "chamvi-store: run 'ask' is waiting, expected failed or cancelled",
        ],
    )
    clock.advance(4 * DAY)
    worker.run_until_idle()
    assert store.runs.find_one("mended").output == 1


def test_cancel_ends_asks_or_refuses(shell, store, worker):
    started(worker, store, "mended", "parent")
    store.queue.submit("busy", id="busy")
    store.queue.claim_next("w", 9 * DAY, agent="busy")
    report, complaints = shell("cancel", "mended", "parent", "--json", code=1)
    assert [(run["id"], run["status"]) for run in report["runs"]] == [("parent", "cancelled")]
    message = "run 'mended' has already failed"
    assert report["errors"] == [{"run_id": "mended", "code": "invalid_run_state", "message": message}]
    assert complaints == [f"chamvi-store: {message}"]
    assert [run.status for run in store.runs.find(parent="parent").data] == ["cancelled"]
    assert shell("cancel", "busy", "parent") == ("Run busy is asked to stop. Run parent is cancelled.", [])


@pytest.mark.parametrize(
    ("given", "stored"), [(["42"], "42"), (["42", "--json-answer"], 42), (["false", "--json-answer"], False)]
)
def test_an_answer_is_text_unless_it_is_said_to_be_json(shell, store, worker, given, stored):
    started(worker, store, "ask")
    assert shell("answer", "ask", *given) == ("Answered: Refund?", [])
    worker.run_until_idle()
    assert store.runs.find_one("ask").output == stored


def test_an_answer_needs_an_open_question_and_one_of_its_options(shell, store, worker):
    started(worker, store, "ask", "parent", "nap", payload=["yes", "no"])
    for run_id, says in ("ask", "'yes', 'no'"), ("parent", "other runs"), ("nap", "sleeping"), ("x", "found"):
        (line,) = shell("answer", run_id, "maybe", code=1)[1]
        assert says in line
    assert shell("answer", "ask", "yes", "--json")[0]["answer"] == "yes"
    assert "no open question" in shell("answer", "ask", "no", code=1)[1][0]


def test_limit_shows_sets_and_removes(shell, store):
    assert shell("limit", "a", "0")[0] == "a is limited to 0 runs at once."
    assert (shell("limit", "a", "--json")[0], store.queue.limits()) == ({"agent": "a", "limit": 0}, {"a": 0})
    assert (shell("limit", "a", "None")[0], store.queue.limits()) == ("a has no limit.", {})


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["submit", "a", "{order: 7}"], "the payload is not JSON"),
        (["answer", "a", "yes", "--json-answer"], "the answer is not JSON"),
        (["limit", "a", "many"], "or none"),
        (["limit", "a", "--", "-1"], "or none"),
        (["retry"], "RUN_ID"),
        (["runs", "--label", "tenant"], "KEY=VALUE"),
        (["runs", "--label", "a=1", "--label", "a=2"], "only one value"),
    ],
)
def test_bad_usage_changes_nothing(shell, store, arguments, says):
    assert says in shell(*arguments, code=2)[1][0]
    assert (store.runs.find().total, store.queue.limits()) == (0, {})


def test_runs_filters_by_label_parent_and_time(shell, store, clock):
    store.queue.submit("a", id="old", labels={"tenant": "x", "tier": "1"})
    clock.advance(2 * DAY)
    store.queue.submit("a", id="new", labels={"tenant": "x"}, parent=store.runs.find_one("old"))

    def ids(*arguments):
        return [run["id"] for run in shell("runs", "--json", *arguments)[0]]

    assert ids("--label", "tenant=x") == ["new", "old"]
    assert ids("--label", "tenant=x", "--label", "tier=1") == ["old"]
    assert ids("--parent", "old") == ids("--since", "2d") == ["new"]


def test_show_has_the_question_the_children_the_last_error_and_usage(shell, store, worker):
    started(worker, store, "ask", "parent", "flaky", payload=["yes", "no"])
    shown = shell("show", "ask")[0]
    assert "Question Refund? Details Order 7 Options yes, no" in shown
    assert "1,200 34 #" in shown
    (child,) = shell("show", "parent", "--json")[0]["children"]
    assert f"CHILD AGENT STATUS AGE TOOK {child['id']} ask waiting" in shell("show", "parent")[0]
    assert "Parent parent (parent)" in shell("show", child["id"])[0]
    assert "Last error ZeroDivisionError: division by zero" in shell("show", "flaky")[0]


def test_show_counts_the_children_that_it_leaves_out(shell, store):
    parent = store.runs.find_one(store.queue.submit("a").run_id)
    for _ in range(52):
        store.queue.submit("b", parent=parent)
    assert "And 2 more" in shell("show", parent.id)[0]


def test_show_follows_a_run_to_its_end(store, worker, database_url):
    started(worker, store, "ask")
    line = ["chamvi_store_db", "show", "ask", "--follow", "--url", database_url]
    as_text, as_json = start(*line), start(*line, "--json")
    assert any("plan" in each for each in as_text.stdout)
    store.queue.resume("ask", store.runs.find_one("ask").waiting.approval_id, "fine")
    worker.run_until_idle()
    rest = " ".join(as_text.stdout.read().split())
    assert rest == "Step 1, wait, 0ms: Refund? Status completed Tokens 1,200 in, 34 out Output fine"
    finish(as_text)
    assert json.loads(finish(as_json).stdout)["run"]["output"] == "fine"


def test_purge_deletes_old_streams(shell, store, clock):
    store.streams.append("old", [b"x"])
    clock.advance(2 * DAY)
    store.streams.append("new", [b"x"])
    assert shell("purge", "--streams-before", "2d", "--dry-run", "--json")[0]["streams"] == 1
    assert "1 stream." in shell("purge", "--streams-before", "2d")[0]
    assert shell("purge", "--streams-before", "0s", "--json")[0]["streams"] == 1


def test_status_leaves_out_runs_that_are_scheduled_or_blocked(shell, store):
    queue = store.queue
    queue.submit("a", concurrency_key="k")
    queue.claim_next("w", 9 * DAY)
    queue.submit("a", concurrency_key="k")
    queue.submit("a", concurrency_key="k", delay=HOUR)
    queue.submit("a", delay=9 * DAY)
    assert shell("status", "--json")[0]["oldest_queued_seconds"] is None
    for days, key in (2, None), (1, "free"):  # their age begins when they fall due
        queue.submit("a", concurrency_key=key, delay=days * DAY)
        assert round(shell("status", "--json")[0]["oldest_queued_seconds"] / 86_400) == 3 - days


def test_status_has_a_row_for_each_agent(shell, store, worker, clock):
    started(worker, store, "ask")  # whose tokens are older than a day
    clock.advance(3 * DAY - HOUR)
    started(worker, store, "parent")
    store.queue.submit_many("bulk", range(4))
    done, _ = store.queue.claim_next("w", DAY, agent="bulk", limit=2)
    store.queue.claim_next("dead", HOUR / 2, agent="bulk")
    store.queue.record_progress(done, usage=api.Usage(5, 6))
    store.queue.finish(done, "completed")
    store.queue.set_limit("held", 0)
    assert [tuple(row.values()) for row in shell("status", "--json")[0]["agents"]] == [
        ("ask", 0, 0, 2, None, 1200, 34),
        ("bulk", 2, 1, 0, None, 5, 6),
        ("held", 0, 0, 0, 0, 0, 0),
        ("parent", 0, 0, 1, None, 0, 0),
    ]
    assert "ask 0 0 2 - 1,200 34" in shell("status")[0]


def test_status_has_the_oldest_snapshot_even_if_its_session_is_hidden(shell, store, postgres, database_url):
    reader = role_url(postgres, database_url, "GRANT SELECT ON ALL TABLES IN SCHEMA public TO {0}")
    with engine_for(database_url).begin() as holder:
        holder.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT pg_sleep(0.05)")
        for _ in range(3):
            store.queue.submit("a")
        own, hidden = shell("status", "--json")[0], shell("status", "--json", "--url", reader)[0]
        assert "transactions behind" in shell("status")[0]
    assert own["oldest_snapshot_seconds"] > 0
    assert (hidden["oldest_snapshot_seconds"], hidden["oldest_snapshot_transactions"] >= 3) == (None, True)


def test_status_works_before_an_upgrade(empty_url):
    alembic("upgrade", "0001", env={"DATABASE_URL": empty_url})
    assert "pending: run `chamvi-store migrate`" in cli("status", "--url", empty_url).stdout
