"""Plain values as JSON text and back, with the marks for what JSON lacks: bytes, NaN and the infinities.

A mark is an object that has the same key twice, with a tab between the two. No dict gives such an object,
so a value that looks like a mark needs no escaping. Neither `dump` nor `jsonb` writes a raw tab anywhere
else, so one quick search tells that a text has no mark. A search for the key would double a read's time.
"""

import base64
import json
import math
import uuid
from collections.abc import Callable
from typing import Any, Final

import msgspec

Text = str | bytes
"""Encoded JSON. The database gives UTF-8, which decodes in a third of the time that a `str` takes."""

_BYTES: Final = "$bytes"
_FLOAT: Final = "$float"
_READERS: Final[dict[str, Callable[[str], object]]] = {_BYTES: base64.b64decode, _FLOAT: float}
TAB: Final = "\t"
_TAB_BYTE: Final = ord(TAB)


class Mark:
    """The text of a mark. A class of its own, so that a caller's `msgspec.Raw` does not pass for one."""

    __slots__ = ("text",)

    def __init__(self, value: bytes | float) -> None:
        ((key, text),) = described(value).items()
        self.text = f'{{"{key}":0,{TAB}"{key}":"{text}"}}'


_encode = msgspec.json.Encoder(enc_hook=lambda mark: msgspec.Raw(mark.text)).encode
_decode = msgspec.json.Decoder().decode


def described(value: bytes | float) -> dict[str, str]:
    """The mark of a value as other JSON readers see it, since they keep the last of two equal keys."""
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    return {_FLOAT: "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"}


def dump(plain: object) -> bytes:
    """Encodes what is known to be plain JSON and marks."""
    try:
        return _encode(plain)
    except UnicodeEncodeError:
        return _dump_surrogates(plain)


def _dump_surrogates(plain: object) -> bytes:
    """A lone surrogate has no UTF-8 form, and Python's escape for it is also JSON's."""
    marks: list[bytes] = []
    stand_in = uuid.uuid4().hex  # `json` cannot write a mark itself

    def set_aside(mark: Mark) -> str:
        marks.append(mark.text.encode())
        return stand_in

    text = json.dumps(plain, ensure_ascii=False, separators=(",", ":"), default=set_aside)
    pieces = text.encode(errors="backslashreplace").split(f'"{stand_in}"'.encode())
    return b"".join(piece + mark for piece, mark in zip(pieces, [*marks, b""], strict=True))


def read_object(pairs: list[tuple[str, Any]]) -> Any:
    """A JSON object as a dict, or as the value that it marks. It is an `object_pairs_hook` for `json`."""
    if len(pairs) == 2 and (key := pairs[0][0]) == pairs[1][0] and key in _READERS:
        return _READERS[key](pairs[1][1])
    return dict(pairs)


def decode(text: Text) -> Any:
    if (TAB in text) if isinstance(text, str) else (_TAB_BYTE in text):
        return json.loads(text, object_pairs_hook=read_object)  # msgspec would keep one of the two keys
    try:
        return _decode(text)
    except msgspec.DecodeError:  # an escaped lone surrogate, or an integer of the greatest length
        return json.loads(text)


def decode_optional(text: Text | None) -> Any:
    return None if text is None else decode(text)
