"""An artifact that travels in parts is still written and read as one."""

import random

import pytest
from sqlalchemy import event, text

from chamvi_store_db import InvalidRunStateError, create_database_store
from chamvi_store_db.database.execution.executor import Executor
from chamvi_store_db.database.execution.gate import Gate
from chamvi_store_db.testing.contract.samples import make_artifact

MIB = 2**20
# Each repeats with a period that no part or slice has, and compresses.
ONE, OTHER = (random.Random(seed).randbytes(1009) * (33 * MIB // 1009) for seed in (1, 2))


def ids(engine):
    with engine.connect() as connection:
        return connection.scalars(text("SELECT id FROM chamvi_artifacts")).all()


def test_insert_and_save_keep_their_rules_and_leave_no_piece(store, engine):
    artifacts = store.artifacts
    assert artifacts.insert(make_artifact(), bytearray(ONE))
    assert not artifacts.insert(make_artifact(), OTHER)
    with pytest.raises(InvalidRunStateError):
        artifacts.save(make_artifact(run_id="other"), OTHER)
    assert artifacts.read("file") == ONE
    assert artifacts.save(make_artifact(filename="new"), OTHER).filename == "new"
    assert artifacts.read("file") == OTHER
    assert ids(engine) == ["file"]


def test_a_write_that_stops_halfway_stores_nothing(store, engine):
    store.artifacts.insert(make_artifact(), b"before")
    sent = []

    @event.listens_for(engine, "before_cursor_execute")
    def stop(*_):
        sent.append(1)
        if len(sent) == 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.artifacts.save(make_artifact(), ONE)
    assert (ids(engine), store.artifacts.read("file")) == (["file"], b"before")


def test_a_write_is_part_of_the_callers_transaction(store, engine):
    with engine.connect() as connection:
        view = store.using(connection)
        view.artifacts.insert(make_artifact(), ONE)
        assert view.artifacts.read("file") == ONE
        connection.rollback()
    assert ids(engine) == []


@pytest.mark.parametrize("replacement", [OTHER, b"short"], ids=["as long", "shorter"])
def test_a_read_that_a_save_overtakes_is_not_a_mixture(store, engine, monkeypatch, replacement):
    store.artifacts.insert(make_artifact(), ONE)
    run = Executor.run

    def overtaken(*args):
        monkeypatch.undo()
        first_part = run(*args)
        create_database_store(engine).artifacts.save(make_artifact(), replacement)
        return first_part

    monkeypatch.setattr(Executor, "run", overtaken)
    assert store.artifacts.read("file") == replacement


def test_a_write_in_pieces_counts_as_large_at_the_gate(store, monkeypatch):
    enter, entries = Gate.enter, []
    store.artifacts.find_one("file")
    monkeypatch.setattr(
        Gate, "enter", lambda *args, **kind: entries.append(kind["large"]) or enter(*args, **kind)
    )
    store.artifacts.insert(make_artifact(), ONE)
    assert entries == [True]
