"""A chat bot that remembers, survives a crash while it replies, and forgets a chat on request.

Try it with `python docs/examples/chat_bot.py`. That uses the memory store, so it needs no server.
"""

import re
import time
import uuid
from dataclasses import asdict

import chamvi_store_db as db
from chamvi_store_db.demo.worker import Did, Done, Worker  # or your copy of it

AGENT = "chat-bot"


def identity(chat):
    return db.ConversationIdentity(agent=AGENT, channel="chat", account="main", chat=chat, audience="direct")


class ChatBot:
    """`model(messages)` gives `{"text": ..., "notes": {...}}`, and `send(address, text, key)` delivers."""

    def __init__(self, store, model, send, clock=db.system_clock):
        self.store, self.chats = store, store.conversations
        self.model, self.send, self.clock = model, send, clock

    def worker(self, **options):
        return Worker(self.store, {AGENT: self.step}, notify=self.settle, clock=self.clock, **options)

    def receive(self, chat, message_id, text):
        """Queues a run for the message, unless it was delivered before. Returns the run's id."""
        scope, now = self.chats.resolve(identity(chat)), self.clock.now()
        run = db.Run(
            id=uuid.uuid4().hex,
            agent=AGENT,
            status="queued",
            trigger=db.Trigger(
                id=message_id, agent=AGENT, trigger="message", channel="chat", payload=None, received_at=now
            ),
            address=chat,
            conversation=db.ConversationBinding(scope, text),  # which lets erasure find the run
            concurrency_key=db.run_concurrency_key(scope),  # one chat's messages are answered in order
            created_at=now,
            updated_at=now,
        )
        # Many chat services number messages within each chat, so the chat is the key's scope.
        return self.store.queue.enqueue(run, scope=scope.id, key=message_id).run_id

    def step(self, job):
        """The reply is stored before it is sent, so that a retry sends the same words."""
        turn = self.begin(job.run)
        if turn.kind == "stale":  # the chat was cleared after this message came
            return Done()
        if not job.messages:
            question = {"role": "user", "content": job.run.conversation.text}
            return Did("llm", self.model([*turn.snapshot.messages, question]))
        reply = job.messages[0]
        for key, text in reply["notes"].items():
            self.remember(job, key, text)
        self.reply(job, reply["text"])
        return Done(reply["text"])

    def begin(self, run):
        """A retry gets the same snapshot."""
        scope, text = run.conversation.scope, run.conversation.text
        turn = self.chats.begin_turn(scope, run.id, text)
        if turn.kind == "busy":  # its owner ended without a worker, or that worker died before `settle`
            self.settle(self.store.runs.find_one_or_fail(turn.run_id))
            turn = self.chats.begin_turn(scope, run.id, text)
        if turn.kind == "busy":
            raise RuntimeError(f"run {turn.run_id} still has the turn")  # the worker backs off
        return turn

    def remember(self, job, key, text):
        source = db.NoteSource(run_id=job.run.id, tool_call_id=f"note:{key}", step_index=job.index)
        note = db.SetNote(
            id=db.operation_id(source),
            input_hash=db.input_hash(key, text=text),
            source=source,
            key=key,
            text=text,
        )
        self.chats.apply_note(job.run.conversation.scope, note)

    def reply(self, job, text):
        scope, key = job.run.conversation.scope, job.effect_key("reply")
        item_id, target = db.reply_item_id(key), db.EmitTarget("chat", job.run.address)

        def deliver(key):
            self.send(target.address, text, key)
            return asdict(target)

        self.chats.prepare_emit(
            scope, item_id=item_id, run_id=job.run.id, text=text, effect_key=key, target=target
        )
        job.once("reply", deliver)
        self.chats.confirm_emit(scope, item_id)

    def settle(self, run):
        """Ends a finished run's turn. An unconfirmed reply counts as sent if its effect was recorded."""
        if run.status in db.TERMINAL:
            scope = run.conversation.scope
            sent = [
                item.id
                for item in self.chats.pending_emits(scope, run.id)
                if self.store.effects.find_one(item.effect_key) == db.Effect(asdict(item.target))
            ]
            self.chats.end_turn(scope, run.id, confirmed_emit_ids=sent)

    def erase(self, chat, patience=60):
        """Cancels the chat's unfinished runs, then erases it. Returns how many runs went with it."""
        give_up = time.monotonic() + patience
        while True:
            try:
                return self.store.retention.erase_conversation(identity(chat))
            except db.InvalidRunStateError as error:
                if time.monotonic() >= give_up:
                    raise
                if self.store.queue.cancel(error.run_id).status == "running":
                    time.sleep(0.2)  # its worker hears of the cancel at its next heartbeat


def scripted_model(messages):
    *earlier, question = (message["content"] for message in messages)
    if told := re.search(r"I live in (\w+)", question):
        return {"text": "Noted.", "notes": {"city": told[1]}}
    known = re.search(r"^- city: (\w+)", "\n".join(earlier), re.MULTILINE)
    return {"text": f"You live in {known[1]}." if known else "I do not know.", "notes": {}}


def converse(store):
    bot = ChatBot(store, scripted_model, send=lambda address, text, key: print(f"bot:  {text}"))

    def say(text):
        print(f"user: {text}")
        bot.receive("room-1", uuid.uuid4().hex, text)
        bot.worker().work_once()

    say("I live in Lisbon.")
    say("Where do I live?")
    print(f"(erased the chat and its {bot.erase('room-1')} runs)")
    say("Where do I live?")


if __name__ == "__main__":
    converse(db.create_memory_store())
