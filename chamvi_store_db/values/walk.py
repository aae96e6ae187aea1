"""Checks a value against the limits, makes it plain, and names the path of what cannot be stored."""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sized
from typing import Any, Final

from chamvi_store_db import limits
from chamvi_store_db.errors import ValidationError
from chamvi_store_db.records.data import MISSING
from chamvi_store_db.values import pydantic_fields, pydantic_forms, standard_forms
from chamvi_store_db.values.codec import Mark, dump
from chamvi_store_db.values.pydantic_forms import Nones
from chamvi_store_db.values.standard_forms import Unordered

TOO_LARGE: Final = f"is larger than {limits.VALUE_BYTES // 2**20} MiB as JSON"
_TOO_DEEP: Final = f"is nested more than {limits.VALUE_DEPTH} levels deep"
_INTEGER_BOUND: Final = 10**limits.INTEGER_DIGITS
# A rough size counts characters, and 3 for a float. Escapes and digits make that at most 8 times more.
_ROUGH_FACTOR: Final = 8
_PLAINLY_SMALL: Final = limits.VALUE_BYTES // _ROUGH_FACTOR
_SLICE: Final = 2**20


def encode(value: object, field: str) -> str:
    """The JSON text of a value, or a `ValidationError` that names the path of what has none."""
    return encode_bytes(value, field).decode()


def encode_optional(value: object, field: str) -> str | None:
    return None if value is None else encode(value, field)


def encode_bytes(value: object, field: str, *, first_index: int = 0) -> bytes:
    """`first_index` is where `value` starts in a longer list, so that paths point into that list."""
    if _room_after((value,), _PLAINLY_SMALL, limits.VALUE_DEPTH) >= 0:
        return dump(value)
    try:
        walk = _Walk()
        plain, size, _ = walk.visit(value, 0)
        if size * _ROUGH_FACTOR > limits.VALUE_BYTES:
            _Walk(exact=True).visit(plain, 0)
    except _RefusalError as refusal:
        error = refusal.explain(field, first_index)
    else:
        for members in walk.sets:  # only now, since sorting reads each of them whole
            members.sort(key=_order)
        return dump(plain)
    raise error  # outside the handler, so that no cause holds the content


def _room_after(children: Iterable[Any], room: int, levels: int) -> int:
    """A quick yes for the usual value, which is plain and small. Below zero, `_Walk` must decide."""
    for child in children:
        kind = type(child)
        room -= 32  # more than any number here takes, and it bounds the time that this can waste
        if kind is str:
            room -= len(child)
        elif kind is dict and levels:
            try:
                names = "".join(child)
            except TypeError:
                return -1
            room = _room_after(child.values(), room - len(names), levels - 1) if names.isascii() else -1
        elif kind is list and levels:
            room = _room_after(child, room, levels - 1)
        elif not (child is None or kind is bool or ((kind is int or kind is float) and -1e18 < child < 1e18)):
            return -1
        if room < 0:
            break
    return room


class _RefusalError(Exception):
    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.trail: list[tuple[object, object]] = []  # (container, key), innermost first

    def explain(self, field: str, first_index: int) -> ValidationError:
        problem, path = self.problem, field
        seen: set[int] = set()
        for container, key in reversed(self.trail):
            if id(container) in seen:
                problem = "contains itself"
                break
            if type(key) is int:
                path += f"[{key if seen else key + first_index}]"
            else:
                name = str(key)[:40]
                path += f".{name}" if name.isidentifier() else f"[{name!r}]"
            seen.add(id(container))
        if problem in (TOO_LARGE, _TOO_DEEP):
            path = field
        return ValidationError(f"{path} {problem}", field=path)


def _exact_length(text: str) -> int:
    return sum(len(dump(text[at : at + _SLICE])) - 2 for at in range(0, len(text), _SLICE))


class _Walk:
    """Checks a value and makes it plain, copying only the containers that change.

    A container that is referred to many times is walked once, so a small value that expands hugely is
    refused in the time that it took to build. A `lenient` walk only bounds the inside of a pydantic
    model, whose own serializer knows more types than this one.
    """

    __slots__ = ("exact", "length", "lenient", "nones", "seen", "sets")

    def __init__(
        self, *, exact: bool = False, lenient: bool = False, nones: Nones = Nones.KEPT_IF_SET
    ) -> None:
        self.exact = exact
        self.lenient = lenient
        self.nones = nones
        self.length = _exact_length if exact else len
        self.seen: dict[int, tuple[Any, int, int, object]] = {}
        self.sets: list[list[Any]] = []  # the plain forms of sets, inner ones first

    def visit(self, value: Any, depth: int) -> tuple[Any, int, int]:
        """The plain form, its size as JSON, and how many levels it has."""
        kind: Any = type(value)
        if kind is str:
            size = self.length(value) + 2
            if size > limits.VALUE_BYTES:
                raise _RefusalError(TOO_LARGE)
            return value, size, 0
        if kind is float:
            if not (math.isfinite(value) or self.lenient):
                return self.visit(Mark(value), depth)
            return value, len(dump(value)) if self.exact else 3, 0
        if kind is int:
            if abs(value) >= _INTEGER_BOUND:
                raise _RefusalError(f"has more than {limits.INTEGER_DIGITS:,} digits")
            return value, len(str(value)) if self.exact else value.bit_length() * 3 // 10 or 1, 0
        if value is None or kind is bool:
            return value, 5 if value is False else 4, 0
        if kind is Mark:
            if len(value.text) > limits.VALUE_BYTES:
                raise _RefusalError(TOO_LARGE)
            return value, len(value.text), 0

        if known := self.seen.get(id(value)):
            if depth + known[2] > limits.VALUE_DEPTH:
                raise _RefusalError(_TOO_DEEP)
            return known[:3]
        if kind is dict or kind is list:
            result = self._container(value, value, depth)
        elif kind is tuple:
            result = self._container(list(value), value, depth)
        elif kind in standard_forms.AS_TEXT:
            return self.visit(standard_forms.AS_TEXT[kind](value), depth)
        elif standard_forms.is_a(value, "numpy.ndarray"):
            result = self._array(value, depth)
        elif _is_plain_message(kind) and self.nones is not Nones.KEPT and not self.lenient:
            inner = _Walk(nones=Nones.KEPT)
            result = inner.visit(value, depth)
            self.sets += inner.sets
        else:
            simple = value if kind is Unordered else self._simplify(value, depth)
            if type(simple) is Unordered:
                result = self._container(list(simple), value, depth)
                self.sets.append(result[0])
            elif type(simple) in (dict, list):
                result = self._container(simple, value, depth)
            else:
                result = self.visit(simple, depth)
        if len(self.seen) > 50_000:  # bounds the memory that a wide value takes
            self.seen.clear()
        self.seen[id(value)] = (*result, value)  # holding the value keeps its id from being reused
        return result

    def _container(self, value: Any, origin: object, depth: int) -> tuple[Any, int, int]:
        if depth >= limits.VALUE_DEPTH:
            raise _RefusalError(_TOO_DEEP)
        length, room = self.length, limits.VALUE_BYTES
        size = len(value) + 1 if value else 2
        if type(value) is dict:
            try:
                names = "".join(value)
            except TypeError:
                names = None
            if names is None or not (names.isascii() or limits.storable(names)):
                value = self._with_text_keys(value)
                names = "".join(value)
            size += length(names) + 3 * len(value)
            children = value.items()
        else:
            children = enumerate(value)
        if size + len(value) > room:
            raise _RefusalError(TOO_LARGE)

        plain, levels = value, 0
        for key, child in children:
            if type(child) is str:
                size += length(child) + 2
            else:
                try:
                    item, item_size, item_levels = self.visit(child, depth + 1)
                except _RefusalError as refusal:
                    refusal.trail.append((origin, key))
                    raise
                if item is not child:
                    if plain is value:
                        plain = value.copy()
                    plain[key] = item
                size += item_size
                if item_levels > levels:
                    levels = item_levels
            if size > room:
                raise _RefusalError(TOO_LARGE)
        return plain, size, levels + 1

    def _with_text_keys(self, value: dict[Any, Any]) -> dict[str, Any]:
        result = {}
        for key, child in value.items():
            name = key if type(key) in (str, int, bool) else standard_forms.simplify(key)
            if type(name) is int:
                name = str(self.visit(name, 0)[0])
            elif type(name) is str:  # two surrogates in a row read back as one character
                name = name.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            elif self.lenient and key is not MISSING and not standard_forms.is_secret(key):
                name = str(key).lower() if type(key) is bool else str(key)
            else:
                raise _RefusalError(f"has a key of type {type(key).__name__}; use text or integers")
            if name in result:
                raise _RefusalError("has two keys that are the same in JSON")
            result[name] = child
        return result

    def _simplify(self, value: Any, depth: int) -> Any:
        if pydantic_fields.is_pydantic(value):
            if self.lenient:
                return pydantic_fields.stored_fields(value)
            _Walk(lenient=True).visit(value, depth)  # pydantic would expand shared references without bound
            if (dumped := pydantic_forms.dump(value, self.nones)) is NotImplemented:
                raise _RefusalError(f"is a {type(value).__name__} that pydantic cannot dump as JSON")
            return dumped
        if isinstance(value, bytes | bytearray | memoryview):
            return self._bytes(value)
        simple = standard_forms.simplify(value)
        if simple is not NotImplemented:
            return simple
        if value is MISSING:
            raise _RefusalError("is MISSING, which only stands for a whole field in a document filter")
        if self.lenient and not isinstance(value, Iterator):  # dumping would use an iterator up
            if isinstance(value, Sized) and len(value) > limits.VALUE_BYTES:
                raise _RefusalError(TOO_LARGE)
            return list(value) if isinstance(value, Collection) else None
        if standard_forms.is_secret(value):
            raise _RefusalError(
                f"is a {type(value).__name__}, which would be stored as stars;"
                " exclude its field, or give the field a serializer"
            )
        raise _RefusalError(f"is of type {type(value).__name__}, which has no JSON form")

    def _bytes(self, value: bytes | bytearray | memoryview) -> Mark | str:
        try:
            size = memoryview(value).nbytes
        except ValueError:
            raise _RefusalError("is a memoryview that has been released") from None
        if (size if self.lenient else size * 4 // 3) > limits.VALUE_BYTES:
            raise _RefusalError(TOO_LARGE)
        data = standard_forms.simplify(value)
        return data.decode("latin-1") if self.lenient else Mark(data)

    def _array(self, array: Any, depth: int) -> tuple[Any, int, int]:
        if _is_finite_floats(array) and depth + array.ndim <= limits.VALUE_DEPTH:
            return array.tolist(), 4 * array.size, array.ndim
        self._bound_array(array, depth)
        simple = standard_forms.simplify(array)
        if array.ndim:
            return self._container(simple, array, depth)
        if not array.dtype.hasobject:
            return self.visit(simple, depth)
        (plain,), size, levels = self._container([simple], array, depth)  # a level, since it may hold itself
        return plain, size - 2, levels

    def _bound_array(self, array: Any, depth: int) -> None:
        """Measures a large array piece by piece, since its lists take many times the memory that it does."""
        lists = math.prod(itertools.takewhile(bool, array.shape[:-1]))
        size, step = 2 * lists, max(1, _SLICE // max(array.itemsize, 8))
        if size + 2 * array.size > limits.VALUE_BYTES + 2:
            raise _RefusalError(TOO_LARGE)
        for at in range(0, array.size if array.size > step else 0, step):
            piece = standard_forms.simplify(array.flat[at : at + step])
            if _room_after(piece, _PLAINLY_SMALL, 1) < 0:
                piece = _Walk(lenient=self.lenient).visit(piece, depth)[0]
            size += len(dump(piece)) - 2
            if size > limits.VALUE_BYTES:
                raise _RefusalError(TOO_LARGE)


def _is_finite_floats(array: Any) -> bool:
    """Whether this is a vector or a matrix, such as an embedding, whose cells need no look one by one."""
    return (
        type(array).__name__ == "ndarray"
        and array.dtype.char in "efd"
        and array.ndim in (1, 2)
        and 0 < 4 * array.size <= _PLAINLY_SMALL
        and math.isfinite(array.min())
        and math.isfinite(array.max())
    )


@functools.lru_cache(1024)
def _is_plain_message(kind: type) -> bool:
    """Most of pydantic-ai's messages and their parts are standard dataclasses, which may hold models."""
    return "pydantic_ai" in standard_forms.lineage(kind) and not hasattr(kind, "__pydantic_serializer__")


def _order(plain: Any) -> tuple[int, Any]:
    """Sorts a set's members alike in every process: numbers, then texts, then lists, then the rest."""
    kind = type(plain)
    if kind is int or kind is float:
        return 0, plain
    if kind is str:
        return 1, plain
    return (2, list(map(_order, plain))) if kind is list else (3, dump(plain))
