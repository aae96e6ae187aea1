"""Tables whose revision cannot be read may hold live data, so no message advises dropping them."""

import re

import pytest
from alembic.util import CommandError

from alembic import command
from chamvi_store_db import SchemaError, metadata, migrate_store, pending_migrations
from chamvi_store_db.migrations import runner
from chamvi_store_db.migrations.adoption import adopt
from tests.support.operators import alembic_config, cli, engine_for, role_url, sql

ROW = "INSERT INTO chamvi_kv (agent, key, value) VALUES ('a', 'k', '1')"


def refusal(url):
    """What every way in says."""
    messages = set()
    for call in (migrate_store, pending_migrations, adopt):
        with pytest.raises(SchemaError) as caught:
            call(engine_for(url))
        messages.add(str(caught.value))
    [message] = messages
    assert "drop" not in message.lower()
    return message


def follow_the_advice(url, message):
    command.stamp(alembic_config(url), re.findall(r"`alembic stamp (\w+)`", message)[-1])


def test_a_row_that_is_hidden_is_named_and_a_policy_cures_it(postgres, database_url):
    service = role_url(postgres, database_url, "GRANT SELECT ON ALL TABLES IN SCHEMA public TO {}")
    sql(database_url, "ALTER TABLE chamvi_alembic_version ENABLE ROW LEVEL SECURITY")
    assert "row-level security" in refusal(service)
    assert "row-level security" in cli("status", "--url", service, code=1).stderr
    sql(database_url, "CREATE POLICY anyone ON chamvi_alembic_version FOR SELECT USING (true)")
    assert migrate_store(engine_for(service)) == []


@pytest.mark.parametrize("revision", runner.history())
@pytest.mark.parametrize("loss", ["stamped away", "not restored"])
def test_a_row_that_is_gone_comes_back_by_the_advice(empty_url, revision, loss):
    command.upgrade(alembic_config(empty_url), revision)
    sql(empty_url, ROW)
    if loss == "stamped away":
        command.stamp(alembic_config(empty_url), "base")
    else:
        sql(empty_url, "DROP TABLE chamvi_alembic_version CASCADE")
    message = refusal(empty_url)
    assert ("alembic stamp base" if loss == "stamped away" else "restored without it") in message
    follow_the_advice(empty_url, message)
    assert sql(empty_url, "TABLE chamvi_alembic_version") == [(revision,)]
    migrate_store(engine_for(empty_url))
    assert sql(empty_url, "SELECT key FROM chamvi_kv") == [("k",)]


def test_tables_from_create_all_are_refused_until_they_are_stamped(empty_url):
    metadata.create_all(engine_for(empty_url))
    message = refusal(empty_url)
    assert "without migrations" in message
    follow_the_advice(empty_url, message)
    assert migrate_store(engine_for(empty_url)) == []


def test_rows_that_a_policy_hides_from_their_owner_are_not_taken_for_an_empty_table(postgres, empty_url):
    owner = role_url(postgres, empty_url, "GRANT CREATE ON SCHEMA public TO {}")
    migrate_store(engine_for(owner))
    sql(owner, f"{ROW}; ALTER TABLE chamvi_kv ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    with pytest.raises(CommandError, match="row-level security"):
        command.downgrade(alembic_config(owner), "base")
    assert sql(empty_url, "SELECT key FROM chamvi_kv") == [("k",)]
