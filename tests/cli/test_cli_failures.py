"""Bad input and bad surroundings. `cli` itself asserts that no traceback or password is shown."""

import socket
from datetime import UTC, datetime, timedelta

import pytest

from chamvi_store_db.cli import options
from tests.support.operators import QUOTED_PASSWORD, cli, role_url


def failure(*arguments, code=1, env=None):
    done = cli(*arguments, code=code, env=env)
    assert done.stdout == ""
    assert 1 <= len(done.stderr.splitlines()) <= 2
    return done.stderr


@pytest.mark.parametrize(
    "command", [["migrate"], ["status"], ["purge"], ["runs"], ["show", "x"], ["adopt"], ["demo"]]
)
def test_a_wrong_password(postgres, command):
    url = f"postgres://postgres:{QUOTED_PASSWORD}@127.0.0.1:{postgres.port}/postgres"
    assert "password authentication failed" in failure(*command, "--url", url, "--json")


def test_a_server_that_is_down():
    with socket.socket() as reserved:  # bound, but not listening
        reserved.bind(("127.0.0.1", 0))
        url = f"postgres://me:{QUOTED_PASSWORD}@127.0.0.1:{reserved.getsockname()[1]}/app"
        assert "Check that the server is up" in failure("status", "--url", url)


def test_a_missing_database(postgres):
    assert 'database "absent" does not exist' in failure("migrate", "--url", postgres.url("absent"))


@pytest.mark.parametrize("command", [["status"], ["purge"], ["runs"], ["show", "x"], ["adopt"]])
def test_an_unmigrated_database(empty_url, command):
    assert "chamvi-store migrate" in failure(*command, "--url", empty_url)


def test_a_role_without_the_right(postgres, database_url):
    assert "permission denied" in failure("runs", "--url", role_url(postgres, database_url))


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("postgres:me:word-marker@db", "user:password@host"),
        ("postgres://me:p@word-marker@db/app", "%40"),
        ("", "malformed"),  # an unset shell variable must not fall back to another database
    ],
)
def test_a_malformed_url(database_url, url, says):
    assert says in failure("purge", "--url", url, env={"DATABASE_URL": database_url})


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["status"], "DATABASE_URL"),
        (["migrate", "postgres://me:word-marker@db/app"], "extra argument"),
        (["postgres://db/app?password=word-marker"], "No such command"),
        (["migrate", "--check", "--sql"], "together"),
        (["status", "--schema", ""], "1 to 63 bytes"),
        (["runs", "--status", "done"], "queued, running"),
        (["runs", "--limit", "-1"], "--limit"),
        (["purge", "--finished-before", "30"], "with its unit"),
        (["purge", "--finished-before", "6m"], "minutes or months"),
        (["purge", "--finished-before", "2999-01-01"], "in the future"),
        (["purge", "--conversations", "--keep-history", "6m"], "minutes or months"),
        (["purge", "--keep-history", "9d"], "need --conversations"),
        (["purge", "--conversations", "--keep-items", "0"], "max_stored_items"),
    ],
)
def test_bad_usage_exits_2(arguments, says):
    assert says in failure(*arguments, code=2)


def test_no_command_lists_the_commands():
    assert "migrate" in cli(code=2).stderr


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("30d", 720),
        ("12H", 12),
        ("90 min", 1.5),
        ("2 weeks", 336),
        (" 1d 12h ", 36),
        ("1.5 days ago", 36),
        ("0s", 0),
        ("1h30m", 1.5),
        ("6mo", 4320),
    ],
)
def test_durations_as_people_type_them(text, hours):
    span = timedelta(hours=hours)
    assert datetime.now(UTC) - span <= options.cutoff(text) <= datetime.now(UTC) - span


@pytest.mark.parametrize("text", ["2026-01-31", "2026-01-31T00:00:00Z", "2026-01-31 09:00+09:00"])
def test_a_date_is_in_utc_unless_it_says_otherwise(text):
    assert options.cutoff(text) == datetime(2026, 1, 31, tzinfo=UTC)


@pytest.mark.parametrize(
    "text",
    ["", "30", "1e3", "20260131", "1:30", "-3d", "nan", "soon", "2026-13-01", "999999 years", "1..2d"],
)
def test_an_ambiguous_or_impossible_age_is_refused(text):
    with pytest.raises(ValueError, match="write"):
        options.cutoff(text)


@pytest.mark.parametrize("text", ["6m", "6M", "6 m ago", "6.m", "1.5m", "1y6m", "6ms", "6 Ms"])
def test_an_age_that_could_be_months_is_never_read_as_less(text):
    with pytest.raises(ValueError, match="minutes or months"):
        options.cutoff(text)


def test_a_time_that_has_not_come_is_refused():
    with pytest.raises(ValueError, match="in the future"):
        options.cutoff((datetime.now(UTC) + timedelta(hours=1)).isoformat())
