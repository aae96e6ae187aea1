"""Builds frozen records several times faster than their own constructors."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def builder(kind: type[T]) -> Callable[..., T]:
    """Takes every field, by position or by name. The record must have slots, and no `__post_init__`.

    A frozen dataclass sets each field through a call of `object.__setattr__`. This fills in an unfrozen twin
    with the same slots, which then changes its class.
    """

    def freeze(twin: Any) -> None:
        twin.__class__ = kind

    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return dataclasses.make_dataclass(kind.__name__, names, namespace={"__post_init__": freeze}, slots=True)
