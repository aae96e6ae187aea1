"""`store.steps`."""

from abc import abstractmethod

from chamvi_store_db import limits
from chamvi_store_db.errors import RunNotFoundError
from chamvi_store_db.protocols import StepRepository
from chamvi_store_db.records.runs import Step
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.rows.steps import StepRow, step_row, to_step


class Steps(Repository, StepRepository):
    def insert(self, step: Step) -> None:
        """Appends a step. Equal indexes and gaps are allowed."""
        if not self._insert(step_row(step)):
            raise RunNotFoundError(step.run_id)

    def find(self, run_id: str) -> list[Step]:
        """The run's steps by index, then by insertion."""
        return [to_step(row) for row in self._list(limits.lookup(run_id, "run_id", limits.ID))]

    @abstractmethod
    def _insert(self, row: StepRow) -> bool:
        """`False` for an unknown run."""

    @abstractmethod
    def _list(self, run_id: str | None) -> list[StepRow]: ...
