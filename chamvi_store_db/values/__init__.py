"""The codec for JSON values. What it accepts comes back exactly, and stored data never selects a class."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Sized
from typing import Any, Final

import msgspec

from chamvi_store_db import limits
from chamvi_store_db.errors import ValidationError
from chamvi_store_db.values import standard_forms

Text = str | bytes
"""Encoded JSON. The database gives UTF-8, which decodes in a third of the time that a `str` takes."""

TOO_LARGE: Final = f"is larger than {limits.VALUE_BYTES // 2**20} MiB as JSON"
_TOO_DEEP: Final = f"is nested more than {limits.VALUE_DEPTH} levels deep"
_INTEGER_BOUND: Final = 10**limits.INTEGER_DIGITS
# A rough size counts characters, and 3 for a float. Escapes and digits make that at most 8 times more.
_ROUGH_FACTOR: Final = 8
_PLAINLY_SMALL: Final = limits.VALUE_BYTES // _ROUGH_FACTOR
_SLICE: Final = 2**20

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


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
        plain, size, _ = _Walk().visit(value, 0)
        if size * _ROUGH_FACTOR > limits.VALUE_BYTES:
            _Walk(exact=True).visit(plain, 0)
    except _RefusalError as refusal:
        error = refusal.explain(field, first_index)
    else:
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


def dump(plain: object) -> bytes:
    """Encodes what is known to be plain JSON."""
    try:
        return _encode(plain)
    except UnicodeEncodeError:
        # A lone surrogate has no UTF-8 form, and Python's escape for it is also JSON's.
        text = json.dumps(plain, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")


def decode(text: Text) -> Any:
    try:
        return _decode(text)
    except msgspec.DecodeError:  # an escaped lone surrogate, or an integer of the greatest length
        return json.loads(text)


def decode_optional(text: Text | None) -> Any:
    return None if text is None else decode(text)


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

    __slots__ = ("exact", "length", "lenient", "seen")

    def __init__(self, *, exact: bool = False, lenient: bool = False) -> None:
        self.exact = exact
        self.lenient = lenient
        self.length = _exact_length if exact else len
        self.seen: dict[int, tuple[Any, int, int, object]] = {}

    def visit(self, value: Any, depth: int) -> tuple[Any, int, int]:
        """The plain form, its size as JSON, and how many levels it has."""
        kind = type(value)
        if kind is str:
            size = self.length(value) + 2
            if size > limits.VALUE_BYTES:
                raise _RefusalError(TOO_LARGE)
            return value, size, 0
        if kind is float:
            if not math.isfinite(value):
                raise _RefusalError("is NaN or infinite, which JSON cannot hold")
            return value, len(dump(value)) if self.exact else 3, 0
        if kind is int:
            if abs(value) >= _INTEGER_BOUND:
                raise _RefusalError(f"has more than {limits.INTEGER_DIGITS:,} digits")
            return value, len(str(value)) if self.exact else value.bit_length() * 3 // 10 or 1, 0
        if value is None or kind is bool:
            return value, 5 if value is False else 4, 0

        if known := self.seen.get(id(value)):
            if depth + known[2] > limits.VALUE_DEPTH:
                raise _RefusalError(_TOO_DEEP)
            return known[:3]
        if kind is dict or kind is list:
            result = self._container(value, value, depth)
        else:
            simple = self._simplify(value, depth)
            if type(simple) in (dict, list):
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
            elif self.lenient:
                name = str(key).lower() if type(key) is bool else str(key)
            else:
                raise _RefusalError(f"has a key of type {type(key).__name__}; use text or integers")
            if name in result:
                raise _RefusalError("has two keys that are the same in JSON")
            result[name] = child
        return result

    def _simplify(self, value: Any, depth: int) -> Any:
        if standard_forms.is_pydantic(value):
            if self.lenient:
                return standard_forms.stored_fields(value)
            # Pydantic would turn NaN into null, and expand shared references without bound.
            _Walk(lenient=True).visit(value, depth)
            try:
                return standard_forms.dump_pydantic(value)
            except (ValueError, TypeError):
                raise _RefusalError(
                    f"is a {type(value).__name__} that pydantic cannot dump as JSON"
                ) from None
        simple = standard_forms.simplify(value)
        if simple is not NotImplemented:
            return simple
        if self.lenient and not isinstance(value, Iterator):  # dumping would use an iterator up
            if isinstance(value, Sized) and len(value) > limits.VALUE_BYTES:
                raise _RefusalError(TOO_LARGE)
            if isinstance(value, bytes | bytearray):
                return value.decode("latin-1")
            return list(value) if isinstance(value, Collection) else None
        raise _RefusalError(f"is of type {type(value).__name__}, which has no JSON form")
