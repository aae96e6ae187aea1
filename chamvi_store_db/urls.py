"""Reads a database's address as libpq, SQLAlchemy and hosting providers write it.

Where SQLAlchemy and libpq both take a URL and disagree, SQLAlchemy's reading holds. No error quotes any part
of the address but a parameter's name, since a mistyped password can land anywhere in it.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote

from psycopg import pq
from sqlalchemy import URL
from sqlalchemy.exc import ArgumentError

from chamvi_store_db.errors import ValidationError, invalid, quoted

_SCHEME = re.compile(r"postgres(ql)?(\+(psycopg|psycopg_async|psycopg2|asyncpg))?", re.IGNORECASE)
_KNOWN = {
    *(option.keyword.decode() for option in pq.Conninfo.parse(b"")),
    *("requiressl", "autocommit", "plugin"),  # libpq, psycopg and SQLAlchemy each take one more
    *("ssl", "pgbouncer", "supa"),  # other clients' parameters, which `parse` translates or removes
}
_ADVICE = {
    "schema": "pass schema= to the store and to migrate_store, or --schema to the command",
    "prepare_threshold": "pass it in connect_args=",
}
_YES, _NO = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")  # the weakest first

_HOST = r"(\[[^\]/?,]+\]|[^\[\]/?,:@&=]*)(?::([0-9]{0,5}))?"
_PLACE = rf"(?P<hosts>{_HOST}(?:,{_HOST})*)"
# A user's name may hold "@", as Azure's do. The loose form also lets a password hold "/" and "?".
_STRICT_URL, _LOOSE_URL = (
    re.compile(
        rf"(?:(?P<user>{user})(?::(?P<password>{password}))?@)?{_PLACE}"
        rf"(?:/(?P<database>{database}))?(?:\?(?P<query>.*))?"
    )
    for user, password, database in [("[^:/?]*", "[^@/?]*", "[^?@]*"), ("[^:/]*", "[^@]*", "[^?]*")]
)
_SETTING = re.compile(r"(\w+)\s*=\s*+(?:'((?:\\.|[^\\'])*)'|(?!')((?:\\.|[^\\\s])*+))\s*")


def parse(address: object) -> tuple[URL, dict[str, Any]]:
    """The URL for psycopg, and the connection arguments that the address asks for and a URL cannot hold."""
    url = _from_text(address) if isinstance(address, str) else address
    if not isinstance(url, URL):
        raise _malformed()
    if not _SCHEME.fullmatch(url.drivername):
        raise _wrong_scheme()
    # SQLAlchemy reads a repeated host or port as a list. Of any other parameter, libpq takes the last.
    query = {
        name: ",".join(values) if name == "port" else values[-1]
        for name, values in url.normalized_query.items()
    }
    if "plugin" not in query:  # a plugin has parameters of its own
        _refuse_unknown(query)
    query.pop("supa", None)
    pooled = query.pop("pgbouncer", "").lower() in _YES
    if "ssl" in query:
        query["sslmode"] = _ssl_mode(query.pop("ssl").lower(), query.get("sslmode", "disable"))
    url = url.set(
        drivername="postgresql+psycopg",
        username=query.pop("user", None),
        password=query.pop("password", None),  # in the query, an engine's repr would show it
        database=query.pop("dbname", None),
        query=query | _hosts_and_ports(url),
    )
    _check(url)
    return url, {"prepare_threshold": None} if pooled else {}


def _from_text(text: str) -> URL:
    text = text.strip()
    if text[:1] in ("'", '"') and text.endswith(text[0]):  # some readers of env files keep the quotes
        text = text[1:-1].strip()
    if _SETTING.match(text):
        return _from_settings(text)
    scheme, separator, rest = text.partition("://")
    if not separator:
        raise _malformed()
    if not _SCHEME.fullmatch(scheme):
        raise _wrong_scheme()
    parts = _split(rest)
    user, password, database = (
        part and unquote(part) for part in parts.group("user", "password", "database")
    )
    url = URL.create(scheme, user, password, database=database)
    return _with_hosts(url.update_query_pairs(parse_qsl(parts["query"] or "")), parts["hosts"])


def _from_settings(text: str) -> URL:
    """libpq's `key=value` form. Its own parser would not say which key it refused, except in prose."""
    settings, position = {}, 0
    while position < len(text):
        if not (setting := _SETTING.match(text, position)):
            raise _malformed()
        settings[setting[1]] = re.sub(r"\\(.)", r"\1", setting[2] or setting[3] or "")
        position = setting.end()
    return URL.create("postgresql", query={name: value for name, value in settings.items() if value})


def _split(rest: str) -> re.Match[str]:
    """Decides which "@" ends the credentials. A wrong guess would put a part of the password in errors."""
    if parts := _STRICT_URL.fullmatch(rest):
        with_at_sign = [pair for pair in (parts["query"] or "").split("&") if "@" in pair]
        if all(pair.partition("=")[0] in _KNOWN for pair in with_at_sign):
            return parts
    if rest.partition(":")[2].count("@") > 1:
        raise invalid("url", "has an '@' in or after its password: write that as %40")
    if parts := _LOOSE_URL.fullmatch(rest):
        return parts
    raise _malformed()


def _with_hosts(url: URL, text: str) -> URL:
    """A URL has room for one port, and for no socket's folder. What does not fit goes in its query."""
    places = [re.findall(_HOST, place)[0] for place in text.split(",")]
    host = ",".join(name[1:-1].replace("%25", "%") if "[" in name else unquote(name) for name, _ in places)
    ports = [port for _, port in places]
    port = ",".join(ports) if any(ports[:-1]) else ports[-1]  # one after the last host alone is every host's
    if "," in f"{port}{url.query.get('port')}" or re.search("[/@]", host):
        given = {name: value for name, value in {"host": host, "port": port}.items() if value}
        return url.set(query=given | dict(url.query))
    return url.set(host=host or None, port=int(port) if port else None)


def _hosts_and_ports(url: URL) -> dict[str, Any]:
    """libpq lets several hosts share one port, and SQLAlchemy wants one for each."""
    host, port = url.query.get("host"), url.query.get("port")
    if isinstance(host, str) and isinstance(port, str) and "," not in port:
        return {"host": host, "port": ",".join([port] * len(host.split(",")))}
    return {"host": host} if host else {}


def _refuse_unknown(query: dict[str, str]) -> None:
    for name in query:
        if name not in _KNOWN:
            advice = _ADVICE.get(name, "PostgreSQL's client library does not take it")
            raise invalid("url", f"has the unknown parameter {quoted(name)}: {advice}")


def _ssl_mode(ssl: str, sslmode: str) -> str:
    """If both parameters are given, neither weakens the other."""
    modes = ["require" if ssl in _YES else "disable" if ssl in _NO else ssl, sslmode]
    if not set(modes) <= set(_SSL_MODES):
        raise invalid("url", f"must give 'ssl' as true or false, or like 'sslmode': {', '.join(_SSL_MODES)}")
    return max(modes, key=_SSL_MODES.index)


def _check(url: URL) -> None:
    """Refuse now what SQLAlchemy would refuse in words that quote the URL, or libpq would cut short."""
    arguments = None
    with suppress(ArgumentError, ValueError):
        _, arguments = url.get_dialect()().create_connect_args(url)
    if arguments is None:
        raise invalid("url", "must give its ports as numbers: one for all of its hosts, or one for each")
    if any(re.search("[\0\ud800-\udfff]", str(value)) for value in arguments.values()):
        raise invalid("url", "holds a NUL or text that is not Unicode")


def _malformed() -> ValidationError:
    return invalid("url", "is malformed: write it as postgresql://user:password@host:5432/database")


def _wrong_scheme() -> ValidationError:
    return invalid("url", "must start with postgres://, postgresql:// or postgresql+psycopg://")
