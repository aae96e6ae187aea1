"""The standard JSON forms of objects that are not plain JSON. Nothing here imports pydantic."""

import dataclasses
from collections import deque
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
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return NotImplemented


def is_model_class(kind: type) -> bool:
    return hasattr(kind, "__pydantic_fields_set__")


def is_model(value: object) -> bool:
    return is_model_class(type(value))


def is_pydantic(value: object) -> bool:
    """Whether this is a pydantic model or a pydantic dataclass."""
    return is_model(value) or (
        hasattr(type(value), "__pydantic_serializer__") and dataclasses.is_dataclass(value)
    )


def stored_fields(model: Any) -> dict[str, Any]:
    """The fields of a pydantic object that its dump can reach, by name."""
    if not is_model(model):
        return dict(simplify(model))
    values, hidden = vars(model), _hidden(model)
    fields = {
        name: values[name]
        for name, field in type(model).model_fields.items()
        if name in values and not field.exclude
    }
    fields.update(model.model_extra or ())
    return (
        {name: value for name, value in fields.items() if hidden.get(name) is not True} if hidden else fields
    )


def dump_pydantic(model: Any) -> Any:
    """The object's own JSON form, so that its serializers and aliases apply."""
    # SDKs build models without validation, and pydantic's warnings about that quote the content.
    options = {"mode": "json", "by_alias": True, "exclude": _hidden_below(model) or None, "warnings": False}
    dumped = (
        model.model_dump(**options)
        if is_model(model)
        else model.__pydantic_serializer__.to_python(model, **options)
    )
    _drop_unset(model, dumped)
    return dumped


def _unwrapped(value: Any) -> Any:
    while is_model(value) and value.__pydantic_root_model__:
        value = value.root
    return value


def _children(value: Any) -> dict[Any, Any]:
    """What is inside a value and could be, or hold, a model. By field name, key or index."""
    if is_model(value):
        value = stored_fields(value)
    elif not isinstance(value, list | dict | deque | set | frozenset):
        value = simplify(value)
        if not isinstance(value, list | dict):
            return {}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        key: child for key, child in pairs if not (child is None or type(child) in (str, int, float, bool))
    }


def _drop_unset(source: Any, dumped: Any) -> None:
    """Removes the fields that are both unset and `None`, at every depth.

    Only ever a null goes, since a custom serializer can give `dumped` another shape than `source` has.
    """
    source, keys = _unwrapped(source), {}
    if is_model(source) and type(dumped) is dict:
        values, given = vars(source), source.model_fields_set
        for name, field in type(source).model_fields.items():
            key = keys[name] = field.serialization_alias or field.alias or name
            if name not in given and values.get(name) is None and dumped.get(key, "absent") is None:
                del dumped[key]
    if type(dumped) in (list, dict):
        inside = dumped if type(dumped) is dict else dict(enumerate(dumped))
        for key, child in _children(source).items():
            _drop_unset(child, inside.get(keys.get(key, key), inside.get(str(key))))


def _hidden(value: Any) -> dict[Any, Any]:
    """What an SDK's model keeps out of its requests."""
    return _as_tree(getattr(value, "__api_exclude__", None) or {}) if is_model(value) else {}


def _hidden_below(value: Any) -> dict[Any, Any]:
    """Pydantic's nested `exclude` argument for every model at or below `value`."""
    value = _unwrapped(value)
    exclude = _hidden(value)
    for key, child in _children(value).items():
        if below := _hidden_below(child):
            exclude[key] = _merged(exclude.get(key, {}), below)
    return exclude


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
