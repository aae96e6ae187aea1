"""Values on their way into a step and out of it."""

import functools
import hashlib
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import PurePath
from typing import Any

import msgspec

from chamvi_store_db import values
from chamvi_store_db.errors import ValidationError, invalid, quoted
from chamvi_store_db.records.runs import Run, RunStatus


def digest(*parts: str, size: int = 12) -> str:
    """Two lists of parts never give the same text to hash, since `repr` escapes them."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=size).hexdigest()


def fingerprint(arguments: Iterable[object]) -> str:
    """An argument that has no stored form, such as a client, counts by its type."""
    hashed = hashlib.blake2b(digest_size=6)
    for argument in arguments:
        try:
            hashed.update(values.encode_bytes(argument, "argument"))
        except Exception:
            hashed.update(type(argument).__qualname__.encode())
        hashed.update(b"\0")
    return hashed.hexdigest()


def stored_form(value: object, field: str) -> Any:
    return None if value is None else values.decode(values.encode_bytes(value, field))


def build(stored: Any, kind: Any, name: str) -> Any:
    try:
        return _builder(kind)(stored)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise invalid("returns", f"cannot be built from the result of step {quoted(name)}") from error


def _builder(kind: Any) -> Callable[[Any], Any]:
    with suppress(TypeError):  # an annotation may have no hash
        return _cached_builder(kind)
    return _cached_builder.__wrapped__(kind)


@functools.lru_cache(256)
def _cached_builder(kind: Any) -> Callable[[Any], Any]:
    if not _names_pydantic(kind):
        return functools.partial(msgspec.convert, type=kind, str_keys=True, dec_hook=_build_leaf)
    import pydantic

    return functools.partial(pydantic.TypeAdapter(kind).validate_python, strict=False)


def _names_pydantic(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_validator__") or any(map(_names_pydantic, typing.get_args(kind)))


def _build_leaf(kind: Any, stored: Any) -> Any:
    if _names_pydantic(kind):
        return _builder(kind)(stored)
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return kind(stored)
    raise ValidationError(f"{kind!r} cannot be built from JSON")


@dataclass(frozen=True, kw_only=True)
class _StoredRun(Run):
    status: RunStatus  # msgspec reads no union of an enum and texts


def to_run(stored: dict[str, Any]) -> Run:
    run = msgspec.convert(stored, _StoredRun)
    return Run(**{field.name: getattr(run, field.name) for field in fields(Run)})
