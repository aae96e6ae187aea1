"""The stored form of a pydantic object: its own JSON dump, with what that dump loses put back.

JSON mode applies all of an object's serializers and aliases. But it turns NaN into null and a secret into
stars, and it fails on bytes that are not text. Python mode gives the same shape with those values intact,
so the two dumps are compared. What is put back need not be plain: the walk checks it next.
"""

import functools
import inspect
import math
import sys
from enum import Enum, auto
from typing import Any, Final

from chamvi_store_db.values import pydantic_fields as fields
from chamvi_store_db.values.pydantic_fields import SCALARS, is_model, is_pydantic
from chamvi_store_db.values.standard_forms import Unordered, is_a, is_empty_cell, is_secret, lineage, simplify

_FAILED: Final = object()
_STARS: Final = "**********"
# These SDKs leave a subclass's own fields out of a tool's result, so storing them would change the prompt.
_SENT_AS_DECLARED: Final = frozenset(
    {"pydantic_ai", "google.Content", "google.Part", "google.FunctionResponse"}
)


class Nones(Enum):
    """Which fields that are `None` a model keeps. Each SDK must find what it would have sent."""

    KEPT_IF_SET = auto()
    """As OpenAI's and Anthropic's send their own models."""
    KEPT = auto()
    """As pydantic-ai sends any model."""
    DROPPED = auto()
    """As google-genai sends a model in a tool's result."""


def dump(model: Any, nones: Nones) -> Any:
    """`NotImplemented` if the object cannot be dumped in either mode."""
    hidden = fields.hidden_below(model)
    dumped, exact = _dump(model, "json", hidden), _dump(model, "python", hidden)
    if dumped is not _FAILED:
        # Python mode fails on a set of models, whose dicts have no hash.
        dumped = _restored(dumped, model if exact is _FAILED else exact, fill=False)
    elif exact is _FAILED:
        return NotImplemented
    else:
        failing = _failing(model, hidden)
        dumped = _dump(model, "json", fields.merged(hidden, failing)) if failing else _FAILED
        dumped = _leaves_dumped(exact) if dumped is _FAILED else _restored(dumped, exact, fill=True)
    polymorphic = "polymorphic_serialization" in _options(model.__class__, "json")
    return _tidied(model, dumped, nones, polymorphic)


def _dump(model: Any, mode: str, exclude: dict[Any, Any], **more: Any) -> Any:
    options = _options(model.__class__, mode)
    try:
        if is_model(model):
            return model.model_dump(exclude=exclude or None, **options, **more)
        return model.__pydantic_serializer__.to_python(model, exclude=exclude or None, **options, **more)
    except (ValueError, TypeError):
        return _FAILED


@functools.lru_cache(1024)
def _options(kind: Any, mode: str) -> dict[str, Any]:
    """The arguments of a dump. Older versions of pydantic, and overrides of `model_dump`, take fewer."""
    newer: dict[str, Any] = {"fallback": _fallback} if mode == "json" else {}
    if _SENT_AS_DECLARED.isdisjoint(lineage(kind)):
        newer["polymorphic_serialization"] = True
    for base in (sys.modules["pydantic"].BaseModel, *kind.__mro__):
        if method := vars(base).get("model_dump"):
            taken = inspect.getfullargspec(method)
            if not taken.varkw:
                newer = {name: newer[name] for name in newer if name in taken.args + taken.kwonlyargs}
    # SDKs build models without validation, and pydantic's warnings about that quote the content.
    return {"mode": mode, "by_alias": True, "warnings": False, **newer}


def _fallback(value: Any) -> Any:
    simple = simplify(value)
    if simple is NotImplemented or type(simple) is bytes:
        raise TypeError
    return simple


def _failing(value: Any, hidden: Any) -> dict[Any, Any]:
    """The innermost fields that JSON mode cannot dump, as an `exclude` tree."""
    value = fields.unwrapped(value)
    if hidden is True or (is_pydantic(value) and _dump(value, "json", hidden) is not _FAILED):
        return {}
    inside = fields.children(value)
    failing: dict[Any, Any] = {}
    for key, child in inside.items():
        if below := _failing(child, hidden.get(key, {})):
            failing[key] = below
    if is_pydantic(value):
        exclude = fields.merged(hidden, failing)
        for name in (*inside, *getattr(type(value), "model_computed_fields", ())):
            if _dump(value, "json", exclude, include={name}) is _FAILED:
                failing[name] = True
    return failing


def _leaves_dumped(exact: Any) -> Any:
    """A part of a Python dump, with the types that only pydantic knows, such as URLs, in their JSON form."""
    if type(exact) in SCALARS or is_secret(exact):
        return exact
    if isinstance(exact, dict):
        return {key: _leaves_dumped(child) for key, child in exact.items()}
    simple = simplify(exact)
    if isinstance(simple, list):
        return type(simple)(map(_leaves_dumped, simple))
    if simple is not NotImplemented:
        return exact
    try:
        return sys.modules["pydantic_core"].to_jsonable_python(exact)
    except (ValueError, TypeError):
        return exact


def _restored(dumped: Any, exact: Any, *, fill: bool) -> Any:
    """Puts back what JSON mode lost. With `fill`, that includes the fields that it was told to leave out."""
    kind = type(dumped)
    if kind is type(exact) and kind in SCALARS:
        return dumped
    if kind is not type(exact):
        exact = fields.unwrapped(exact)
        if is_secret(exact):
            return exact if dumped and dumped in (_STARS, str(exact)) else dumped
        if is_empty_cell(exact):
            return None
        if kind is dict and is_pydantic(exact):
            keys = fields.keys_of(exact.__class__)
            exact = {keys.get(name, name): child for name, child in fields.stored_fields(exact).items()}
        elif dumped is None or kind is list or kind is dict:
            exact = simplify(exact)
    if dumped is None:
        return exact if isinstance(exact, float) and _is_lost_in_json(exact) else None
    if kind is list and isinstance(exact, list) and len(exact) == len(dumped):
        if type(exact) is Unordered and any(map(_is_lost_in_json, exact)):
            return Unordered(map(_leaves_dumped, exact))  # the two dumps may differ in order
        return [_restored(child, other, fill=fill) for child, other in zip(dumped, exact, strict=True)]
    if kind is dict and type(exact) is dict:
        if len(exact) == len(dumped) and not all(type(key) is str for key in exact):
            exact = dict(zip(dumped, exact.values(), strict=True))
        for key, child in dumped.items():
            if key in exact:
                dumped[key] = _restored(child, exact[key], fill=fill)
        if fill and dumped.keys() < exact.keys():
            return {key: dumped[key] if key in dumped else _leaves_dumped(exact[key]) for key in exact}
    return dumped


def _is_lost_in_json(member: Any) -> bool:
    """Whether a member of a set is, or holds, NaN, an infinity or a secret."""
    if isinstance(member, tuple | frozenset):
        return any(map(_is_lost_in_json, member))
    return not math.isfinite(member) if isinstance(member, float) else is_secret(member)


def _tidied(source: Any, dumped: Any, nones: Nones, polymorphic: bool) -> Any:
    """Removes the fields that are `None`, orders sets, and completes subclasses.

    A custom serializer can give `dumped` another shape than `source` has, so only ever a null goes.
    """
    if type(dumped) not in (list, dict):
        return _with_nanoseconds(source, dumped) if nones is Nones.KEPT_IF_SET else dumped
    source = fields.unwrapped(source)
    inside, keys = fields.children(source), fields.keys_of(source.__class__)
    if fields.is_sent_whole(source):
        inside = {name: child for name, child in inside.items() if name == "metadata"}
    elif is_model(source) and type(dumped) is dict and nones is not Nones.KEPT:
        values, given = vars(source), source.model_fields_set if nones is Nones.KEPT_IF_SET else ()
        for name, key in keys.items():
            if name not in given and values.get(name) is None and dumped.get(key, "absent") is None:
                del dumped[key]
        if is_a(source, "google.FunctionResponse"):
            nones = Nones.DROPPED

    places = dumped if type(dumped) is dict else range(len(dumped))
    for name, child in inside.items():
        if (place := keys.get(name, name)) in places or (
            type(dumped) is dict and (place := str(name)) in places
        ):
            dumped[place] = _completed(child, dumped[place], nones, polymorphic)
    return Unordered(dumped) if _is_in_hash_order(source, dumped) else dumped


def _with_nanoseconds(source: Any, dumped: Any) -> Any:
    """Pydantic cuts a pandas time to microseconds. What a serializer of the model's own has made stays."""
    source = fields.unwrapped(source)
    if not (is_a(source, "pandas.Timestamp") and source.nanosecond) and not (
        is_a(source, "pandas.Timedelta") and source.nanoseconds
    ):
        return dumped
    is_standard = dumped == sys.modules["pydantic_core"].to_jsonable_python(source)
    return simplify(source).replace("+00:00", "Z") if is_standard else dumped


def _completed(source: Any, dumped: Any, nones: Nones, polymorphic: bool) -> Any:
    """Pydantic dumps a standard dataclass as the declared class, and its older versions a model too."""
    dumps_itself = is_pydantic(source)
    is_settled = (dumps_itself and polymorphic) or nones is Nones.DROPPED or type(dumped) is not dict
    lost = [] if is_settled else _cut(source, dumped)
    if lost and dumps_itself:
        return source
    dumped = _tidied(source, dumped, nones, polymorphic)
    return (
        dumped | {name: getattr(source, name) for name in lost if hasattr(source, name)} if lost else dumped
    )


def _cut(source: Any, dumped: dict[str, Any]) -> list[str]:
    """The fields that a dump lacks, if they are just those that the object's class adds to a base."""
    keys = fields.keys_of(source.__class__)
    lost = [name for name, key in keys.items() if key not in dumped]
    if lost and not fields.is_sent_whole(source):
        kept = keys.keys() - lost
        for base in type(source).__mro__[1:]:
            if (kept or fields.is_model_class(base)) and fields.keys_of(base).keys() == kept:
                return lost
    return []


def _is_in_hash_order(source: Any, dumped: Any) -> bool:
    """Whether this is a set that no serializer of its own has put in order."""
    return (
        isinstance(source, set | frozenset)
        and type(dumped) is list
        and len(source) == len(dumped)
        and all(
            type(member) not in SCALARS or member == form for member, form in zip(source, dumped, strict=True)
        )
    )
