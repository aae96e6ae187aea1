"""Shows statements to an engine's listeners and its log, while the store sends them itself."""

import sys
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar, copy_context
from types import FrameType
from typing import Any, Final

from opentelemetry.context import Context
from opentelemetry.trace import Span
from sqlalchemy import Connection, Engine

from chamvi_store_db.database.execution import internals
from chamvi_store_db.database.execution.commands import Command, Tuples

Send = Callable[[Sequence[Command]], list[Tuples]]

_ORDINARY_CURSOR: Final = {"stream_results": False, "yield_per": None, "no_parameters": False}
_REPOSITORIES: Final = "chamvi_store_db.repositories."


class _Hidden:
    """Stands for a statement's parameters, which no listener gets."""

    def __repr__(self) -> str:
        return "<hidden>"


_HIDDEN: Final = _Hidden()
_label: Final = ContextVar("chamvi_label", default="")


def announced(connection: Connection, commands: Sequence[Command], send: Send) -> list[Tuples]:
    """`send(commands)`, inside SQLAlchemy's execution of each of them.

    The executions nest, so that the commands still share one round trip, and each one's span covers it.
    """
    cursor = _Cursor(connection, commands, send)
    cursor.proceed()
    return cursor.results


class _Cursor:
    """What SQLAlchemy takes for the driver's cursor."""

    description = None
    rowcount = -1

    def __init__(self, connection: Connection, commands: Sequence[Command], send: Send) -> None:
        self._handle = connection
        self._pooled: Any = connection.connection
        self._commands = commands
        self._send = send
        self._label = _label.get() or label()
        self._shown = ""
        self._agreed: list[Command] = []
        self._real: Any = None
        self.connection = self._pooled.driver_connection
        self.results: list[Tuples] = []

    def proceed(self) -> None:
        if len(self._agreed) == len(self._commands):
            self.results = self._send(self._agreed)
            return
        self._shown = self._label + self._commands[len(self._agreed)].sql.decode()
        self._pooled.cursor = self._stand_in
        try:
            self._handle.exec_driver_sql(self._shown, (_HIDDEN,), _ORDINARY_CURSOR)
        finally:
            vars(self._pooled).pop("cursor", None)

    def _stand_in(self) -> "_Cursor":
        del self._pooled.cursor  # a listener's own statements get the driver's
        return self

    def execute(self, text: str, parameters: Any = None, **options: Any) -> Any:
        if not isinstance(parameters, tuple | list) or _HIDDEN not in parameters:  # a listener's own SQL
            self._real = self._real or self._pooled.cursor()
            return self._real.execute(text, parameters, **options)
        command = self._commands[len(self._agreed)]
        if text != self._shown:  # a listener has added to it, such as the id of a trace
            command = command._replace(sql=text.encode(), repeats=False)
        self._agreed.append(command)
        return self.proceed()

    def close(self) -> None:
        if self._real is not None:
            self._real.close()
            self._real = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def label() -> str:
    """A comment that names the public method under way, such as `state.set`."""
    call = "store"
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__", "")).startswith("chamvi_store_db."):
        if module.startswith(_REPOSITORIES):
            call = f"{module.split('.')[2]}.{frame.f_code.co_name}"
        frame = frame.f_back
    return f"/* chamvi {call} */ "


def labelled(label: str, work: Callable[[], None]) -> None:
    """For work that goes on outside the frames of its call."""
    token = _label.set(label)
    try:
        work()
    finally:
        _label.reset(token)


def context(engine: Engine) -> Hashable | None:
    """Equal for callers that the engine's listeners cannot tell apart, other than by a trace's span.

    It is `None` on a thread, where a listener may read a `threading.local`, which cannot be compared.
    """
    if not (internals.has_listeners(engine) or engine.pool.dispatch.checkout):
        return ()
    if not engine.dialect.is_async:
        return None
    seen: list[tuple[object, int]] = []
    for variable, value in copy_context().items():
        if isinstance(value, Context):
            seen += [(key, id(each)) for key, each in value.items() if not isinstance(each, Span)]
        elif not variable.name.startswith("chamvi") and not type(value).__module__.startswith("sentry_sdk."):
            seen.append((variable, id(value)))
    return frozenset(seen)
