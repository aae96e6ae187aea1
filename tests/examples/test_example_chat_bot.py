"""docs/examples/chat_bot.py."""

import runpy
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest

from chamvi_store_db import InvalidRunStateError
from tests.support.operators import ROOT
from tests.support.tour import Watched

PATH = ROOT / "docs/examples/chat_bot.py"
example = SimpleNamespace(**runpy.run_path(PATH))
TELL, ASK = "I live in Lisbon.", "Where do I live?"
LEASE = timedelta(seconds=30)


@pytest.fixture
def sent():
    return []


@pytest.fixture
def make_bot(sent):
    return lambda store: example.ChatBot(store, example.scripted_model, lambda *call: sent.append(call))


@pytest.fixture
def bot(make_bot, any_store):
    return make_bot(any_store)


@pytest.fixture
def crash(make_bot, any_store, clock):
    def crash(before):
        """A worker takes a run and dies just before that call, or before it stores the step of that name."""
        dead = threading.Event()

        def around(name, call):
            if before in (name, *(step.name for step in call.keywords.get("steps", ()))):
                dead.set()
                doomed.worker.stop()
            if not dead.is_set() or name == "clock.now":
                return call()
            if name == "queue.claim_next":
                return []
            raise InvalidRunStateError("nothing more reaches the store")

        doomed = make_bot(Watched(any_store, around))
        doomed.worker.run_until_idle()
        assert dead.is_set()
        clock.advance(LEASE)

    return crash


def say(bot, *texts, chat="room"):
    for text in texts:
        bot.store.clock.advance(timedelta(seconds=1))
        bot.receive(chat, bot.store.clock.now().isoformat(), text)
    bot.worker.run_until_idle()


def statuses(bot):
    return [run.status for run in bot.store.runs.find().data]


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
        "think",
        "conversations.apply_note",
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
    crash("send")
    say(bot)
    assert sent == [sent[0]] * 2
    assert items(bot) == [(TELL, "sent"), ("Noted.", "sent")]


@pytest.mark.parametrize(("before", "status"), [("conversations.confirm_emit", "sent"), ("send", "unknown")])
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


def test_a_message_that_can_never_be_stored_is_refused_at_intake(bot, sent):
    for text, cause in (("é" * 32_769, "at most 65,536 bytes"), ("a\0b", "NUL")):
        with pytest.raises(ValueError, match=cause):
            bot.receive("room", "1", text)
    say(bot, ASK)
    assert (statuses(bot), texts(sent)) == (["completed"], ["I do not know."])


@pytest.mark.parametrize("caption", [None, ""])
def test_a_photo_with_no_caption_is_answered(bot, sent, caption):
    say(bot, caption, TELL)
    assert texts(sent) == ["I do not know.", "Noted."]


@pytest.mark.parametrize("size", [20_000, 65_536])
def test_a_long_paste_is_answered(bot, sent, size):
    say(bot, TELL.ljust(size, "x"), ASK)
    assert texts(sent) == ["Noted.", "You live in Lisbon."]


@pytest.mark.parametrize(
    ("notes", "kept"),
    [({"long": "x" * 2049, "short": "x"}, 1), ({f"note {n}": "x" for n in range(101)}, 100)],
    ids=["too long", "the 101st"],
)
def test_a_note_that_is_refused_does_not_cost_the_reply(bot, sent, caplog, notes, kept):
    bot.model = lambda messages: {"text": "Noted.", "notes": notes}
    say(bot, TELL)
    assert (statuses(bot), texts(sent)) == (["completed"], ["Noted."])
    assert bot.chats.find_notes(bot.chats.resolve(example.identity("room")), limit=1).total == kept
    assert caplog.text.count("without keeping a note") == 1


def test_integer_ids_work(bot, sent):
    assert bot.receive(-100, 7, TELL) == bot.receive(-100, 7, TELL)
    say(bot)
    assert [call[:2] for call in sent] == [("-100", "Noted.")]


@pytest.mark.parametrize("empty", ["", None, " \n"])
def test_an_empty_reply_completes_the_run_and_sends_nothing(bot, sent, empty):
    bot.model = lambda messages: {"text": empty, "notes": {}}
    say(bot, TELL)
    assert (statuses(bot), sent, items(bot)) == (["completed"], [], [(TELL, "sent")])


def test_a_long_reply_is_sent_in_parts(bot, sent):
    bot.model = lambda messages: {"text": "🙂" * 20_000, "notes": {}}
    say(bot, TELL)
    assert (texts(sent), len({key for *_, key in sent})) == (["🙂" * 16_000, "🙂" * 4_000], 2)


def test_a_run_that_failed_while_the_chat_service_was_down_sends_its_stored_reply_when_retried(
    bot, clock, sent
):
    def refuse(*call):
        raise ConnectionError

    send, bot.send = bot.send, refuse
    run_id = bot.receive("room", "1", TELL)
    for _ in range(10):
        say(bot)
        clock.advance(timedelta(hours=1))
    assert (statuses(bot), items(bot)) == (["failed"], [(TELL, "sent"), ("Noted.", "unknown")])

    bot.send, bot.model = send, lambda messages: {"text": "Other words.", "notes": {}}
    bot.store.queue.retry(run_id)
    say(bot)
    assert (statuses(bot), texts(sent)) == (["completed"], ["Noted."])
    assert items(bot) == [(TELL, "sent"), ("Noted.", "sent")]


def test_a_retried_run_that_still_holds_the_turn_does_not_block_the_message_ahead_of_it(bot, crash, sent):
    run_id = bot.receive("room", "1", TELL)
    crash("conversations.prepare_emit")
    bot.store.queue.cancel(run_id)
    bot.receive("room", "2", ASK)
    bot.store.clock.advance(timedelta(seconds=1))
    bot.store.queue.retry(run_id)
    say(bot)
    assert (statuses(bot), texts(sent)) == (["completed"] * 2, ["You live in Lisbon.", "Noted."])


def test_erasing_cancels_unfinished_runs_and_spares_other_chats(bot, crash, sent):
    say(bot, TELL)
    say(bot, TELL, chat="other")
    for id in ("crashes", "stays queued"):
        bot.receive("room", id, ASK)
    crash("conversations.confirm_emit")
    assert bot.erase("room") == 3
    assert [run.address for run in bot.store.runs.find().data] == ["other"]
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
