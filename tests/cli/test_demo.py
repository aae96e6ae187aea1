"""`chamvi-store demo`, as a process."""

import ast
import inspect
import json
import signal

import pytest

from chamvi_store_db.demo.agent import support
from tests.examples.test_docs import program
from tests.support.operators import ROOT, cli, finish, role_url, sql, start, wait_until

CATALOG = "SELECT nspname FROM pg_namespace UNION SELECT relname FROM pg_class ORDER BY 1"
OTHERS = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


def test_the_demo_runs_the_readmes_agent():
    def body(source):
        (agent,) = (node for node in ast.parse(source).body if getattr(node, "name", None) == "support")
        return list(map(ast.dump, agent.body))

    assert body(inspect.getsource(support)) == body(program(ROOT / "README.md"))


def test_the_demo_tells_its_story_in_80_columns():
    done = cli("demo")
    assert max(map(len, done.stdout.splitlines())) <= 80
    for fact in ("duplicate is refused", "kill -9", "step 3  worker-2", "completed", "1, made by worker-1"):
        assert fact in done.stdout
    assert done.stderr == ""


def test_a_second_worker_finishes_the_run_without_paying_again_and_the_database_stays_as_it_was(
    postgres, database_url
):
    before = sql(database_url, CATALOG)
    url = role_url(postgres, database_url, "GRANT CREATE ON DATABASE {0} TO {0}")
    facts = json.loads(cli("demo", "--url", url, "--json").stdout)
    assert facts["deliveries"] == [{"created": created, "run_id": "run-1"} for created in (True, False)]
    assert (facts["killed_by_signal"], facts["steps_at_kill"]) == (signal.SIGKILL, 3)
    workers = ["worker-1", None, "worker-1", "worker-2"]
    assert [(step["index"], step["by"]) for step in facts["steps"]] == list(enumerate(workers))
    (payment,) = facts["payments"]
    assert payment["by"] == "worker-1"
    assert payment["id"] in facts["receipt"]
    assert (facts["status"], facts["purged"]) == ("completed", {"idempotency_keys": 1, "runs": 1})
    assert sql(database_url, CATALOG) == before
    assert sql(database_url, "SELECT FROM chamvi_runs") == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_an_interrupted_demo_drops_its_schema_and_leaves_no_worker(empty_url, number):
    before = sql(empty_url, CATALOG)
    demo = start("chamvi_store_db", "demo", "--url", empty_url)
    next(line for line in demo.stdout if "step 0" in line)
    demo.send_signal(number)
    assert "interrupted" in finish(demo, code=1).stderr
    assert sql(empty_url, CATALOG) == before
    wait_until(lambda: not sql(empty_url, OTHERS))
