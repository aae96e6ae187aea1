"""docs/examples/chat_bot.py."""

import runpy
from datetime import timedelta
from types import SimpleNamespace

import pytest

from chamvi_store_db import InvalidRunStateError
from tests.examples.test_example_worker import LEASE, Killed
from tests.support.operators import ROOT
from tests.support.tour import Watched

PATH = ROOT / "docs/examples/chat_bot.py"
example = SimpleNamespace(**runpy.run_path(PATH))
TELL, ASK = "I live in Lisbon.", "Where do I live?"


@pytest.fixture
def sent():
    return []


@pytest.fixture
def make_bot(clock, sent):
    return lambda store: example.ChatBot(
        store, example.scripted_model, lambda *call: sent.append(call), clock
    )


@pytest.fixture
def bot(make_bot, any_store):
    return make_bot(any_store)


@pytest.fixture
def crash(make_bot, any_store, clock):
    def crash(before):
        """A worker takes a run and dies just before that call to the store."""

        def around(name, call):
            if name == before:
                raise Killed
            return call()

        with pytest.raises(Killed):
            make_bot(Watched(any_store, around)).worker().work_once()
        clock.advance(LEASE)

    return crash


def say(bot, *texts, chat="room"):
    for text in texts:
        bot.clock.advance(timedelta(seconds=1))
        bot.receive(chat, bot.clock.now().isoformat(), text)
    while bot.worker().work_once():
        pass


def items(bot):
    scope = bot.chats.resolve(example.identity("room"))
    assert bot.chats.active_run(scope) is None
    return [(item.text, item.status) for item in bot.chats.find_items(scope, limit=10).data]


def texts(sent):
    return [text for _, text, _ in sent]


def test_the_script_remembers_and_then_forgets(capsys):
    runpy.run_path(PATH, run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.endswith("I do not know.\n")
    assert printed in (ROOT / "docs/chat-bot.md").read_text()


def test_the_bot_remembers_within_a_chat_only(bot, sent):
    say(bot, TELL, ASK)
    say(bot, ASK, chat="other")
    assert [call[:2] for call in sent] == [
        ("room", "Noted."),
        ("room", "You live in Lisbon."),
        ("other", "I do not know."),
    ]
    assert items(bot) == [(text, "sent") for text in (TELL, "Noted.", ASK, "You live in Lisbon.")]


def test_a_message_id_is_a_duplicate_only_in_its_own_chat(bot):
    assert bot.receive("room", "1", TELL) == bot.receive("room", "1", TELL) != bot.receive("other", "1", TELL)


@pytest.mark.parametrize(
    "before",
    [
        "queue.record_progress",
        "conversations.prepare_emit",
        "conversations.confirm_emit",
        "queue.finish",
        "conversations.end_turn",
    ],
)
def test_after_a_crash_the_reply_is_sent_once_and_the_chat_goes_on(bot, crash, sent, before):
    bot.receive("room", "1", TELL)
    crash(before)
    say(bot, ASK)
    assert texts(sent) == ["Noted.", "You live in Lisbon."]
    assert [status for _, status in items(bot)] == ["sent"] * 4


def test_a_reply_whose_sending_was_not_recorded_is_sent_again_under_the_same_key(bot, crash, sent):
    bot.receive("room", "1", TELL)
    crash("effects.insert")
    say(bot)
    assert sent == [sent[0]] * 2
    assert items(bot) == [(TELL, "sent"), ("Noted.", "sent")]


@pytest.mark.parametrize(
    ("before", "status"), [("conversations.confirm_emit", "sent"), ("effects.insert", "unknown")]
)
def test_the_next_message_settles_the_reply_of_a_run_that_was_cancelled(bot, crash, before, status):
    run_id = bot.receive("room", "1", TELL)
    crash(before)
    bot.store.queue.cancel(run_id)
    say(bot, ASK)
    assert items(bot)[1:3] == [("Noted.", status), (ASK, "sent")]


def test_a_message_from_before_a_reset_gets_no_reply(bot, sent):
    run_id = bot.receive("room", "1", TELL)
    bot.chats.reset(example.identity("room"), keep_notes=False)
    say(bot)
    assert (bot.store.runs.find_one(run_id).status, sent, items(bot)) == ("completed", [], [])


def test_a_message_that_is_too_long_fails_and_does_not_block_the_chat(bot, sent):
    say(bot, "x" * 70_000, ASK)
    assert (bot.store.runs.find(status="failed").total, texts(sent)) == (1, ["I do not know."])


def test_erasing_cancels_unfinished_runs_and_spares_other_chats(bot, crash, sent):
    say(bot, TELL)
    say(bot, TELL, chat="other")
    for id in ("crashes", "stays queued"):
        bot.receive("room", id, ASK)
    crash("conversations.confirm_emit")
    assert bot.erase("room") == 3
    assert [run.address for run in bot.store.runs.find().data] == ["other"]
    assert [address for address, _, key in sent if bot.store.effects.find_one(key)] == ["other"]
    for chat in ("room", "other"):
        say(bot, ASK, chat=chat)
    assert texts(sent)[-2:] == ["I do not know.", "You live in Lisbon."]


def test_erasing_gives_up_on_a_worker_that_does_not_stop_and_erases_nothing(bot):
    say(bot, TELL)
    bot.receive("room", "2", ASK)
    bot.store.queue.claim_next("busy", LEASE)
    with pytest.raises(InvalidRunStateError):
        bot.erase("room", patience=0.1)
    assert len(items(bot)) == 2
