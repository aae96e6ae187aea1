"""The standard JSON forms of objects that are not plain JSON. Nothing here imports pydantic."""

import dataclasses
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec


def simplify(value: Any) -> Any:
    """One step towards plain JSON, leaving children as they are. `NotImplemented` if there is none."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return msgspec.to_builtins(timedelta(value.days, value.seconds, value.microseconds))
    if isinstance(value, UUID | Decimal):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return NotImplemented


def is_pydantic(value: object) -> bool:
    """Whether this is a pydantic model or a pydantic dataclass."""
    return hasattr(type(value), "__pydantic_serializer__")


def split_fields(model: Any) -> tuple[dict[str, Any], list[str]]:
    """The fields of a pydantic object that are stored, and the names of those that are left out."""
    if dataclasses.is_dataclass(model):
        return simplify(model), []
    values, given = vars(model), model.model_fields_set
    hidden = getattr(model, "__api_exclude__", None) or ()
    kept = {
        name: values[name]
        for name, field in type(model).model_fields.items()
        if name in values and not field.exclude and (values[name] is not None or name in given)
    }
    kept.update(model.model_extra or ())
    for name in hidden:
        kept.pop(name, None)
    return kept, [*hidden, *(name for name in values if name not in kept)]


def dump_pydantic(model: Any) -> Any:
    """The object's own JSON form, so that its serializers and aliases apply."""
    # SDKs build models without validation, and pydantic's warnings about that quote the content.
    options = {"mode": "json", "by_alias": True, "exclude": _left_out(model) or None, "warnings": False}
    if hasattr(model, "model_dump"):
        return model.model_dump(**options)
    return model.__pydantic_serializer__.to_python(model, **options)


def _left_out(value: Any) -> dict[Any, Any]:
    """Pydantic's nested `exclude` argument for every model at or below `value`."""
    names: list[str] = []
    if is_pydantic(value):
        if getattr(value, "__pydantic_root_model__", False):
            return _left_out(value.root)
        value, names = split_fields(value)
    elif not isinstance(value, list | dict):
        value = simplify(value)
    exclude: dict[Any, Any] = dict.fromkeys(names, True)
    if isinstance(value, list | dict):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if not (child is None or type(child) is str) and (below := _left_out(child)):
                exclude[key] = below
    return exclude
