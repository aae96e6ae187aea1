"""Tells that messages are as they were, without reading their text.

Strings and numbers cannot change. So a message is unchanged if each container in it still holds the very
same objects in the same order. That takes a few C loops over pointers, however long the texts are, and
unlike `==` it tells `1`, `1.0` and `True` apart.

Another thread may edit a message at any moment. So each container is read once, and that one reading is
both remembered and put into a private copy. The caller encodes the copy, never the original.

A `bytearray` or an array changes with no object replaced, so its bytes are remembered and compared. A view of
another kind of buffer is not held, since that would keep the buffer from being resized or closed. Messages
that cannot be tracked are all encoded on each save, which finds what is new by the digest.
"""

import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import chain
from operator import attrgetter, is_
from pathlib import PurePath
from types import MemberDescriptorType
from typing import Any, Final, NamedTuple
from uuid import UUID

from chamvi_store_db import limits
from chamvi_store_db.values import pydantic_fields, standard_forms
from chamvi_store_db.values.pydantic_fields import SCALARS

Reader = Callable[[Any], Iterable[Any]]

MOST_OBJECTS: Final = 500_000
OBJECT_BYTES: Final = 48
"""About what each remembered object takes."""
_IMMUTABLE: Final = (str, bytes, int, float, type(None), date, time, timedelta, UUID, Decimal, PurePath)
_IMMUTABLE_BY_NAME: Final = frozenset(
    {"numpy.number", "numpy.bool", "numpy.bool_", "numpy.datetime64", "pandas.NAType"}
)
_MODEL_STATE: Final = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


class UntrackableError(Exception):
    """The messages hold too much, or something that could change unnoticed."""


class _SetInOrder(set[Any]):
    """A copy of a set that keeps the order of the original, in which pydantic-ai has put it into a prompt."""

    def __init__(self, members: list[Any]) -> None:
        super().__init__(members)
        self._members = members

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members)


class _State(NamedTuple):
    """The attributes that decide an object's JSON form."""

    names: tuple[str, ...]
    read: Reader


@functools.lru_cache(1024)
def state_of(kind: Any) -> _State | None:
    if issubclass(kind, list | tuple | Mapping) or hasattr(kind, "__del__"):  # a copy would run it too
        return None
    if pydantic_fields.is_model_class(kind):
        return _State(_MODEL_STATE, attrgetter(*_MODEL_STATE))
    if not dataclasses.is_dataclass(kind):
        return None
    names = ["__dict__"] if kind.__dictoffset__ else []  # type: ignore[union-attr]
    for field in dataclasses.fields(kind):
        declared = inspect.getattr_static(kind, field.name, None)
        if isinstance(declared, MemberDescriptorType):  # a slot
            names.append(field.name)
        elif hasattr(declared, "__get__"):  # computed, from who knows what
            return None
    if len(names) > 1:  # only then does attrgetter give a tuple
        return _State(tuple(names), attrgetter(*names))
    return _State(tuple(names), lambda value: [getattr(value, name) for name in names])


def _is_plain_array(value: Any) -> bool:
    """A subclass, such as a masked array, holds more than its bytes."""
    return type(value).__name__ == "ndarray" and standard_forms.is_a(value, "numpy.ndarray")


def _contents(buffer: Any) -> object:
    return bytes(buffer) if type(buffer) is bytearray else (buffer.dtype, buffer.shape, buffer.tobytes())


class Remembered:
    """Holds on to messages, and to what each container in them held. It never changes or hands out any."""

    def __init__(self) -> None:
        self.objects = 0
        self._messages: list[Any] = []
        self._groups: dict[Reader, tuple[list[Any], list[Any]]] = {iter: ([], []), dict.values: ([], [])}
        self._lengths: list[int] = []
        self._buffers: list[tuple[Any, object]] = []
        self._owners: set[int] = set()  # the arrays that those keep alive

    def add(self, messages: list[Any]) -> "tuple[Remembered | None, list[Any]]":
        """Itself and a copy of what it now remembers, or `None` and the messages if it cannot track them."""
        self._messages += messages
        try:
            return self, self._copies(messages, limits.VALUE_DEPTH)
        except (UntrackableError, RecursionError, AttributeError):  # the last for a slot that is not set
            return None, messages

    def starts(self, messages: list[Any], count: int) -> bool:
        """Whether `count` messages are remembered, and are the first of these, unchanged."""
        if not len(self._messages) == count <= len(messages) or not all(map(is_, self._messages, messages)):
            return False
        if self._buffers and any(_contents(buffer) != held for buffer, held in self._buffers):
            return False
        try:
            return list(map(len, self._groups[iter][0])) == self._lengths and all(
                all(map(is_, held, chain.from_iterable(map(reader, containers))))
                for reader, (containers, held) in list(self._groups.items())
            )
        except (AttributeError, RuntimeError):  # an attribute is gone, or a dict grew under the look
            return False

    def _copies(self, values: list[Any], levels: int) -> list[Any]:
        self.objects += len(values)
        if not levels or self.objects > MOST_OBJECTS:
            raise UntrackableError
        return [value if type(value) in SCALARS else self._copy(value, levels - 1) for value in values]

    def _copy(self, value: Any, levels: int) -> Any:
        kind: Any = type(value)
        if kind is dict:
            return self._copy_dict(value, levels)
        if kind in (list, tuple, set, frozenset, deque):
            if len(value) > MOST_OBJECTS:
                raise UntrackableError
            reading = list(value)
            self._lengths.append(len(reading))
            members = self._hold(iter, value, reading, levels)
            if kind is set:
                return _SetInOrder(members)
            if kind is frozenset and all(map(is_, members, reading)):
                return value
            return kind(members)
        if kind is bytearray or _is_plain_array(value):
            return self._copy_buffer(value)
        if issubclass(kind, Enum):
            if isinstance(value.value, _IMMUTABLE):
                return value
        elif issubclass(kind, _IMMUTABLE) or _IMMUTABLE_BY_NAME & standard_forms.lineage(kind):
            return value
        elif state := state_of(kind):
            copy = object.__new__(kind)
            for name, part in zip(state.names, self._hold(state.read, value, value, levels), strict=True):
                object.__setattr__(copy, name, part)
            return copy
        raise UntrackableError

    def _copy_dict(self, value: dict[Any, Any], levels: int) -> dict[Any, Any]:
        """Most of a transcript is dicts of text, so this does what `_hold` would in fewer steps."""
        self.objects += 2 * len(value)
        if not levels or self.objects > MOST_OBJECTS:
            raise UntrackableError
        copy = value.copy()
        self._lengths.append(len(copy))
        containers, held = self._groups[iter]
        containers.append(value)
        held += copy
        containers, held = self._groups[dict.values]
        containers.append(value)
        held += copy.values()
        for key, child in copy.items():
            if type(key) is not str and self._copy(key, levels - 1) is not key:
                raise UntrackableError
            if (kind := type(child)) not in SCALARS:
                copy[key] = (self._copy_dict if kind is dict else self._copy)(child, levels - 1)
        return copy

    def _copy_buffer(self, value: Any) -> Any:
        if type(value) is bytearray:
            size = len(value)
        else:
            owner, size = value if value.base is None else value.base, value.nbytes
            if value.dtype.kind not in "biufMmSU" or not _is_plain_array(owner) or owner.base is not None:
                raise UntrackableError
            if id(owner) not in self._owners:
                self._owners.add(id(owner))
                size += owner.nbytes
        self.objects += size // OBJECT_BYTES
        if self.objects > MOST_OBJECTS:
            raise UntrackableError
        copy = value.copy()
        self._buffers.append((value, _contents(copy)))
        return copy

    def _hold(self, reader: Reader, container: Any, reading: Any, levels: int) -> list[Any]:
        """Remembers that `reader` found in the container what it finds in `reading`, and copies that."""
        containers, held = self._groups.get(reader) or self._groups.setdefault(reader, ([], []))
        inside = list(reader(reading))
        containers.append(container)
        held += inside
        return self._copies(inside, levels)
