"""`chamvi-store worker`."""

import signal
import subprocess
import sys

import click
import pytest

from chamvi_store_db import create_database_store
from chamvi_store_db.cli.commands import app
from tests.support.operators import ROOT, finish
from tests.worker.rig import eventually

APP = """
import pathlib, time
from {module} import Worker, create_database_store, create_store_engine

worker = Worker(create_database_store(create_store_engine({url!r})))

def slow():
    pathlib.Path("began").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return "stored"

@worker.agent()
{prefix}def agent(job, payload):
    {wait}job.step("slow", slow)
    {wait}job.sleep(__import__("datetime").timedelta(days=1))
"""
FACES = {
    "sync": {"module": "chamvi_store_db", "prefix": "", "wait": ""},
    "async": {"module": "chamvi_store_db.asyncio", "prefix": "async ", "wait": "await "},
}


def test_it_runs_a_worker_of_the_current_directory_and_exits_0_after_a_drain(
    face, engine, database_url, tmp_path, monkeypatch
):
    (tmp_path / "service.py").write_text(APP.format(url=database_url, **FACES[face]))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    store = create_database_store(engine)
    id = store.queue.submit("agent").run_id
    # As for the installed script, -P keeps the current directory off the path.
    command = [sys.executable, "-P", "-m", "chamvi_store_db", "worker", "service:worker"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            eventually((tmp_path / "began").exists, seconds=60)
            process.send_signal(signal.SIGTERM)
            (tmp_path / "go").touch()
            finish(process)
        finally:
            process.kill()
    assert store.runs.find_one(id).claim is None
    assert [step.output for step in store.steps.find(id)] == ["stored"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("service", "MODULE:NAME"),
        ("absent.module:worker", "no module 'absent.module'"),
        ("json:worker", "has no 'worker'"),
        ("json.py:loads", "must be a Worker, not function"),
        ("broken_service:worker", "raised ModuleNotFoundError as it was imported"),
    ],
)
def test_what_is_no_worker_is_explained(target, message, tmp_path, monkeypatch):
    (tmp_path / "broken_service.py").write_text("import its_missing_dependency")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(click.ClickException, match=message):
        app.main(["worker", target], standalone_mode=False)
