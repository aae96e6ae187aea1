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


def split_fields(model: Any) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The fields of a pydantic object that are stored, and what it leaves out, as pydantic's `exclude`."""
    if dataclasses.is_dataclass(model):
        return simplify(model), {}
    values, given = vars(model), model.model_fields_set
    hidden = _as_tree(getattr(model, "__api_exclude__", None) or ())
    kept = {
        name: values[name]
        for name, field in type(model).model_fields.items()
        if name in values and not field.exclude and (values[name] is not None or name in given)
    }
    kept.update(model.model_extra or ())
    kept = {name: value for name, value in kept.items() if hidden.get(name) is not True}
    return kept, hidden | {name: True for name in values if name not in kept}


def _as_tree(exclude: Any) -> dict[Any, Any]:
    """Pydantic's `exclude`, which is names or a nested mapping, as nested dicts that end in `True`."""
    if not isinstance(exclude, Mapping):
        return dict.fromkeys(exclude, True)
    return {
        name: True if below in (True, ...) else _as_tree(below) for name, below in exclude.items() if below
    }


def _merged(first: Any, second: Any) -> Any:
    if first is True or second is True:
        return True
    return first | {name: _merged(first.get(name, {}), below) for name, below in second.items()}


def dump_pydantic(model: Any) -> Any:
    """The object's own JSON form, so that its serializers and aliases apply."""
    # SDKs build models without validation, and pydantic's warnings about that quote the content.
    options = {"mode": "json", "by_alias": True, "exclude": _left_out(model) or None, "warnings": False}
    if hasattr(model, "model_dump"):
        return model.model_dump(**options)
    return model.__pydantic_serializer__.to_python(model, **options)


def _left_out(value: Any) -> dict[Any, Any]:
    """Pydantic's nested `exclude` argument for every model at or below `value`."""
    exclude: dict[Any, Any] = {}
    if is_pydantic(value):
        if getattr(value, "__pydantic_root_model__", False):
            return _left_out(value.root)
        value, exclude = split_fields(value)
    elif not isinstance(value, list | dict):
        value = simplify(value)
    if isinstance(value, list | dict):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if not (child is None or type(child) is str) and (below := _left_out(child)):
                exclude[key] = _merged(exclude.get(key, {}), below)
    return exclude
