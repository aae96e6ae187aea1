"""Shorthands for the cases about `queue`."""

from typing import Any

from chamvi_store_db import Run
from chamvi_store_db.testing.contract.base import ids
from chamvi_store_db.testing.contract.conversations.base import ChatCases
from chamvi_store_db.testing.contract.samples import AGENT, TTL


class QueueBase(ChatCases):
    def submit(self, id: str = "run", agent: str = AGENT, **options: Any) -> Run:
        assert self.queue.submit(agent, id=id, **options).created is True
        return self.stored(id)

    def claim_all(self, **options: Any) -> list[Run]:
        runs: list[Run] = self.queue.claim_next("worker", TTL, **{"limit": 99, **options})
        return runs

    def due(self, **options: Any) -> list[str]:
        """Claims what is due, and gives the ids."""
        return ids(self.claim_all(**options))

    def start(self, id: str = "run", agent: str = AGENT, **options: Any) -> Run:
        """Submits a run and claims it, when no other of its agent is due."""
        self.submit(id, agent, **options)
        [run] = self.claim_all(agent=agent)
        assert run.id == id
        return run

    def drain(self) -> list[str]:
        """Completes one due run after another, and gives their ids."""
        done = []
        while runs := self.claim_all(limit=1):
            done.append(self.queue.finish(runs[0], "completed").id)
        return done

    def statuses(self, *run_ids: str) -> list[str]:
        return [self.stored(id).status for id in run_ids]
