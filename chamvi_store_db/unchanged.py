"""Tells that messages are as they were, without reading their text.

Strings and numbers cannot change. So a message is unchanged if each container in it still holds the very
same objects in the same order. That takes a few C loops over pointers, however long the texts are, and
unlike `==` it tells `1`, `1.0` and `True` apart.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import chain
from operator import attrgetter, is_
from typing import Any, Final
from uuid import UUID

from chamvi_store_db import objects

Reader = Callable[[Any], Iterable[Any]]

_MOST_OBJECTS: Final = 500_000
_IMMUTABLE: Final = (str, int, float, type(None), date, time, timedelta, UUID, Decimal)
_MODEL_STATE: Final = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


@functools.lru_cache(1024)
def _readers(kind: Any) -> tuple[Reader, ...] | None:
    """What gives everything that decides the JSON form of such an object. `None` if that is not known."""
    if kind is dict:
        return iter, dict.values
    if kind in (list, tuple, set):
        return (iter,)
    if issubclass(kind, Enum):
        return (attrgetter("value", "name"),)
    if issubclass(kind, _IMMUTABLE):
        return ()
    if objects.is_model_class(kind):
        return (attrgetter(*_MODEL_STATE),)
    if issubclass(kind, list | tuple | Mapping):
        return None
    if dataclasses.is_dataclass(kind):  # a computed field of pydantic's can read any attribute
        names = [field.name for field in dataclasses.fields(kind)]
        names += ["__dict__"] if hasattr(kind, "__pydantic_serializer__") else []
        return (attrgetter("__doc__", "__doc__", *names),)  # with two names or more, it gives a tuple
    return None


class Remembered:
    """Holds on to messages, and to what each container in them held. It never changes or hands out any."""

    def __init__(self) -> None:
        self.objects = 0
        self._messages: list[Any] = []
        self._groups: dict[Reader, tuple[list[Any], list[Any]]] = {}
        self._lengths: list[int] = []

    def add(self, messages: list[Any]) -> "Remembered | None":
        """`None`, and of no more use, if they hold too much, or what could change unnoticed."""
        self._messages += messages
        pending = list(messages)
        try:
            for value in pending:  # which grows meanwhile
                kind: Any = type(value)
                if kind is str:
                    continue
                readers = _readers(kind)
                if readers is None or self.objects + len(pending) > _MOST_OBJECTS:
                    return None
                for reader in readers:
                    containers, held = self._groups.get(reader) or self._groups.setdefault(reader, ([], []))
                    inside = list(reader(value))
                    containers.append(value)
                    held += inside
                    pending += inside
                    if reader is iter:
                        self._lengths.append(len(inside))
        except AttributeError:  # a dataclass field that was never set
            return None
        self.objects += len(pending)
        return self

    def starts(self, messages: list[Any], count: int) -> bool:
        """Whether `count` messages are remembered, and are the first of these, unchanged."""
        if not len(self._messages) == count <= len(messages) or not all(map(is_, self._messages, messages)):
            return False
        try:
            return list(map(len, self._groups.get(iter, ((),))[0])) == self._lengths and all(
                all(map(is_, held, chain.from_iterable(map(reader, containers))))
                for reader, (containers, held) in list(self._groups.items())
            )
        except AttributeError:
            return False
