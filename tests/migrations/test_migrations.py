import asyncio
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.exc import ProgrammingError

import chamvi_store_db.asyncio as aio
from chamvi_store_db import (
    MIGRATION_LOCK_NAME,
    SchemaError,
    ValidationError,
    create_store_engine,
    metadata,
    migrate_store,
    pending_migrations,
)
from chamvi_store_db.migrations import runner
from tests.support.operators import (
    connect,
    engine_for,
    finish,
    migration_lock,
    role_url,
    sql,
    start,
    structure,
    tables,
    wait_for_waiters,
    wait_until,
)

ALL = list(runner.history())
OURS = {*metadata.tables, "chamvi_alembic_version"}


def test_an_empty_database_is_migrated_once(empty_url):
    engine = engine_for(empty_url)
    assert migrate_store(engine) == ALL
    assert tables(empty_url) == OURS
    assert migrate_store(engine) == pending_migrations(engine) == []


def test_asking_what_is_pending_writes_nothing(empty_url):
    engine = engine_for(f"{empty_url}&options=-cdefault_transaction_read_only%3Don")
    assert pending_migrations(engine) == pending_migrations(engine, schema="absent") == ALL


def test_the_revisions_build_what_the_models_declare(database_url, empty_url):
    """Alembic's own check overlooks the predicates of partial indexes and the names of keys."""

    def declared(url):
        return {
            row
            for row in structure(url)
            if row[0] not in ("table", "compression", "view") and "alembic" not in row[1]
        }

    metadata.create_all(engine_for(empty_url))
    assert declared(database_url) == declared(empty_url)


def test_busy_tables_leave_room_for_hot_updates_and_values_use_lz4(database_url):
    found = {(kind, name): value for kind, name, value in structure(database_url)}
    for name in ("runs", "checkpoints", "kv", "locks", "conversations"):
        assert "fillfactor=" in found["table", f"chamvi_{name}"]
    [(methods,)] = sql(
        database_url, "SELECT enumvals FROM pg_settings WHERE name = 'default_toast_compression'"
    )
    assert (found.get(("compression", "chamvi_checkpoint_messages.messages")) == "l") == ("lz4" in methods)


def test_eight_processes_migrate_at_once_though_the_first_is_killed(empty_url):
    def migrator():
        return start("chamvi_store_db", "migrate", "--url", empty_url)

    with connect(empty_url) as obstacle, obstacle.transaction(force_rollback=True):
        # The first process stops here, holding the lock, with most of the tables made.
        obstacle.execute("CREATE TABLE chamvi_conversation_operations ()")
        victim = migrator()
        wait_for_waiters(empty_url, 1)
        others = [migrator() for _ in range(8)]
        wait_for_waiters(empty_url, 9)
        victim.kill()
        victim.communicate()
    assert sorted(finish(process).stdout.split()[0] for process in others) == ["Applied", *["The"] * 7]
    assert tables(empty_url) == OURS
    assert not sql(empty_url, "SELECT FROM pg_locks WHERE locktype = 'advisory' AND objid = 2333924917")


@pytest.mark.parametrize("isolation", ["AUTOCOMMIT", "SERIALIZABLE"])
@pytest.mark.parametrize("schema", [None, "new"])
def test_waiters_see_the_winners_work_whatever_the_isolation_and_timeouts(empty_url, isolation, schema):
    engine = engine_for(empty_url, isolation_level=isolation, connect_args={"options": "-c lock_timeout=200"})
    with ThreadPoolExecutor() as pool, migration_lock(empty_url):
        results = [pool.submit(migrate_store, engine, schema=schema) for _ in range(3)]
        outlasted = "SELECT FROM pg_locks WHERE objid = 2333924917 AND waitstart < now() - interval '0.3s'"
        wait_until(lambda: len(sql(empty_url, outlasted)) == 3)
    assert sorted(result.result() for result in results) == [[], [], ALL]


def test_the_lock_is_the_typescript_packages(empty_url):
    assert sql(empty_url, "SELECT hashtextextended(%s, 0)", [MIGRATION_LOCK_NAME]) == [
        (-6540632433763754443,)
    ]


def test_threads_migrate_different_schemas_and_databases(empty_url, database_url):
    targets = [(url, schema) for url in (empty_url, database_url) for schema in "abcd"]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda to: migrate_store(engine_for(to[0]), schema=to[1]), targets))
    assert results == [ALL] * 8
    assert all(tables(*target) == OURS for target in targets)


def test_tasks_on_one_loop_migrate_different_schemas(empty_url):
    async def both():
        engine = aio.create_store_engine(empty_url, poolclass=NullPool)
        applied = await asyncio.gather(*(aio.migrate_store(engine, schema=name) for name in "ab"))
        return applied, await aio.pending_migrations(engine, schema="a")

    assert asyncio.run(both()) == ([ALL, ALL], [])


@pytest.mark.parametrize("schema", ["Tenant-A", 'a"; --', "100%s :x", "租户", "user", "a,b"])
def test_any_schema_name_works_on_a_pool_of_one_and_the_session_is_left_as_it_was(empty_url, schema):
    engine = create_engine(empty_url, pool_size=1, max_overflow=0, isolation_level="AUTOCOMMIT")

    def session():
        with engine.connect() as connection:
            settings = connection.execute(
                text("SELECT name, setting FROM pg_settings WHERE context = 'user'")
            )
            return {*map(tuple, settings), connection.connection.driver_connection.autocommit}

    before = session()
    assert migrate_store(engine, schema=schema) == ALL
    assert pending_migrations(engine, schema=schema) == []
    assert session() >= before  # loading PL/pgSQL adds settings of its own
    engine.dispose()
    assert (tables(empty_url, schema), tables(empty_url)) == (OURS, set())


def test_migrating_prepares_no_statement_that_a_pooler_could_lose(database_url):
    engine = create_store_engine(database_url, pool_size=1, connect_args={"prepare_threshold": 1})
    prepared = text("SELECT statement FROM pg_prepared_statements")
    for _ in range(3):
        migrate_store(engine)
    with engine.connect() as connection:
        assert connection.scalars(prepared).all() == []
        assert connection.connection.driver_connection.prepare_threshold == 1
    engine.dispose()


def test_a_schema_is_not_mistaken_for_the_migrated_one_on_the_search_path(engine):
    assert migrate_store(engine.execution_options(schema_translate_map={None: "public"}), schema="b") == ALL


@pytest.mark.parametrize("schema", ["", "x" * 64, "a\0", 7])
def test_a_schema_name_that_postgresql_would_change_is_refused(engine, schema):
    with pytest.raises(ValidationError, match="schema"):
        migrate_store(engine, schema=schema)


def test_the_applications_alembic_history_and_logging_are_untouched(empty_url):
    sql(empty_url, "CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
    loggers = [logging.getLogger(name) for name in ("", "alembic", "application")]
    before = [(logger.level, logger.disabled, list(logger.handlers)) for logger in loggers]
    migrate_store(engine_for(empty_url))
    assert [(logger.level, logger.disabled, logger.handlers) for logger in loggers] == before
    assert sql(empty_url, "TABLE alembic_version") == [("theirs",)]


def test_a_role_with_data_rights_boots_on_a_current_schema_without_the_lock(postgres, database_url):
    url = role_url(
        postgres, database_url, "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {}"
    )
    with migration_lock(database_url):
        assert migrate_store(engine_for(url)) == []


def test_a_role_that_owns_only_its_schema_migrates_it(postgres, empty_url):
    url = role_url(postgres, empty_url, "CREATE SCHEMA mine AUTHORIZATION {}", "CREATE SCHEMA theirs")
    assert migrate_store(engine_for(url), schema="mine") == ALL
    with pytest.raises(SchemaError, match="grant it USAGE"):
        migrate_store(engine_for(url), schema="theirs")


def test_a_schema_from_a_newer_release_is_left_alone(engine, database_url, caplog):
    sql(database_url, "UPDATE chamvi_alembic_version SET version_num = 'future'")
    assert migrate_store(engine) == pending_migrations(engine) == []
    assert "newer release" in caplog.text


def test_a_later_revision_is_applied_on_top(engine, database_url, tmp_path, monkeypatch):
    shutil.copytree(Path(runner.__file__).parent / "versions", tmp_path / "versions")
    (tmp_path / "versions/next.py").write_text(
        f"revision, down_revision = 'next', {ALL[-1]!r}\n"
        "def upgrade(op): op.execute('ALTER TABLE chamvi_kv ADD note text')"
    )
    monkeypatch.setattr(runner, "_scripts", lambda: runner.ScriptDirectory(str(tmp_path)))
    monkeypatch.setattr(runner, "history", runner.history.__wrapped__)
    assert migrate_store(engine) == ["next"]
    assert sql(
        database_url, "SELECT version_num, (SELECT max(note) FROM chamvi_kv) FROM chamvi_alembic_version"
    ) == [("next", None)]


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
@pytest.mark.parametrize("create", [create_engine, create_store_engine])
def test_another_encoding_is_refused(postgres, encoding, create):
    url = postgres.create_database(
        f"{encoding}_{create.__name__}", f"TEMPLATE template0 ENCODING '{encoding}'"
    )
    with pytest.raises(SchemaError, match=f"{encoding}.*UTF8"):
        migrate_store(create(url, poolclass=NullPool))
    assert not tables(url)


def test_a_migration_that_fails_changes_nothing_even_in_autocommit(empty_url):
    sql(empty_url, "CREATE TABLE chamvi_conversation_notes ()")
    with pytest.raises(ProgrammingError, match="already exists"):
        migrate_store(engine_for(empty_url, isolation_level="AUTOCOMMIT"))
    assert tables(empty_url) == {"chamvi_conversation_notes"}
