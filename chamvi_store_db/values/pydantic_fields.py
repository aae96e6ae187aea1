"""What a pydantic object holds, and which of that its dump leaves out."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from chamvi_store_db.values.standard_forms import is_a, simplify

SCALARS = frozenset({str, int, float, bool, type(None)})


def is_model_class(kind: type) -> bool:
    return hasattr(kind, "__pydantic_fields_set__")


def is_model(value: object) -> bool:
    return is_model_class(type(value))


def is_pydantic(value: object) -> bool:
    """Whether this is a pydantic model or a pydantic dataclass."""
    return is_model(value) or (
        hasattr(type(value), "__pydantic_serializer__") and dataclasses.is_dataclass(value)
    )


def is_sent_whole(value: object) -> bool:
    """Whether this is a part of a pydantic-ai message, which puts a tool's plain dump into the prompt."""
    return is_a(value, "pydantic_ai")


@functools.lru_cache(1024)
def keys_of(kind: Any) -> dict[str, str]:
    """The key in a dump for each field of a model or a dataclass that is not excluded."""
    declared = getattr(kind, "model_fields" if is_model_class(kind) else "__pydantic_fields__", None)
    if declared is not None:
        return {
            name: field.serialization_alias or field.alias or name
            for name, field in declared.items()
            if not field.exclude
        }
    return {
        field.name: field.name
        for field in (dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ())
        if not any(
            getattr(note, "exclude", None) is True
            for note in (field.default, *getattr(field.type, "__metadata__", ()))
        )
    }


def stored_fields(model: Any) -> dict[str, Any]:
    """The fields of a pydantic object that its dump can reach, by name."""
    if not is_model(model):
        return dict(simplify(model))
    values, hidden = vars(model), _hidden(model)
    fields = {name: values[name] for name in keys_of(model.__class__) if name in values}
    fields.update(model.model_extra or ())
    return (
        {name: value for name, value in fields.items() if hidden.get(name) is not True} if hidden else fields
    )


def unwrapped(value: Any) -> Any:
    while is_model(value) and value.__pydantic_root_model__:
        value = value.root
    return value


def children(value: Any) -> dict[Any, Any]:
    """What is inside a value and could be, or hold, a model. By field name, key or index."""
    if is_model(value):
        value = stored_fields(value)
    elif not isinstance(value, list | dict):
        value = simplify(value)
        if not isinstance(value, list | dict):
            return {}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: child for key, child in pairs if type(child) not in SCALARS}


def _hidden(value: Any) -> dict[Any, Any]:
    """What an SDK's model keeps out of its requests."""
    # A model's own `__getattr__` takes long to find that a name is absent.
    found = is_model(value) and _may_hide(value.__class__) and getattr(value, "__api_exclude__", None)
    return _as_tree(found) if found else {}


@functools.lru_cache(1024)
def _may_hide(kind: Any) -> bool:
    return hasattr(kind, "__api_exclude__")


def hidden_below(value: Any) -> dict[Any, Any]:
    """Pydantic's nested `exclude` argument for every model at or below `value`."""
    value = unwrapped(value)
    if is_sent_whole(value):
        return {}
    exclude = _hidden(value)
    for key, child in children(value).items():
        if below := hidden_below(child):
            exclude[key] = merged(exclude.get(key, {}), below)
    return exclude


def _as_tree(exclude: Any) -> dict[Any, Any]:
    """Pydantic's `exclude`, which is names or a nested mapping, as nested dicts that end in `True`."""
    if not isinstance(exclude, Mapping):
        return dict.fromkeys(exclude, True)
    return {
        name: True if below in (True, ...) else _as_tree(below) for name, below in exclude.items() if below
    }


def merged(first: Any, second: Any) -> Any:
    """Two `exclude` trees as one."""
    if first is True or second is True:
        return True
    return first | {name: merged(first.get(name, {}), below) for name, below in second.items()}
