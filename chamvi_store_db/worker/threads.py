"""The threads that agents and steps run on.

Unlike a pool's, they have no limit and are daemons, so a function that hangs holds up neither other calls nor
the exit.
"""

import contextvars
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Final

_LINGER: Final = 2.0
"""The seconds for which an idle thread waits for more work."""

Inbox = SimpleQueue[Callable[[], object]]

_idle: Final[list[Inbox]] = []
"""Whoever takes an inbox out of this list owes it one piece of work, unless that is its own thread."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start(function: Callable[..., object], *args: Any) -> None:
    """Calls the function at once, in a copy of the caller's context, on an idle thread or else a new one."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = Inbox()
        threading.Thread(target=_serve, args=[inbox], name="chamvi-worker", daemon=True).start()
    inbox.put(partial(contextvars.copy_context().run, function, *args))


def _serve(inbox: Inbox) -> None:
    while True:
        try:
            work = inbox.get(timeout=_LINGER)
        except Empty:
            with suppress(ValueError):  # its work is on the way
                _idle.remove(inbox)
                return
        else:
            work()
            del work  # an idle thread keeps no run alive
            _idle.append(inbox)
