import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

import chamvi_store_db as api
from chamvi_store_db.migrations.adoption import adopt
from chamvi_store_db.testing import ManualClock
from tests.migrations import typescript
from tests.support.operators import (
    cli,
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
)

DAY = datetime(2026, 1, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)
CHAT = api.ConversationIdentity(
    agent="support", channel="chat", account="main", chat="room-1", audience="direct"
)


def everything(url):
    rows = {name: sorted(sql(url, f"SELECT t::text FROM {name} t")) for name in tables(url)}
    return structure(url), rows


@pytest.fixture
def old_url(empty_url):
    return typescript.build(empty_url)


@pytest.fixture
def clock():
    return ManualClock(DAY)


@pytest.fixture
def store(old_url, clock):
    engine = api.create_store_engine(old_url)
    adopt(engine)
    yield api.create_database_store(engine, clock=clock)
    engine.dispose()


def test_migrate_refuses_the_old_tables_and_names_the_way_out(old_url):
    before = everything(old_url)
    with pytest.raises(api.SchemaError, match="chamvi-store adopt"):
        api.migrate_store(engine_for(old_url))
    for command in (["migrate", "--check"], ["purge"]):
        assert "chamvi-store adopt" in cli(*command, "--url", old_url, code=1).stderr
    assert everything(old_url) == before


def test_the_command_keeps_every_row_and_ends_at_a_fresh_schema(old_url, database_url):
    counts = {name: len(rows) for name, rows in everything(old_url)[1].items() if name != "migrations"}
    report = json.loads(cli("adopt", "--url", old_url, "--json").stdout)
    assert report == {
        "adopted": True,
        "rows": counts,
        "orphan_steps": 1,
        "orphan_checkpoints": 1,
        "dropped_indexes": [],
    }
    assert all(counts.values())
    assert structure(old_url) == structure(database_url)
    assert api.migrate_store(engine_for(old_url)) == []


def test_a_second_run_does_nothing(old_url):
    assert "Kept 1 step and 1 checkpoint whose run is missing" in cli("adopt", "--url", old_url).stdout
    before = everything(old_url)
    assert "Nothing to adopt" in cli("adopt", "--url", old_url).stdout
    assert everything(old_url) == before


def test_an_early_run_reads_back(store):
    run = store.runs.find_one("early")
    assert run.trigger == api.Trigger(
        id="t",
        agent="support",
        trigger="message",
        channel="slack",
        address="C1",
        payload=None,
        received_at=DAY,
    )
    assert run.taint == api.Taint(DAY.replace(microsecond=123456), "migration:legacy-run")
    assert (run.output, run.waiting) == (None, None)


def test_a_run_with_every_field_reads_back(store):
    trigger = api.Trigger(
        id="t",
        agent="support",
        trigger="message",
        channel="chat",
        address="C2",
        payload={"text": "héllo"},
        received_at=DAY.replace(microsecond=789_000),
        idempotency_key="k",
        invoker=api.Invoker(id="u", kind="user", permissions=["read"]),
        parent=api.TriggerParent(run_id="gone", agent="triage", depth=1),
        attachments=[
            api.Artifact(
                id="a", run_id="full", agent="support", media_type="image/png", size=3, created_at=DAY
            )
        ],
    )
    assert store.runs.find_one("full") == api.Run(
        id="full",
        agent="support",
        status="failed",
        trigger=trigger,
        usage=api.Usage(3, 4),
        address="C2",
        output={"n": [1, 2.5, None]},
        error=api.RunError("boom", "it broke"),
        cancel_requested=False,
        created_at=DAY,
        updated_at=DAY,
        started_at=DAY,
        finished_at=DAY + HOUR,
    )


def test_a_waiting_run_can_be_answered(store):
    run = store.queue.resume("waits", "ap", "y")
    assert (run.status, run.waiting.notified_at) == ("interrupted", DAY)
    assert run.waiting.options == [api.ApprovalOption(id="y", label="Yes")]


def test_a_waiting_run_times_out(store, clock):
    agents = ["support", "verbose"]
    assert store.queue.claim_next("w", HOUR, agent=agents, limit=9) == []
    clock.advance(HOUR)
    assert [run.id for run in store.queue.claim_next("w", HOUR, agent=agents, limit=9)] == [
        "long-approval",
        "waits",
    ]


def test_a_long_line_on_one_key_drains_in_order(store):
    for n in range(10, 22):
        [run] = store.queue.claim_next("w", HOUR, agent="mailer", limit=9)
        assert store.queue.finish(run, "completed").id == f"line-{n}"


def test_steps_keep_their_order_and_new_ones_follow(store):
    first = store.steps.find("full")[0]
    store.steps.insert(replace(first, name="third"))
    assert first.input == {"q": 1}
    assert [step.name for step in store.steps.find("full")] == ["first", "second", "third"]


def test_orphans_read_back(store):
    assert [step.name for step in store.steps.find("orphan")] == ["lost"]
    assert store.checkpoints.find_one("orphan").messages == ["alone"]


@pytest.mark.parametrize(
    ("run_id", "messages"), [("early", []), ("chats", [{"role": "user", "content": "日本語"}, 2])]
)
def test_a_checkpoint_reads_back_and_grows(store, run_id, messages):
    checkpoint = store.checkpoints.find_one(run_id)
    assert checkpoint.messages == messages
    for message in "ab":
        checkpoint = replace(checkpoint, messages=[*checkpoint.messages, message])
        store.checkpoints.save(checkpoint)
        assert store.checkpoints.find_one(run_id) == checkpoint


def test_keys_locks_and_claims_still_hold(store):
    assert store.idempotency.claim("support:chât", "鍵", "new", HOUR) == api.IdempotencyClaim(False, "full")
    assert not store.locks.acquire("nightly", "me", HOUR)
    assert store.runs.find_one("chats").claim == api.Claim("node-1", DAY + 5 * HOUR)


def test_effects_state_artifacts_and_revisions_read_back(store):
    effects = [store.effects.find_one(key).result for key in ("sql-null", "json-null", "sent")]
    assert effects == [None, None, {"ok": True}]
    assert store.state.find("support") == [api.StateEntry("Z", "\\u0000"), api.StateEntry("none", None)]
    assert (store.artifacts.find_one("a").filename, store.artifacts.read("a")) == ("a.png", b"\0\xff\x10")
    assert store.agent_revisions.find() == [api.AgentRevision(agent="support", hash="abc", changed_at=DAY)]


def test_documents_are_found_by_their_fields(store):
    def found(**where):
        return "".join(
            document.id for document in store.state.find_documents("support", "people", where=where)
        )

    assert found() == "Bacd"
    assert found(age=1, home={"aa": 2, "b": 1}) == found(note=api.MISSING) == "a"
    assert (found(note=None), found(tags=["x"])) == ("B", "")


def test_a_conversation_goes_on_in_mid_turn(store, old_url):
    chats = store.conversations
    scope = chats.find_one(CHAT)
    assert store.runs.find_one("chats").conversation == api.ConversationBinding(scope, "again")
    assert chats.begin_turn(scope, "chats", "again").snapshot.messages == [{"role": "user", "content": "hi"}]
    assert [item.target for item in chats.pending_emits(scope, "chats")] == [api.EmitTarget("chat", "")]
    source = api.NoteSource(run_id="chats", tool_call_id="call", step_index=0)
    chats.apply_note(
        scope, api.SetNote(id="op", input_hash="hash", source=source, key="name", text="replayed")
    )
    assert chats.find_one_note(scope, "name").text == "Ada"
    chats.prepare_emit(scope, item_id="emit:2", run_id="chats", text="bye")
    assert [item.text for item in chats.find_items(scope, limit=9).data] == ["hi", "hello", "bye"]
    assert sql(old_url, "SELECT item_count FROM chamvi_conversations") == [(4,)]


def test_the_applications_tables_keys_and_migrations_stay(old_url):
    sql(old_url, """CREATE TABLE "my orders" (run varchar CONSTRAINT "100%:k" REFERENCES chamvi_runs)""")
    sql(old_url, """INSERT INTO "my orders" VALUES ('full'); CREATE INDEX mine ON chamvi_runs (thread)""")
    report = adopt(engine_for(old_url))
    assert report.dropped_indexes == ["CREATE INDEX mine ON public.chamvi_runs USING btree (thread)"]
    assert sql(old_url, "SELECT name FROM migrations") == [("TheApplicationsOwn1",)]
    assert sql(old_url, 'TABLE "my orders"') == [("full",)]
    with pytest.raises(psycopg.errors.ForeignKeyViolation, match="100%:k"):
        sql(old_url, """INSERT INTO "my orders" VALUES ('unknown')""")


@pytest.mark.parametrize(
    "rights",
    [
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {}",
        "ALTER TABLE chamvi_runs OWNER TO {0}; ALTER TABLE chamvi_checkpoints OWNER TO {0}",
    ],
)
def test_the_services_role_keeps_its_rights(postgres, old_url, rights):
    engine = engine_for(role_url(postgres, old_url, rights))
    adopt(engine_for(old_url))
    assert api.migrate_store(engine) == []
    assert api.create_database_store(engine).checkpoints.find_one("orphan").messages == ["alone"]


def test_a_named_schema_is_adopted_and_its_neighbour_is_not(old_url, database_url):
    typescript.build(old_url, before='CREATE SCHEMA "Tenant-A"; SET search_path = "Tenant-A"')
    before = everything(old_url)
    cli("adopt", "--url", old_url, "--schema", "Tenant-A")
    assert structure(old_url, "Tenant-A") == structure(database_url)
    assert everything(old_url) == before


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("DELETE FROM migrations WHERE name LIKE 'Conv%'", "upgrade it with @chamvi/store-db 0.5 first"),
        ("INSERT INTO migrations VALUES (99, 1, 'RunLineage1792800000000')", "0.6 or 0.7.*RunLineage"),
        ("UPDATE migrations SET name = 'UuidBaseline1794096000000'", "0.8 or later.*UuidBaseline"),
        ("UPDATE migrations SET name = 'RunTaint1792800000000' WHERE name LIKE 'Conv%'", "development build"),
        ("DROP TABLE migrations", "version is unknown"),
        ("ALTER TABLE chamvi_docs ADD tenant text", "chamvi_docs differs.*tenant"),
        ("CREATE VIEW report AS SELECT id FROM chamvi_runs", "view report"),
        ("ALTER TABLE chamvi_kv ENABLE ROW LEVEL SECURITY", "row security on chamvi_kv"),
        ("ALTER TABLE chamvi_kv ADD CONSTRAINT named CHECK (key <> '')", "constraint named"),
        ("DROP TABLE chamvi_runs CASCADE", "chamvi-store migrate"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(old_url, change, says):
    sql(old_url, change)
    before = everything(old_url)
    with pytest.raises(api.SchemaError, match=says):
        adopt(engine_for(old_url))
    assert everything(old_url) == before


def test_a_row_that_cannot_be_converted_changes_nothing_and_is_not_quoted(old_url):
    sql(old_url, """UPDATE chamvi_runs SET waiting = '{"expiresAt": "word-marker"}' WHERE id = 'waits'""")
    before = everything(old_url)
    assert "cannot be converted" in cli("adopt", "--url", old_url, code=1).stderr
    assert everything(old_url) == before


def test_a_kill_in_mid_adoption_changes_nothing(old_url):
    before = everything(old_url)
    with connect(old_url) as obstacle, obstacle.transaction():
        obstacle.execute("SELECT FROM migrations FOR UPDATE")  # needed once the old tables are dropped
        process = start("chamvi_store_db", "adopt", "--url", old_url)
        wait_for_waiters(old_url, 1)
        process.kill()
        process.communicate()
    with migration_lock(old_url):
        assert everything(old_url) == before
    assert adopt(engine_for(old_url)).rows["chamvi_runs"] == 17


def test_a_write_in_flight_is_waited_for_and_kept(old_url):
    with connect(old_url) as replica, replica.transaction():
        replica.execute("INSERT INTO chamvi_effects VALUES ('late', '1')")
        process = start("chamvi_store_db", "adopt", "--url", old_url)
        wait_for_waiters(old_url, 1)
    finish(process)
    assert sql(old_url, "SELECT result FROM chamvi_effects WHERE key = 'late'") == [(1,)]


def test_a_typescript_replica_gets_errors_afterwards(old_url):
    statements = [
        "SELECT messages FROM chamvi_checkpoints",
        "INSERT INTO chamvi_checkpoints (run_id, step_index, messages, created_at) "
        "VALUES ('chats', 9, '[]', now())"
        " ON CONFLICT (run_id) DO UPDATE SET messages = excluded.messages",
        "INSERT INTO chamvi_idempotency_keys (scope, key, run_id, expires_at) VALUES ('s', 'k', 'r', now())"
        " ON CONFLICT DO NOTHING",
        "INSERT INTO chamvi_docs (agent, collection, id, doc) VALUES ('support', 'people', 'a', '{}')"
        " ON CONFLICT (agent, collection, id) DO UPDATE SET doc = excluded.doc",
        """SELECT id FROM chamvi_docs WHERE doc @> '{"age": 2}'::jsonb""",
        "INSERT INTO chamvi_runs (id, agent, status, trigger, usage, created_at, updated_at)"
        " VALUES ('new', 'a', 'queued', '{}', '{}', now(), now()) ON CONFLICT DO NOTHING",
    ]
    with connect(old_url) as replica:
        for statement in statements:
            replica.execute(statement, prepare=True)
        adopt(engine_for(old_url))
        for statement in statements:
            with pytest.raises((psycopg.ProgrammingError, psycopg.IntegrityError)):
                replica.execute(statement, prepare=True)
