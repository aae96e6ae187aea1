"""Addresses as people have them. Only the throwaway server is connected to: the rest are just parsed."""

import asyncio
import random
import traceback
from urllib.parse import quote

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy import URL, NullPool, create_engine, make_url, text
from sqlalchemy.exc import OperationalError

from chamvi_store_db.engine import create_async_store_engine, create_store_engine
from chamvi_store_db.errors import ValidationError
from tests.support.operators import PASSWORD, QUOTED_PASSWORD, cli, engine_for, role_url

SECRET = "hunter" + "2"  # in two parts, so that no line of a traceback holds it


def given_to_libpq(engine):
    arguments = engine.dialect.create_connect_args(engine.url)[1]
    arguments.pop("context", None)
    return conninfo_to_dict(make_conninfo(**arguments))


def reading(address):
    return given_to_libpq(create_store_engine(address))


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://h/db?user=me@server&password=pw",
        "postgresql://h:5432/db?user=me@server&password=pw",
        "postgresql://h:5432/db?user=me@server",
        "postgresql://me@h:5432/db?password=p@w",
        "postgresql://me:pw@h/db?application_name=worker@host",
        "postgresql://me:pw@a:5432,b:5433/db?target_session_attrs=read-write",
        "postgresql://a:5433,b/db",
        "postgresql://[2001:db8::1]:5432,[2001:db8::2]:5433/db",
        "postgresql://[fe80::1%25eth0]/db",
        "postgresql://a,b/db?port=1,2",
        "postgresql://me@%2Fvar%2Frun%2Fpostgresql/db",
        "postgresql://%2Fcloudsql%2Fproject%3Aregion%3Aname:5433/my%20db",
        "postgresql://h/db?ssl=true",
        "postgresql://h/db?requiressl=1",
        "postgresql://h/db?sslmode=prefer&sslmode=require",
        "postgresql://me@h/db?user=other&dbname=another",
        "postgresql://h/db?sslmode=require&channel_binding=require&options=endpoint%3Dep-1",
        "host=h dbname=db user=me@server",
        r"host = a,b port=1,2 password='it\'s a \\ ://' options='-c a=b' application_name=a\ b",
        "service=agents",
    ],
)
def test_what_libpq_takes_means_the_same(address):
    assert reading(address) == conninfo_to_dict(address)


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "me:p/a?s#s:w&o=rd@h/db",
        "me:123/abc@h/db",
        "me:123?a=b@h:5432/db?sslmode=require",
        "me:a?user=b@h/db",
        "me@server:pw@h:5432/db",
        "me@server@h/db",
        "me:100%@h/db",
        "h/my@db",
        "h/db?options=-c+search_path%3Da&password=a+b",
        "h/db?blank=&bare",
        "me:pw@/db?host=/cloudsql/project:region:name",
        "me:pw@ignored:5433/db?host=/tmp",
        "/db?host=a:1&host=b:2",
        "/db?host=a:1",
        "/db?host=a,b&port=1&port=2",
        "[::1]:5433/db",
        "a,b/db",
        "a,b:5433/db",
    ],
)
def test_what_sqlalchemy_takes_means_the_same(rest):
    assert reading(f"postgres://{rest}") == given_to_libpq(create_engine(f"postgresql+psycopg://{rest}"))


def test_any_password_with_no_at_sign_means_what_it_does_to_sqlalchemy():
    chance = random.Random(1)
    for _ in range(300):
        password = "".join(chance.choices("12a/?:&=#,[]+ ", k=chance.randint(1, 6)))
        url = f"postgresql+psycopg://me:{password}@h:5432/db?sslmode=require"
        assert create_store_engine(url).url == make_url(url)


@pytest.mark.parametrize(
    ("address", "means"),
    [
        ("postgresql+asyncpg://h/db?ssl=require", "host=h dbname=db sslmode=require"),
        ("postgresql+psycopg2://h?ssl=false", "host=h sslmode=disable"),
        ("postgres://h?sslmode=verify-full&ssl=true", "host=h sslmode=verify-full"),
        ("postgres://h?ssl=True&sslmode=prefer", "host=h sslmode=require"),
        ("postgres://h?pgbouncer=true&supa=base-pooler.x", "host=h"),
        ("host=a,b port=5433", "host=a,b port=5433,5433"),
        ('"postgres://h/db"\r\n', "host=h dbname=db"),
        ("'host=h dbname=db'", "host=h dbname=db"),
        (URL.create("postgresql+asyncpg", host="h", query={"ssl": "true"}), "host=h sslmode=require"),
    ],
)
def test_other_clients_spellings(address, means):
    assert reading(address) == conninfo_to_dict(means)


@pytest.mark.parametrize(
    "spelling",
    [
        " POSTGRES://{name}:{quoted}@127.0.0.1:{port}/{name}\n",
        "'postgresql+asyncpg://{name}:{quoted}@127.0.0.1:{port}/{name}?ssl=prefer&supa=x'",
        "postgresql://127.0.0.1:{port}/{name}?application_name=a@b&user={name}&password={quoted}",
        "postgresql://{name}@{socket}%2Fabsent:{port},{socket}:{port}/{name}",
        "host=127.0.0.1 port={port} user={name} dbname={name} password='{password}'",
    ],
)
def test_each_spelling_connects_from_both_engines(postgres, empty_url, spelling):
    name = make_url(role_url(postgres, empty_url)).username
    socket = quote(str(postgres.folder), safe="")
    address = spelling.format(
        name=name, port=postgres.port, socket=socket, password=PASSWORD, quoted=QUOTED_PASSWORD
    )
    who = text("SELECT current_user")

    async def ask():
        async with create_async_store_engine(address, poolclass=NullPool).connect() as connection:
            return await connection.scalar(who)

    with engine_for(address).connect() as connection:
        assert connection.scalar(who) == asyncio.run(ask()) == name


def test_ssl_true_never_falls_back_to_plain_text(postgres):
    with pytest.raises(OperationalError, match="SSL was required"):
        engine_for(f"{postgres.url(tcp=True)}?ssl=true").connect()


def test_pgbouncer_true_prepares_nothing(empty_url):
    with engine_for(f"{empty_url}&pgbouncer=true").connect() as connection:
        assert connection.connection.driver_connection.prepare_threshold is None


@pytest.mark.parametrize(
    ("address", "says"),
    [
        ("", "malformed"),
        ('""', "malformed"),
        (None, "malformed"),
        (f"postgres:/me:{SECRET}@db/app", "malformed"),
        (f"postgres://me:{SECRET}/app", "malformed"),
        (f"postgres://me:{SECRET}@db:port/app", "malformed"),
        (f"postgres://db:5432/app?typo=a@b&password={SECRET}", "'typo'"),
        (f"host=db password=two {SECRET}", "malformed"),
        (f"host=db password='{SECRET}", "malformed"),
        (f"postgres://me:p@{SECRET}@db/app", "%40"),
        (f"postgres://me:p@{SECRET}/x@db/app", "%40"),
        (f"postgres://me:p@x?{SECRET}@db/app", "%40"),
        (f"postgres://me:p@x?{SECRET}=y@db/app", "%40"),
        (f"mysql://me:{SECRET}@db/app", "must start with"),
        (URL.create("sqlite"), "must start with"),
        (f"postgres://db/app?port={SECRET}", "ports"),
        (f"postgres://a,b,c/app?port=1,2&password={SECRET}", "ports"),
        (f"postgres://me:{SECRET}%00@db/app?sslmode=require", "NUL"),
        (f"postgres://db/app?ssl={SECRET}", "'ssl'"),
        (f"postgres://me:{SECRET}@db/app?connection_limit=5", "'connection_limit'"),
        (f"host=db pasword={SECRET}", "'pasword'"),
        (f"postgres://me:{SECRET}@db/app?schema=public", "'schema': pass schema="),
        ("postgres://db/app?prepare_threshold=None", "'prepare_threshold'.*connect_args"),
    ],
)
@pytest.mark.parametrize("create", [create_store_engine, create_async_store_engine])
def test_a_bad_address_is_refused_with_its_cause_and_without_its_password(create, address, says):
    with pytest.raises(ValidationError, match=f"^url .*{says}") as caught:
        create(address)
    assert caught.value.__context__ is None
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("address", [f"postgres://db?user=me@x&password={SECRET}", f"password={SECRET}"])
def test_a_password_stays_out_of_the_engines_repr(address):
    engine = create_store_engine(address)
    assert engine.url.password == SECRET
    assert SECRET not in repr(engine)


def test_settings_typed_in_the_wrong_place_are_not_quoted_back():
    assert "extra argument" in cli("migrate", "host=db password = 'a word-marker'", code=2).stderr
