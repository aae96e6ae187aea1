"""A chat bot that remembers, survives a crash while it replies, and forgets a chat on request.

Try it with `python docs/examples/chat_bot.py`. That uses the memory store, so it needs no server.
"""

import logging
import re
import time

import chamvi_store_db as db

AGENT = "chat-bot"
PART = 16_000  # characters in one message, which then fits the journal in any language


def identity(chat):
    return db.ConversationIdentity(agent=AGENT, channel="chat", account="main", chat=chat, audience="direct")


class ChatBot:
    """`model(messages)` gives `{"text": ..., "notes": {...}}`, and `send(address, text, key)` delivers."""

    def __init__(self, store, model, send, **options):
        self.store, self.chats, self.model, self.send = store, store.conversations, model, send
        self.worker = db.Worker(store, notify=self.settle, **options)
        self.worker.agent(AGENT)(self.answer)

    def receive(self, chat, message_id, text):
        """Queues a run for the message, unless it was delivered before. Returns the run's id."""
        text = text or ""  # a photo may have no caption
        if len(text.encode()) > db.DEFAULT_LIMITS.max_item_bytes:
            raise ValueError(f"a message holds at most {db.DEFAULT_LIMITS.max_item_bytes:,} bytes")
        scope = self.chats.resolve(identity(chat))
        binding = db.ConversationBinding(scope, text)  # which lets erasure find the run
        line = db.run_concurrency_key(scope)  # one chat's messages are answered in order
        submit = self.store.queue.submit
        return submit(AGENT, key=message_id, address=chat, conversation=binding, concurrency_key=line).run_id

    def answer(self, job, payload):
        run, scope, said = job.run, job.run.conversation.scope, job.run.conversation.text
        turn = self.chats.begin_turn(scope, run.id, said)  # in no step, so that a retried run begins again
        if turn.kind == "busy":  # its owner ended without a worker, or that worker died before `settle`
            self.settle(self.store.runs.find_one_or_fail(turn.run_id))
            turn = self.chats.begin_turn(scope, run.id, said)
        if turn.kind == "busy":
            raise RuntimeError(f"run {turn.run_id} still has the turn")  # the worker backs off
        if turn.kind == "stale":  # the chat was cleared after this message came
            return None
        messages = [*turn.snapshot.messages, {"role": "user", "content": said}]
        reply = job.step("think", self.model, messages, kind="llm")
        for key, note in reply["notes"].items():
            self.remember(run, key, note)
        text = (reply["text"] or "").strip()
        for start in range(0, len(text), PART):
            self.reply(job, f"reply:{run.id}:{start}", text[start : start + PART])
        return text

    def remember(self, run, key, text):
        source = db.NoteSource(run_id=run.id, tool_call_id=f"note:{key}", step_index=0)
        try:
            ids = {"id": db.operation_id(source), "input_hash": db.input_hash(key, text=text)}
            self.chats.apply_note(
                run.conversation.scope, db.SetNote(source=source, key=key, text=text, **ids)
            )
        except db.ValidationError as error:  # it is too long, or one too many
            logging.warning("run %s answers without keeping a note: %s", run.id, error)

    def reply(self, job, item_id, text):
        def deliver():
            self.send(job.run.address, text, job.step_key)
            return item_id

        self.chats.prepare_emit(job.run.conversation.scope, item_id=item_id, run_id=job.run.id, text=text)
        job.step("send", deliver)
        self.chats.confirm_emit(job.run.conversation.scope, item_id)

    def settle(self, run):
        """Ends the turn of a run that is over. An unconfirmed reply counts as sent if its step is stored."""
        if run.status in (*db.TERMINAL, "queued"):  # a queued one has ended, and been retried
            sent = [s.output for s in self.store.steps.find(run.id) if s.name == "send" and not s.error]
            self.chats.end_turn(run.conversation.scope, run.id, confirmed_emit_ids=sent)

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


if __name__ == "__main__":
    bot = ChatBot(db.create_memory_store(), scripted_model, lambda address, text, key: print(f"bot:  {text}"))
    for number, text in enumerate(["I live in Lisbon.", "Where do I live?", "Where do I live?"]):
        if number == 2:
            print(f"(erased the chat and its {bot.erase('room-1')} runs)")
        print(f"user: {text}")
        bot.receive("room-1", number, text)
        bot.worker.run_until_idle()
