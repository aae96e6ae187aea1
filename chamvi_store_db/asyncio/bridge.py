"""Runs the sync store's code on the event loop, through SQLAlchemy's greenlet bridge. No thread is used."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from sqlalchemy.util import await_only

R = TypeVar("R")


class Face(Generic[R]):
    """The awaitable face of one repository."""

    def __init__(self, repository: R) -> None:
        self._sync = repository


def blocking(ask: Callable[[str], bool | Awaitable[bool]] | None) -> Callable[[str], bool] | None:
    """A caller's function, which may be a coroutine function, as the sync code can call it."""
    if not callable(ask):
        return ask

    def call(run_id: str) -> bool:
        answer = ask(run_id)
        return await_only(answer) if inspect.isawaitable(answer) else answer

    return call
