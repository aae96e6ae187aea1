"""A window of history that slides writes only what is new, and what slid out does not pile up."""

import random
import re
from pathlib import Path

import pytest
from sqlalchemy import text

from alembic import command
from chamvi_store_db import CheckpointAppend, create_database_store, create_memory_store
from chamvi_store_db.repositories.checkpoints import CheckpointWriter
from chamvi_store_db.testing.contract.samples import START, TTL, make_checkpoint, make_run
from tests.support.operators import alembic_config

SYSTEM = {"role": "system", "content": "Be brief. " * 20}


def message(number):
    return {"n": number, "content": "words " * 30}


def window(turn, fixed=1, width=40):
    """Built anew on each call."""
    return [dict(SYSTEM)] * fixed + [message(n) for n in range(max(0, 2 * turn - width), 2 * turn)]


@pytest.fixture
def offered(monkeypatch):
    """Each delta that a backend was offered."""
    seen, deltas = [], CheckpointWriter.deltas
    monkeypatch.setattr(
        CheckpointWriter, "deltas", lambda *args: (seen.append(delta) or delta for delta in deltas(*args))
    )
    return seen


def query(engine, sql):
    with engine.connect() as connection:
        return connection.scalars(text(sql)).all()


@pytest.mark.parametrize("fixed", [0, 2], ids=["alone", "behind fixed messages"])
@pytest.mark.parametrize("through", ["save", "record_progress"])
def test_a_window_writes_in_proportion_to_its_new_messages(any_store, offered, fixed, through):
    any_store.queue.enqueue(make_run())
    (run,) = any_store.queue.claim_next("worker", TTL)
    for turn in range(1, 81):
        checkpoint = make_checkpoint(step_index=turn, messages=window(turn, fixed))
        if through == "save":
            any_store.checkpoints.save(checkpoint)
        else:
            any_store.queue.record_progress(run, checkpoint=checkpoint)
        assert any_store.checkpoints.find_one("run") == checkpoint
    assert len(offered) == 80
    assert sum(len(delta.messages) for delta in offered) < 2.2 * len(str(window(80, fixed, width=160)))
    assert max(sum(map(len, delta.hint.chunks)) for delta in offered) < 2 * len(str(window(80, fixed)))


def test_processes_that_load_in_turn_slide_and_the_documented_query_agrees(store, engine, offered):
    documented = re.search(
        r"SELECT message\n[^;]*", (Path(__file__).parents[2] / "docs/migrations.md").read_text()
    )
    store.runs.insert(make_run("r1"))
    for turn in range(20, 70):
        checkpoints = create_database_store(engine).checkpoints
        checkpoints.find_one("r1")
        checkpoints.save(make_checkpoint("r1", step_index=turn, messages=window(turn)))
        assert query(engine, documented[0]) == window(turn)
        (stored,) = query(engine, "SELECT sum(length(messages::text)) FROM chamvi_checkpoint_messages")
        assert stored < 2 * len(str(window(turn)))
    assert sum(delta.base is None for delta in offered) == 4


@pytest.mark.parametrize("last", [window(33), [*window(32), "more"]], ids=["a slide", "an append"])
def test_the_same_messages_stored_in_another_way_do_not_mislead_a_save(store, engine, offered, last):
    store.runs.insert(make_run())
    for turn in (30, 31, 32):
        store.checkpoints.save(make_checkpoint(messages=window(turn)))
    assert offered[-1].dropped == 2
    other = create_database_store(engine)
    for messages in (["else"], window(32)):
        other.checkpoints.save(make_checkpoint(messages=messages))
    for messages in (last, [SYSTEM, *last[3:], "end"]):
        store.checkpoints.save(make_checkpoint(messages=messages))
        assert other.checkpoints.find_one("run").messages == messages
    assert query(engine, "SELECT min(position) FROM chamvi_checkpoint_messages") == [0]


def test_any_mix_of_slides_appends_and_edits_reads_back(any_store, offered):
    any_store.runs.insert(make_run())
    dice, kinds = random.Random(7), [1, 1.0, True, "],[", b"\xff", [1], {"a": None}, "\x00"]
    messages = dice.choices(kinds, k=30)
    for turn in range(250):
        new, move = dice.choices(kinds, k=dice.randrange(4)), dice.random()
        if move < 0.1 and turn:
            more = CheckpointAppend(
                run_id="run", step_index=turn, after=len(messages), messages=new, created_at=START
            )
            any_store.checkpoints.save(more)
            messages += new
        else:
            if move < 0.2:
                messages[dice.randrange(len(messages))] = dice.choice([*kinds, "\ud800"])
            elif len(messages) > 20:
                start = turn // 50
                del messages[start : start + dice.randrange(5)]
            messages += new
            any_store.checkpoints.save(make_checkpoint(step_index=turn, messages=messages))
        assert repr(any_store.checkpoints.find_one("run").messages) == repr(messages)
    assert sum(delta.dropped > 0 for delta in offered) > 30


def test_a_downgrade_keeps_a_window_as_it_reads(store, engine, database_url, offered):
    store.runs.insert(make_run())
    odd = [b"\xff", "\x00", None]
    for turn in (30, 31, 32):
        store.checkpoints.save(make_checkpoint(messages=[*odd, *window(turn)]))
    assert offered[-1].dropped == 2
    command.downgrade(alembic_config(database_url, "drop_data=true"), "0001")
    command.upgrade(alembic_config(database_url), "head")
    assert store.checkpoints.find_one("run").messages == [*odd, *window(32)]


def test_a_transcript_that_only_grows_after_a_rewrite_is_not_held_for_ever(offered):
    store = create_memory_store()
    store.runs.insert(make_run())
    for messages in (["long"], *(["summary", *range(turn)] for turn in range(1100))):
        store.checkpoints.save(make_checkpoint(messages=messages))
    assert (len(offered[2].hint.chunks), offered[-1].hint.chunks) == (2, ())
    assert sum(delta.base is None for delta in offered) == 2
