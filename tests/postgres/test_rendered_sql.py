"""`database/queue/statements.sql` is what the queue sends. `CHAMVI_RENDER=1` makes this test rewrite it."""

import os
import re
import textwrap
from collections import defaultdict
from dataclasses import replace

from sqlalchemy import event

from chamvi_store_db.database.queue import shortcut
from chamvi_store_db.testing.contract.samples import TTL, make_checkpoint, make_step, make_wait
from tests.support.operators import ROOT

FILE = ROOT / "chamvi_store_db/database/queue/statements.sql"
HEADING = """-- The queue's statements as the server gets them, in their usual shapes. Nothing runs this file.
-- A test keeps it current: CHAMVI_RENDER=1 make test ARGS="-k rendered"
"""


BREAK = re.compile(
    r"(?=\((?:SELECT|UPDATE|INSERT|DELETE))"
    r"|(?<!DISTINCT)(?<!DELETE)(?<!OUTER)"
    r" (?=(?:FROM|WHERE|JOIN|LEFT|FULL|ORDER|UNION|SET|ON CONFLICT|RETURNING) )"
    r"|(?<=\)) (?=SELECT|UPDATE|INSERT|DELETE)"
    r"|(?<=\),) (?=\w+ AS [(M])"
)


def laid_out(statement):
    """A line for each clause, indented by its depth, without the labels that say nothing."""
    flat = re.sub(r"/\*.*?\*/ |(?<!\)) AS anon_\d+|(?<=\.)(\w+) AS \1\b", r"\1", " ".join(statement.split()))
    lines, depth = [], 0
    for clause in filter(None, BREAK.split(flat.replace("TIMESTAMP WITH TIME ZONE", "timestamptz"))):
        indent = "  " * (depth + clause.startswith("("))
        lines += textwrap.wrap(clause, 110, initial_indent=indent, subsequent_indent=indent + "    ")
        depth += clause.count("(") - clause.count(")")
    return "\n".join(lines)


def calls(store):
    """Makes each call, and then gives its name."""
    queue, step = store.queue, make_step(key="step")
    queue.submit("a", id="run", key="key")
    yield "submit, with an idempotency key"
    (run,) = queue.claim_next("worker", TTL, agent="a")
    yield "claim_next, for given agents"
    queue.record_progress(run, renew=TTL)
    yield "record_progress, as a heartbeat"
    queue.record_progress(run, steps=[step], renew=TTL)
    yield "record_progress, with a keyed step"
    queue.record_progress(run, checkpoint=make_checkpoint(messages=[1]))
    yield "record_progress, with a whole checkpoint"
    queue.record_progress(
        run, steps=[replace(step, key=None)], checkpoint=make_checkpoint(step_index=1, messages=[1, 2])
    )
    yield "record_progress, with a step and new messages"
    queue.renew([run], TTL)
    yield "renew"
    queue.submit("b", id="child", parent=run, concurrency_key="key")
    yield "submit, of a child with a concurrency key"
    queue.pause_for(run, ["child"])
    yield "pause_for"
    queue.set_limit("b", 1)
    yield "set_limit"
    (child,) = queue.claim_next("worker", TTL, agent="b")
    yield "claim_next, once it has met a limit"
    queue.finish(child, "completed")
    yield "finish, of a child with a concurrency key"
    queue.pause(*queue.claim_next("worker", TTL, agent="a"), make_wait())
    yield "pause"
    queue.resume("run", "approval", "yes")
    yield "resume"
    queue.cancel("child")
    yield "cancel, of a run with no children"
    queue.submit_many("a", [1], keys=["other"])
    yield "submit_many, with idempotency keys"


def test_the_rendered_statements_are_current(store, engine, monkeypatch):
    monkeypatch.setattr(shortcut, "_SUSPECT_SECONDS", float("inf"))
    sent, sections = [], defaultdict(list)
    event.listen(engine, "before_cursor_execute", lambda *arguments: sent.append(arguments[2]))
    for name in calls(store):
        seen = {statement for section in sections.values() for statement in section}
        sections[name] += [each for each in dict.fromkeys(sent) if each not in seen]
        sent.clear()
    text = HEADING + "".join(
        f"\n-- queue.{name}\n" + "".join(f"\n{laid_out(each)};\n" for each in section)
        for name, section in sections.items()
    )
    if os.environ.get("CHAMVI_RENDER"):
        FILE.write_text(text)
    assert "".join(FILE.read_text().split()) == "".join(text.split())
