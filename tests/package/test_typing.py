"""A user's program passes strict mypy, and its mistakes do not."""

import re
import subprocess
import sys

from tests.support.operators import ROOT

PROGRAM = """
import dataclasses
from datetime import timedelta

import chamvi_store_db.asyncio as aio
from chamvi_store_db import (
    TERMINAL, BuiltInStore, LockRepository, Queue, Run, RunStatus, Store,
    create_database_store, create_memory_store, create_store_engine,
)
from chamvi_store_db.database import DatabaseRunRepository
from chamvi_store_db.memory import MemoryRunRepository


class RedisLocks(LockRepository):
    def acquire(self, key: str, owner: str, ttl: timedelta) -> bool:
        return True

    def release(self, key: str, owner: str) -> None:
        pass


store = dataclasses.replace(create_database_store(create_store_engine("postgres://")), locks=RedisLocks())
memory: BuiltInStore = dataclasses.replace(create_memory_store(), locks=RedisLocks())
plain: Store = store
dataclasses.replace(store, locks=object())  # wrong
store.conversations.prune(dry_run=True)
with store.transaction() as view:
    view.runs.find_after(None, limit=1, status=TERMINAL)


def work(queue: Queue, run: Run) -> None:
    queue.finish(run, "completed")
    queue.finish(run, RunStatus.FAILED)
    queue.finish(run, "complete")  # wrong
    queue.finish(run, "queued")  # wrong
    store.runs.find(status=["queued", RunStatus.RUNNING])
    store.runs.find(status="qeued")  # wrong
    store.runs.update(run.id, expect_status=run.status, status="failed")
    store.runs.update(run.id, status="faild")  # wrong
    dataclasses.replace(run, status="done")  # wrong


async def work_async(run: Run) -> Run:
    await aio.create_memory_store().queue.finish(run, "complete")  # wrong
    return await aio.create_memory_store().queue.finish(run, "completed")
"""


def test_strict_mypy_finds_exactly_the_mistakes_in_a_users_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "program.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert {int(number) for number in re.findall(r"\.py:(\d+): error", report)} == wrong, report
