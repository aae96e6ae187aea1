import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.exc import OperationalError

from chamvi_store_db.engine import check_engine, create_async_store_engine, create_store_engine
from chamvi_store_db.errors import ValidationError
from chamvi_store_db.migrations import migrate_store
from chamvi_store_db.testing.postgres import Postgres, PostgresError
from tests.support.operators import sql, wait_until

BACKEND = text("SELECT pg_backend_pid()")
SECRET = "hunter" + "2"  # in two parts, so that no line of a traceback holds it


def test_the_url_and_the_options_win_over_the_defaults(empty_url):
    engine = create_store_engine(f"{empty_url}&connect_timeout=3", connect_args={"keepalives_idle": 7})
    with engine.connect() as connection:
        used = connection.connection.driver_connection.info.get_parameters()
    engine.dispose()
    assert (used["connect_timeout"], used["keepalives_idle"], used["tcp_user_timeout"]) == ("3", "7", "30000")


def test_errors_hide_their_parameters(engine):
    with engine.connect() as connection, pytest.raises(OperationalError) as caught:
        connection.execute(text("SELECT :x, pg_cancel_backend(pg_backend_pid()), pg_sleep(9)"), {"x": SECRET})
    assert SECRET not in str(caught.value)


def test_a_burst_of_connections_is_reused_and_not_reopened(engine):
    def burst():
        connections = [engine.connect() for _ in range(16)]
        backends = {connection.scalar(BACKEND) for connection in connections}
        for connection in connections:
            connection.close()
        return backends

    assert burst() == burst()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_never_shares_the_parents_connection(empty_url):
    engine = create_store_engine(empty_url)
    migrate_store(engine)
    with engine.connect() as connection:
        parent = connection.scalar(BACKEND)
    if not (child := os.fork()):
        code = 2
        try:
            with engine.connect() as connection:
                code = int(connection.scalar(BACKEND) == parent)
            engine.dispose()
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    with engine.connect() as connection:
        assert connection.scalar(BACKEND) == parent
    engine.dispose()


def test_the_async_engine_connects_and_has_a_sync_side(empty_url):
    engine = create_async_store_engine(make_url(empty_url))

    async def ask():
        async with engine.connect() as connection:
            answer = await connection.scalar(text("SELECT 1"))
        await engine.dispose()
        return answer

    assert asyncio.run(ask()) == 1
    assert check_engine(engine, is_async=True) is engine.sync_engine


@pytest.mark.parametrize(
    ("engine", "is_async", "says"),
    [
        ("postgres://db/app", False, "not str: pass chamvi_store_db.create_store_engine"),
        (create_engine("sqlite://"), False, "not on sqlite"),
        (create_store_engine("postgres://db/app"), True, "must be an AsyncEngine"),
        (create_async_store_engine("postgres://db/app"), False, "in chamvi_store_db.asyncio"),
        (create_async_store_engine("postgres://db/app").sync_engine, False, "must be an Engine"),
    ],
)
def test_the_wrong_engine_is_told_what_to_pass(engine, is_async, says):
    with pytest.raises(ValidationError, match=says):
        check_engine(engine, is_async=is_async)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_throwaway_server_goes_with_its_process(ending):
    program = """if True:
        from chamvi_store_db.testing.postgres import Postgres
        with Postgres() as server:
            print(server.folder, flush=True)
            input()"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, text=True) as owner:
        folder = Path(owner.stdout.readline().strip())
        assert folder.stat().st_mode & 0o777 == 0o700
        postmaster = int((folder / "data/postmaster.pid").read_text().split()[0])
        owner.send_signal(ending)
        wait_until(lambda: not folder.exists())
    state = ["ps", "-o", "stat=", "-p", str(postmaster)]
    wait_until(lambda: subprocess.run(state, capture_output=True, text=True).stdout.strip()[:1] in ("", "Z"))


def test_the_throwaway_server_keeps_commits_through_a_crash_and_listens_on_no_port():
    with Postgres({"work_mem": "5MB"}) as server:
        url = server.create_database('odd "name"')
        sql(server.url(), "CREATE TABLE kept AS SELECT 1")
        server.crash()
        server.start()
        assert sql(server.url(), "TABLE kept") == [(1,)]
        with create_store_engine(url, poolclass=NullPool).connect() as connection:
            settings = "SELECT current_setting('listen_addresses'), current_setting('work_mem')"
            assert connection.execute(text(settings)).one() == ("", "5MB")
        with pytest.raises(PostgresError, match="no port"):
            server.url(tcp=True)
    assert not server.folder.exists()


def test_a_folder_without_a_server_is_named(tmp_path):
    with pytest.raises(PostgresError, match="does not hold initdb"):
        Postgres(bin_dir=tmp_path)
