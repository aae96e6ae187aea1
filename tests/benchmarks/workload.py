"""Transcripts of real text, and an agent run through the public API."""

import random
from datetime import UTC, datetime, timedelta
from pydoc_data.topics import topics

from chamvi_store_db import Checkpoint, CheckpointAppend, Run, Step, Trigger, Usage
from tests.benchmarks.harness import unique

LEASE = timedelta(minutes=1)
# The Python language reference, which every installation has: prose, code, quotes and line breaks.
CORPUS = "\n".join(dict.fromkeys(topics.values()))
_OTHER_SCRIPTS = {code: (0x3B1 if code % 2 else 0x4E00) + code - 97 for code in range(97, 123)}


def text(rng, size, *, english=True):
    start = rng.randrange(len(CORPUS) - size)
    piece = CORPUS[start : start + size]
    return piece if english else piece.translate(_OTHER_SCRIPTS)


def transcript(turns, *, seed=0, size=2000, english=True):
    """For each turn, the model's message with a tool call, and the tool's result.

    No key is named "role": LangGraph's delta channel would turn those into objects, which it saves slower.
    """
    rng = random.Random(seed)
    return [
        [
            {
                "speaker": "assistant",
                "content": text(rng, rng.randint(size // 10, size // 2), english=english),
                "tool_calls": [
                    {"id": f"call_{n}", "name": "search", "args": {"query": text(rng, 40), "top": 3}}
                ],
            },
            {
                "speaker": "tool",
                "tool_call_id": f"call_{n}",
                "content": text(rng, rng.randint(size * 3 // 10, size), english=english),
            },
        ]
        for n in range(turns)
    ]


def flat(turns):
    return [message for turn in turns for message in turn]


def new_run(**fields):
    now = datetime.now(UTC)
    trigger = Trigger(
        id="event",
        agent="support",
        trigger="message",
        channel="chat",
        payload={"text": "hi"},
        received_at=now,
    )
    defaults = {"id": unique("run"), "agent": "support", "status": "queued", "created_at": now}
    return Run(trigger=trigger, updated_at=now, **defaults | fields)


def start(store):
    store.queue.enqueue(new_run())
    while not (claimed := store.queue.claim_next("worker", LEASE)):
        pass  # another thread took it, and its own run is on the way
    return claimed[0]


def progress(run, index, turn, messages, appending=False):
    """The arguments of `record_progress` for one turn: a step for each message, and the transcript."""
    now = datetime.now(UTC)
    steps = [
        Step(run_id=run.id, index=2 * index + n, kind=kind, started_at=now, finished_at=now, output=message)
        for n, (kind, message) in enumerate(zip(("llm", "tool"), turn, strict=False))
    ]
    fields = {"run_id": run.id, "step_index": steps[-1].index, "created_at": now}
    if appending and index:
        checkpoint = CheckpointAppend(after=len(messages) - len(turn), messages=turn, **fields)
    else:
        checkpoint = Checkpoint(messages=messages, **fields)
    return {"steps": steps, "checkpoint": checkpoint, "usage": Usage(900 * index, 90 * index), "renew": LEASE}


def agent_run(store, turns, appending=False):
    """From intake to completed. Returns the run's id."""
    run, messages = start(store), []
    for index, turn in enumerate(turns):
        messages += turn
        store.queue.record_progress(run, **progress(run, index, turn, messages, appending))
    return store.queue.finish(run, "completed", output="done").id
