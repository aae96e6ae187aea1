"""What the demo does and says. Each fact that it states is read back from the store."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, Final, TypeVar

from sqlalchemy import Engine

from chamvi_store_db import Run, Step, create_database_store, migrate_store
from chamvi_store_db.demo.agent import AGENT, DOOMED, LEASE, worker_of

T = TypeVar("T")
Process = subprocess.Popen[bytes]

RUN: Final = "run-1"
_PATIENCE: Final = 60


@contextmanager
def _process() -> Iterator[Process]:
    command = [sys.executable, "-m", "chamvi_store_db.demo.agent"]
    # In a session of its own, so that Ctrl-C reaches only the demo, which then cleans up in order.
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()
            process.wait()


class Story:
    def __init__(self, url: str, engine: Engine, schema: str, say: Callable[[str], None]) -> None:
        self.url, self.engine, self.schema, self.say = url, engine, schema, say
        self.store = create_database_store(engine, schema=schema)
        self.facts: dict[str, Any] = {"schema": schema}
        self.steps_shown = 0

    def tell(self) -> dict[str, Any]:
        with _process() as first, _process() as second:  # they load while we migrate
            self.migrate()
            self.take_in()
            self.begin(first)
            self.kill(first)
            self.resume(second)
        self.read_back()
        self.purge()
        return self.facts

    def migrate(self) -> None:
        self.facts["revisions"] = revisions = migrate_store(self.engine, schema=self.schema)
        version = ".".join(map(str, self.engine.dialect.server_version_info or ()))
        self.say(f"1. Migrate PostgreSQL {version}")
        self.note(f"Applied {', '.join(revisions)} in the new schema {self.schema}.")

    def take_in(self) -> None:
        self.heading("2. A webhook delivers one ticket twice")
        self.facts["deliveries"] = []
        for run_id in (RUN, "run-2"):
            claim = self.store.queue.submit(AGENT, {"order": 7}, id=run_id, key="ticket-1")
            self.facts["deliveries"].append({"created": claim.created, "run_id": claim.run_id})
            run = self.store.runs.find_one_or_fail(claim.run_id)
            if claim.created:
                self.note(f"{run.id} is {run.status}: {json.dumps(run.trigger.payload)}")
            else:
                self.note(f"The duplicate is refused: {run.trigger.idempotency_key} already has {run.id}.")

    def begin(self, worker: Process) -> None:
        self.heading(f"3. {DOOMED} runs the README's agent (shop, bank and model are scripted)")
        self.start(worker, DOOMED)
        waiting = self.watch(worker, lambda: self.run().waiting)
        self.note(f'{RUN} is {self.run().status} for an approval: "{waiting.title}"')
        self.store.queue.resume(RUN, waiting.approval_id, "yes")
        self.watch(worker, lambda: self.calls("reply") or None)
        self.note(f"{DOOMED} has paid, and is waiting for the model to write the reply.")

    def kill(self, worker: Process) -> None:
        self.heading(f"4. kill -9 {DOOMED}")
        worker.kill()
        self.facts["killed_by_signal"] = -worker.wait()
        self.facts["steps_at_kill"] = stored = len(self.store.steps.find(RUN))
        run = self.run()
        self.note(f"{RUN} is still {run.status}, under {worker_of(run)}'s claim of {LEASE.seconds} s.")
        self.note(f"{stored} steps are stored.")

    def resume(self, worker: Process) -> None:
        self.heading("5. The claim runs out, and worker-2 calls the agent from the top")
        self.note("Each stored step gives its result without running, so nobody is asked or")
        self.note("paid again.")
        self.start(worker, "worker-2")
        self.watch(worker, lambda: self.run().finished_at)

    def read_back(self) -> None:
        self.heading("6. Read it back")
        run, steps = self.run(), self.store.steps.find(RUN)
        payments = self.calls("refund")
        (artifact,) = self.store.artifacts.find(RUN)
        receipt = (self.store.artifacts.read(artifact.id) or b"").decode()
        self.facts |= {
            "status": run.status,
            "output": run.output,
            "steps": [{"index": step.index, "kind": step.kind, "by": self.author(step)} for step in steps],
            "payments": payments,
            "receipt": receipt,
        }
        self.note(f'run       {run.status}: "{run.output}"')
        self.note(f"steps     {len(steps)}, with {run.usage.input_tokens + run.usage.output_tokens} tokens")
        self.note(f"payments  {len(payments)}, made by {' and '.join(paid['by'] for paid in payments)}")
        self.note(f'artifact  {artifact.filename}: "{receipt}"')

    def purge(self) -> None:
        self.heading("7. Purge (an idempotency key lasts 7 days)")
        today = self.store.purge_expired().idempotency_keys
        later = datetime.now(UTC) + timedelta(days=8)
        keys = self.store.purge_expired(later).idempotency_keys
        runs = self.store.retention.purge_finished(later)
        self.facts["purged"] = {"idempotency_keys": today + keys, "runs": runs}
        self.note(f"Today, {today} keys have expired.")
        self.note(f"As of 8 days from now: deleted {keys} expired key and {runs} finished run.")

    def start(self, worker: Process, name: str) -> None:
        assert worker.stdin
        worker.stdin.write(json.dumps([self.url, self.schema, name]).encode() + b"\n")

    def watch(self, worker: Process, look: Callable[[], T | None]) -> T:
        """Shows the steps as they are stored, until `look` finds something."""
        give_up = time.monotonic() + _PATIENCE
        while worker.poll() is None and time.monotonic() < give_up:
            found = look()  # first, so that no step that came before it is missed
            for step in self.store.steps.find(RUN)[self.steps_shown :]:
                text = step.output if isinstance(step.output, str) else json.dumps(step.output)
                self.note(f"  step {step.index}  {self.author(step) or 'a person'}  {step.name:<14}  {text}")
                self.steps_shown += 1
            if found is not None:
                return found
            time.sleep(0.02)
        raise RuntimeError(f"the demo's worker stopped making progress while {RUN} was {self.run().status}")

    def calls(self, step: str) -> list[Any]:
        return [found.doc for found in self.store.state.find_documents("world", step)]

    def author(self, step: Step) -> str | None:
        """The last worker to call the step's function. An answer has none."""
        return max((call["by"] for call in self.calls(step.name or "")), default=None)

    def run(self) -> Run:
        return self.store.runs.find_one_or_fail(RUN)

    def heading(self, text: str) -> None:
        self.say("")
        self.say(text)

    def note(self, text: str) -> None:
        self.say(f"   {text}")
