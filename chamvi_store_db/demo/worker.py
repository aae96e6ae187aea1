"""A worker to copy into your service. It uses only the public API; docs/worker.md explains it.

An agent is a function that looks at `job.messages` and takes one step. The worker stores each step with
the transcript, so that any other worker can take the next one.
"""

import logging
import random
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from sqlalchemy.exc import SQLAlchemyError

from chamvi_store_db import (
    BuiltInStore,
    Checkpoint,
    Clock,
    InvalidRunStateError,
    Run,
    RunError,
    Step,
    Usage,
    ValidationError,
    WaitPoint,
    system_clock,
)

log = logging.getLogger("worker")


@dataclass(frozen=True)
class Did:
    """A step was taken, and `message` joins the transcript."""

    kind: Literal["llm", "tool", "wait"]
    message: Any
    name: str | None = None
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class Ask:
    """Wait for a person. The next step finds an "approval" message, whose answer is None on a timeout."""

    title: str
    tool_name: str
    tool_call_id: str
    timeout: timedelta


@dataclass(frozen=True)
class Done:
    output: Any = None


class Stopped(Exception):
    """The run was cancelled, so the step ends early."""


class Job:
    """One claim on one run."""

    def __init__(self, worker: "Worker", run: Run) -> None:
        self.worker, self.store = worker, worker.store
        self.run = run  # never read again: its claim is the fence, and a newer one would be another worker's
        self.usage, self.attempts = run.usage, run.attempts
        self.index = 0
        self.messages: list[Any] = []
        self.step_started_at = worker.clock.now()
        self.stop = threading.Event()
        """Set once the run is cancelled or taken over. A long step can watch it."""

    def effect_key(self, name: str) -> str:
        """The same on every try of this step, whichever worker makes it."""
        return f"{self.run.id}:{self.index}:{name}"

    def once(self, name: str, action: Callable[[str], Any]) -> Any:
        """Calls `action(key)` unless this step has recorded its result, and returns that result.

        A crash between the call and its record repeats the call: give `key` to the other system as its
        idempotency key.
        """
        key = self.effect_key(name)
        if recorded := self.store.effects.find_one(key):
            return recorded.result
        self.renew()  # effects are not fenced, so meet the fence just before starting one
        if self.stop.is_set():
            raise Stopped
        result = action(key)
        give_up = time.monotonic() + self.worker.lease.total_seconds()
        while True:  # the first write wins, so unlike a step, this is safe to send again
            try:
                self.store.effects.insert(key, result, run_id=self.run.id)
                return self.store.effects.find_one_or_fail(key).result
            except SQLAlchemyError:
                if time.monotonic() > give_up:
                    raise
                time.sleep(self.worker.poll.total_seconds())

    def renew(self, **progress: Any) -> None:
        """Extends the claim. Raises `InvalidRunStateError` if another worker has the run."""
        if self.store.queue.record_progress(self.run, renew=self.worker.lease, **progress).cancel_requested:
            self.stop.set()

    def load(self) -> None:
        if checkpoint := self.store.checkpoints.find_one(self.run.id):
            self.index, self.messages = checkpoint.step_index + 1, checkpoint.messages
        if waiting := self.run.waiting:  # the next checkpoint clears the answer, so it must hold it
            answer = {"role": "approval", "tool_call_id": waiting.tool_call_id, "answer": self.run.answer}
            self.record(Did("wait", answer, waiting.tool_name))

    def record(self, did: Did) -> None:
        """Never retry this: if only the reply was lost, the step would be stored twice."""
        id, now = self.run.id, self.worker.clock.now()
        self.messages.append(did.message)
        self.usage = Usage(
            self.usage.input_tokens + did.usage.input_tokens,
            self.usage.output_tokens + did.usage.output_tokens,
        )
        step = Step(
            run_id=id,
            index=self.index,
            kind=did.kind,
            name=did.name,
            output=did.message,
            started_at=self.step_started_at,
            finished_at=now,
        )
        checkpoint = Checkpoint(run_id=id, step_index=self.index, messages=self.messages, created_at=now)
        self.renew(steps=[step], checkpoint=checkpoint, usage=self.usage)
        self.index, self.attempts, self.step_started_at = self.index + 1, 0, now

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        over = threading.Event()

        def beat() -> None:
            while not over.wait(self.worker.lease.total_seconds() / 3):
                if self.worker.clock.now() - self.step_started_at >= self.worker.step_timeout:
                    continue  # a step that hangs must not hold its run for ever
                try:
                    self.renew()
                except InvalidRunStateError:
                    self.stop.set()
                    return
                except SQLAlchemyError as error:
                    log.warning("run %r missed a heartbeat: %s", self.run.id, error)

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()


@dataclass
class Worker:
    """Works on one run at a time. For more at once, start more processes."""

    store: BuiltInStore
    agents: Mapping[str, Callable[[Job], Did | Ask | Done]]
    notify: Callable[[Run], object] = lambda run: None
    """Gets each run that this worker has paused, released or ended. A crash can skip the call."""
    name: str = field(default_factory=socket.gethostname)
    lease: timedelta = timedelta(seconds=30)
    poll: timedelta = timedelta(seconds=1)
    step_timeout: timedelta = timedelta(minutes=15)
    backoff: timedelta = timedelta(seconds=5)
    max_attempts: int = 5
    clock: Clock = system_clock
    draining: bool = False

    def serve(self) -> None:
        """Works until SIGTERM or Ctrl-C, then ends the step in hand and gives its run back."""
        for number in (signal.SIGTERM, signal.SIGINT):
            # A plain flag: a handler that took a lock could interrupt the lock's holder.
            signal.signal(number, lambda *_: setattr(self, "draining", True))
        while not self.draining:
            try:
                if self.work_once():
                    continue
            except SQLAlchemyError as error:  # a claim that we hold runs out by itself
                log.warning("the database failed: %s", error)
            time.sleep(self.poll.total_seconds())

    def work_once(self) -> bool:
        """Takes one run as far as it goes. False if none is due."""
        claimed = self.store.queue.claim_next(self.name, self.lease, agent=list(self.agents))
        if not claimed:
            return False
        job = Job(self, claimed[0])
        try:
            try:
                with job.heartbeat():
                    run = self._advance(job)
            except Exception as error:
                run = self._recover(job, error)
        except InvalidRunStateError:  # taken over, or our last write did commit though its reply was lost
            log.warning("run %r is no longer this worker's", job.run.id)
            return True
        try:
            self.notify(run)
        except Exception:
            log.exception("the notification for run %r failed", run.id)
        return True

    def _advance(self, job: Job) -> Run:
        queue, run = self.store.queue, job.run
        if run.cancel_requested:
            return queue.finish(run, "cancelled")
        if run.attempts > self.max_attempts:  # decided before any of the agent's code can kill us too
            error = RunError("too_many_attempts", f"{self.max_attempts} claims in a row stored no step")
            return queue.finish(run, "failed", error=error)
        job.load()
        while not (job.stop.is_set() or self.draining):
            match self.agents[run.agent](job):
                case Did() as did:
                    job.record(did)
                case Ask() as ask:
                    return queue.pause(run, self._question(ask))
                case Done(output):
                    return queue.finish(run, "completed", output=output)
                case other:
                    raise TypeError(f"an agent returns Did, Ask or Done, not {type(other).__name__}")
        return queue.release(run)  # which ends the run if a cancel was requested

    def _question(self, ask: Ask) -> WaitPoint:
        return WaitPoint(
            approval_id=uuid.uuid4().hex,  # new each time, so that a late answer fits no later question
            title=ask.title,
            tool_name=ask.tool_name,
            tool_call_id=ask.tool_call_id,
            expires_at=self.clock.now() + ask.timeout,
        )

    def _recover(self, job: Job, error: Exception) -> Run:
        """Whether or not a failed write committed, the next claim goes on from what is stored."""
        if job.stop.is_set():
            return self.store.queue.release(job.run)
        log.warning("step %d of run %r failed", job.index, job.run.id, exc_info=error)
        # A value that the store refuses would be refused again, after repeating the effect that gave it.
        if isinstance(error, ValidationError) or job.attempts >= self.max_attempts:
            failure = RunError(type(error).__name__, str(error))
            return self.store.queue.finish(job.run, "failed", error=failure)
        doublings = min(max(job.attempts - 1, 0), 10)
        return self.store.queue.release(job.run, delay=self.backoff * 2**doublings * random.uniform(1, 1.5))
