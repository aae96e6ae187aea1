"""Alembic's own command line, from a checkout and from the package alone."""

import pytest
from alembic.util import CommandError

from alembic import command
from chamvi_store_db.migrations import runner
from tests.migrations import typescript
from tests.support.operators import (
    ROOT,
    alembic,
    alembic_config,
    finish,
    migration_lock,
    role_url,
    sql,
    start,
    structure,
    tables,
)

HEAD = runner.history()[-1]
FAILED = 255


def test_upgrade_takes_a_url_with_percent_signs_and_builds_the_same_schema(postgres, empty_url, database_url):
    env = {"DATABASE_URL": role_url(postgres, empty_url, "GRANT CREATE ON SCHEMA public TO {}")}
    assert f"-> {HEAD}" in alembic("upgrade", "head", env=env).stderr
    assert structure(empty_url) == structure(database_url)
    assert alembic("current", env=env).stdout == f"{HEAD} (head)\n"


def test_one_line_of_configuration_is_enough_outside_a_checkout(empty_url, database_url, tmp_path):
    (tmp_path / "alembic.ini").write_text("[alembic]\nscript_location = chamvi_store_db:migrations\n")
    env = {"DATABASE_URL": empty_url, "PYTHONPATH": str(ROOT)}
    finish(start("alembic", "upgrade", "head", env=env, cwd=tmp_path))
    assert structure(empty_url) == structure(database_url)


def test_a_url_in_the_configuration_wins_over_the_environment(empty_url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "malformed")
    command.upgrade(alembic_config(empty_url), "head")
    assert "chamvi_runs" in tables(empty_url)


@pytest.mark.parametrize("stored", [None, HEAD, "future"])
def test_an_unknown_revision_fails_whatever_is_stored(empty_url, stored):
    if stored:
        command.upgrade(alembic_config(empty_url), "head")
        sql(empty_url, "UPDATE chamvi_alembic_version SET version_num = %s", [stored])
    with pytest.raises(CommandError, match="Can't locate revision identified by 'haed'"):
        command.upgrade(alembic_config(empty_url), "haed")
    assert bool(tables(empty_url)) == bool(stored)


@pytest.mark.parametrize("target", ["head", "heads", *runner.history()])
def test_a_revision_that_is_already_applied_is_no_error(database_url, target):
    command.upgrade(alembic_config(database_url), target)
    assert sql(database_url, "TABLE chamvi_alembic_version") == [(HEAD,)]


def test_check_finds_no_difference_and_ignores_the_applications_tables(database_url):
    sql(database_url, "CREATE TABLE orders (); CREATE TABLE alembic_version ()")
    assert "No new upgrade operations" in alembic("-x", f"url={database_url}", "check").stdout


def test_check_notices_a_difference_in_a_named_schema(empty_url):
    where = ["-x", f"url={empty_url}", "-x", "schema=Tenant-A"]
    alembic(*where, "upgrade", "head")
    alembic(*where, "check")
    sql(empty_url, 'ALTER TABLE "Tenant-A".chamvi_locks DROP owner')
    assert "add_column" in alembic(*where, "check", code=FAILED).stdout
    assert not tables(empty_url)


def test_history_needs_no_database():
    assert f"-> {HEAD} (head)" in alembic("history").stdout


def test_current_creates_nothing(empty_url):
    assert alembic("-x", f"url={empty_url}", "-x", "schema=absent", "current").stdout == ""
    assert not sql(empty_url, "SELECT FROM pg_namespace WHERE nspname = 'absent'")


def test_the_offline_script_builds_the_same_schema(empty_url, database_url):
    sql(empty_url, alembic("-x", "schema=it's 100%", "upgrade", "head", "--sql").stdout)
    assert structure(empty_url, "it's 100%") == structure(database_url)


def test_upgrade_waits_for_the_lock(empty_url):
    with migration_lock(empty_url):
        process = start("alembic", "-x", f"url={empty_url}", "upgrade", "head")
        assert any("waiting for the migration lock" in line for line in process.stderr)
        assert not tables(empty_url)
    finish(process)
    assert "chamvi_runs" in tables(empty_url)


def test_upgrade_leaves_a_newer_schema_alone(database_url):
    sql(database_url, "UPDATE chamvi_alembic_version SET version_num = 'future'")
    assert "newer release" in alembic("-x", f"url={database_url}", "upgrade", "head").stderr


def test_upgrade_refuses_typescript_tables(empty_url):
    url = typescript.build(empty_url)
    assert "chamvi-store adopt" in alembic("-x", f"url={url}", "upgrade", "head", code=FAILED).stdout


def test_a_downgrade_drops_data_only_when_told_to(database_url):
    sql(database_url, "INSERT INTO chamvi_kv VALUES ('a', 'k', '1')")
    env = {"DATABASE_URL": database_url}
    assert "drop_data=true" in alembic("downgrade", "base", env=env, code=FAILED).stdout
    assert "drop_data=true" in alembic("downgrade", "head:base", "--sql", code=FAILED).stdout
    assert sql(database_url, "SELECT key FROM chamvi_kv") == [("k",)]
    alembic("-x", "drop_data=true", "downgrade", "base", env=env)
    assert tables(database_url) == {"chamvi_alembic_version"}


def test_an_empty_store_goes_down_and_up_again(database_url):
    before, env = structure(database_url), {"DATABASE_URL": database_url}
    alembic("downgrade", "base", env=env)
    assert "chamvi_runs" not in tables(database_url)
    alembic("upgrade", "head", env=env)
    assert structure(database_url) == before


@pytest.mark.parametrize(
    ("arguments", "says"),
    [([], "DATABASE_URL"), (["-x", "url=word-marker"], "malformed"), (["-x", "shema=a"], "-x takes")],
)
def test_bad_arguments_are_explained(arguments, says):
    assert says in alembic(*arguments, "upgrade", "head", code=FAILED).stdout


def test_a_wrong_password_is_explained_and_not_shown(postgres):
    url = f"postgres://postgres:word-marker@127.0.0.1:{postgres.port}/postgres"
    assert "password authentication failed" in alembic("-x", f"url={url}", "current", code=FAILED).stdout
