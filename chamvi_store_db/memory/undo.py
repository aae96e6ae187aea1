"""What a transaction of the memory store must put back. It costs what the transaction touches."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any


class UndoLog:
    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.saved: set[tuple[int, object]] = set()
        """The entries of tables that need no further saving until a savepoint begins or is rolled back."""

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        mark = len(self.steps)
        self.saved.clear()
        try:
            yield
        except BaseException:
            while len(self.steps) > mark:
                self.steps.pop()()
            self.saved.clear()
            raise


class LoggedTable(MutableMapping[Any, Any]):
    """A table that saves each entry before it is first handed out, since the caller may change it."""

    def __init__(self, table: dict[Any, Any], log: UndoLog) -> None:
        self._table = table
        self._log = log

    def __getitem__(self, key: Any) -> Any:
        self._save(key)
        return self._table[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._save(key)
        self._table[key] = value

    def __delitem__(self, key: Any) -> None:
        self._save(key)
        del self._table[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def _save(self, key: Any) -> None:
        table, log = self._table, self._log
        if (id(table), key) not in log.saved:
            log.saved.add((id(table), key))
            log.steps.append(
                partial(table.__setitem__, key, copy.copy(table[key]))
                if key in table
                else partial(table.pop, key, None)
            )
