"""Tells that the items of a stored list are as they were, so that a checkpoint can leave them out."""

from collections import defaultdict
from itertools import chain, filterfalse
from typing import Any

from chamvi_store_db import limits
from chamvi_store_db.integrations.langgraph.layout import Link
from chamvi_store_db.transcripts.remembered import (
    MOST_OBJECTS,
    Reader,
    Remembered,
    UntrackableError,
    state_of,
)
from chamvi_store_db.values.pydantic_fields import SCALARS, is_model_class


class Items(Remembered):
    count = 0
    size = 0
    link: Link | None = None

    def __init__(self) -> None:
        super().__init__()
        self._empty: list[Any] = []
        """Most containers in a message are empty, and one look at each tells whether it still is."""

    def starts(self, messages: list[Any], count: int) -> bool:
        return not any(self._empty) and super().starts(messages, count)

    def watch(self, items: list[Any]) -> bool:
        """`add`, for items that nobody else has yet. They need no copy, so each level is taken in bulk."""
        self._messages += items
        self.objects += len(items)
        level, levels = items, limits.VALUE_DEPTH
        try:
            while level and (levels := levels - 1):
                kinds = defaultdict(list)
                for value in level:
                    kinds[type(value)].append(value)
                level = []
                for kind in kinds.keys() - SCALARS:
                    level += self._hold_all(kind, kinds[kind], levels)
        except (UntrackableError, RecursionError, AttributeError):
            return False
        return not level

    def _hold_all(self, kind: Any, values: list[Any], levels: int) -> list[Any]:
        """Gives what is inside them, if that is still to be remembered."""
        readers: list[Reader]
        if kind in (dict, list, set):
            self._empty += filterfalse(None, values)
            values = list(filter(None, values))
            self._lengths += (lengths := list(map(len, values)))
            readers = [iter, dict.values] if kind is dict else [iter]
            self.objects += len(readers) * sum(lengths)
        elif is_model_class(kind) and (state := state_of(kind)):
            readers = [state.read]
            self.objects += len(state.names) * len(values)
        else:
            self._copies(values, levels)
            return []
        if self.objects > MOST_OBJECTS:
            raise UntrackableError
        inside: list[Any] = []
        for reader in readers:
            containers, held = self._groups.setdefault(reader, ([], []))
            containers += values
            held += (found := list(chain.from_iterable(map(reader, values))))
            inside += found
        return inside

    def _copy(self, value: Any, levels: int) -> Any:
        if (kind := type(value)) is list and not value:
            self._empty.append(value)
            return []
        copy = super()._copy(value, levels)
        return set(copy) if kind is set else copy  # a serde would store the name of a subclass

    def _copy_dict(self, value: dict[Any, Any], levels: int) -> dict[Any, Any]:
        if value:
            return super()._copy_dict(value, levels)
        self._empty.append(value)
        return {}
