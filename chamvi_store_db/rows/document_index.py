"""The form in which `where` compares documents: a digest for each top-level field.

Digests are stored, so this canonical form cannot change without a migration. They cover the agent and
the collection, so that one index lookup finds only that collection's documents.
"""

import base64
import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from chamvi_store_db import limits, values
from chamvi_store_db.records.data import MISSING
from chamvi_store_db.values import codec


class Filter(NamedTuple):
    fields: list[bytes]
    """Digests that a document's `fields` must all hold."""
    absent: list[bytes]
    """Digests that its `field_names` must not hold."""


def _number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _bytes(data: bytes) -> object:
    """No other value has this form, since `_number` leaves no whole float."""
    return [0.0, base64.b64encode(data).decode()]


_parse_plain = json.JSONDecoder(parse_float=_number).decode
_parse_marked = json.JSONDecoder(parse_float=_number, object_pairs_hook=codec.read_object).decode
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_bytes).encode


def _parse(text: str) -> Any:
    return _parse_marked(text) if codec.TAB in text else _parse_plain(text)


def _digester(agent: str, collection: str) -> Callable[..., bytes]:
    prefix = f"{agent}\0{collection}\0".encode()

    def digest(*parts: Any) -> bytes:
        return hashlib.sha256(prefix + _canonical(parts).encode()).digest()[:16]

    return digest


def index(agent: str, collection: str, text: str) -> tuple[list[bytes], list[bytes] | None]:
    """The `fields` and `field_names` of the document with this JSON text."""
    if not text.startswith("{") or type(doc := _parse(text)) is not dict:
        return [], None
    digest = _digester(agent, collection)
    return [digest(*field) for field in doc.items()], [digest(name) for name in doc]


def compile_filter(agent: str, collection: str, where: Any) -> Filter | None:
    """`None` for a filter that matches every document."""
    if where is None or not limits.mapping(where, "where"):
        return None
    # One pass through the codec gives names and values the forms that they have when stored.
    wanted = {name: None if value is MISSING else value for name, value in where.items()}
    plain, digest = _parse(values.encode(wanted, "where")), _digester(agent, collection)
    result = Filter([], [])
    for (name, value), given in zip(plain.items(), where.values(), strict=True):
        if given is MISSING:
            result.absent.append(digest(name))
        else:
            result.fields.append(digest(name, value))
    return result
