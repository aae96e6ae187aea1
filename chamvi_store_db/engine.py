"""Engines with production defaults, and the check of an engine that the application made."""

import os
from typing import Any
from weakref import WeakSet

import sqlalchemy.ext.asyncio
from sqlalchemy import URL, Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from chamvi_store_db import urls
from chamvi_store_db.errors import invalid

# A peer that has vanished is noticed in about 30 seconds, whether the connection is idle or sending.
_CONNECT_ARGS = {
    "client_encoding": "utf8",
    "connect_timeout": 10,
    "keepalives": 1,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
# Overflow connections are closed on return, so under load each call would open one. The pool opens
# connections only as they are needed, and LIFO reuses those whose statements are already prepared.
_POOL = {"pool_size": 20, "max_overflow": 0, "pool_use_lifo": True}

_engines: WeakSet[Engine] = WeakSet()


def _forget_inherited_connections() -> None:
    for engine in _engines:
        engine.dispose(close=False)  # closing them would end the parent's sessions


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_forget_inherited_connections)


def create_store_engine(url: str | URL, **engine_options: Any) -> Engine:
    """An engine with timeouts, keepalives and a steady pool, which is safe to inherit across a fork.

    `engine_options` go to SQLAlchemy. They, and the URL's own parameters, win over the defaults.
    """
    url, options = _with_defaults(url, engine_options)
    engine = sqlalchemy.create_engine(url, **options)  # looked up now, since tracers replace it
    _engines.add(engine)
    return engine


def create_async_store_engine(url: str | URL, **engine_options: Any) -> AsyncEngine:
    """An async engine with timeouts, keepalives and a steady pool, which is safe to inherit across a fork.

    `engine_options` go to SQLAlchemy. They, and the URL's own parameters, win over the defaults.
    """
    url, options = _with_defaults(url, engine_options)
    engine = sqlalchemy.ext.asyncio.create_async_engine(url, **options)
    _engines.add(engine.sync_engine)
    return engine


def check_engine(engine: object, *, is_async: bool) -> Engine:
    """The sync engine behind `engine`, if that is the right kind for the caller's face of the store."""
    module = "chamvi_store_db.asyncio" if is_async else "chamvi_store_db"
    wanted = f"must be {'an AsyncEngine' if is_async else 'an Engine'} on postgresql+psycopg"
    remedy = f"pass {module}.create_store_engine(url)"
    inner = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
    if not isinstance(inner, Engine):
        raise invalid("engine", f"{wanted}, not {type(engine).__name__}: {remedy}")
    if inner.name != "postgresql" or inner.driver != "psycopg":
        raise invalid("engine", f"{wanted}, not on {inner.name}+{inner.driver}: {remedy}")
    if inner.dialect.is_async != is_async or isinstance(engine, AsyncEngine) != is_async:
        other = "chamvi_store_db" if is_async else "chamvi_store_db.asyncio"
        raise invalid("engine", f"{wanted}: {remedy}, or call the function of this name in {other}")
    return inner


def _with_defaults(address: str | URL, options: dict[str, Any]) -> tuple[URL, dict[str, Any]]:
    url, asked = urls.parse(address)
    defaults = {name: value for name, value in _CONNECT_ARGS.items() if name not in url.query}
    return url, {
        "hide_parameters": True,
        **({} if options.keys() & {"pool", "poolclass"} else _POOL),
        **options,
        "connect_args": defaults | asked | dict(options.get("connect_args", {})),
    }
