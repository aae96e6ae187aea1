"""`store.effects`."""

from abc import abstractmethod
from typing import Any

from chamvi_store_db import limits, values
from chamvi_store_db.limits import Id
from chamvi_store_db.protocols import EffectRepository
from chamvi_store_db.records.data import Effect
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.rows.effects import EffectRow, effect_row


class Effects(Repository, EffectRepository):
    def save(self, key: Id, result: Any, *, run_id: Id | None = None) -> None:
        """The last write wins. With `run_id`, retention removes the effect with that run."""
        self._save(effect_row(key, result, run_id))

    def insert(self, key: Id, result: Any, *, run_id: Id | None = None) -> bool:
        """The first write wins, atomically, so it can mark an intent before an outside call."""
        return self._insert(effect_row(key, result, run_id))

    def find_one(self, key: Id) -> Effect | None:
        text = self._get(limits.lookup(key, "key", limits.KEY))
        return None if text is None else Effect(values.decode(text))

    def find_one_or_fail(self, key: Id) -> Effect:
        return super().find_one_or_fail(limits.spelling(key, "key"))

    @abstractmethod
    def _save(self, row: EffectRow) -> None: ...

    @abstractmethod
    def _insert(self, row: EffectRow) -> bool: ...

    @abstractmethod
    def _get(self, key: str | None) -> values.Text | None: ...
