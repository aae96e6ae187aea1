"""The demo's agent, with a scripted model. Run as a module, it is one of the demo's worker processes."""

import json
import os
import sys
import threading
import uuid
from datetime import timedelta
from typing import Any, Final

from sqlalchemy import Engine

from chamvi_store_db import Artifact, Usage, create_database_store, create_store_engine
from chamvi_store_db.demo.worker import Ask, Did, Done, Job, Worker

AGENT: Final = "support"
LEASE: Final = timedelta(seconds=1)
DOOMED: Final = "worker-1"
"""It stalls at the worst moment, between paying and storing that step, and is killed there."""

_SCRIPT: Final = [
    ("I will look the order up.", "find_order"),
    ("It qualifies for a refund.", "refund"),
    ("Your 42.00 EUR are on their way.", None),
]


def connect(url: str) -> Engine:
    return create_store_engine(url, connect_args={"prepare_threshold": None})  # so that any pooler works


def support(job: Job) -> Did | Ask | Done:
    match job.messages[-1] if job.messages else None:
        case {"role": "assistant", "tool": None, "content": answer}:
            return Done(answer)
        case {"role": "assistant", "tool": "find_order"}:
            return _used(job, "find_order", "2 mugs, 42.00 EUR, delivered")
        case {"role": "assistant", "tool": "refund"}:
            return Ask("Refund 42.00 EUR?", "refund", f"call-{job.index}", timeout=timedelta(hours=1))
        case {"role": "approval", "answer": "yes"}:
            return _refund(job)
        case {"role": "approval"}:
            return Done("The refund was not approved.")
    text, tool = _SCRIPT[sum(message["role"] == "assistant" for message in job.messages)]
    message = {"role": "assistant", "content": text, "tool": tool, "by": job.worker.name}
    words_read = len(json.dumps([job.run.trigger.payload, job.messages]).split())
    return Did("llm", message, usage=Usage(words_read, len(text.split())))


def _used(job: Job, tool: str, result: str) -> Did:
    return Did("tool", {"role": "tool", "content": result, "by": job.worker.name}, tool)


def _refund(job: Job) -> Did:
    def pay(key: str) -> Any:
        """Stands in for a bank that does not deduplicate: each call adds a payment to its ledger."""
        payment = {"id": f"pay-{uuid.uuid4().hex[:6]}", "amount": "42.00 EUR", "by": job.worker.name}
        job.store.state.upsert_document("bank", "payments", payment["id"], payment)
        return payment

    payment = job.once("refund", pay)
    if job.worker.name == DOOMED:
        threading.Event().wait()
    text = f"Refunded {payment['amount']} as {payment['id']}"
    receipt = Artifact(
        id=f"{job.run.id}-receipt",
        run_id=job.run.id,
        agent=AGENT,
        media_type="text/plain",
        filename="receipt.txt",
        size=len(text.encode()),
        created_at=job.worker.clock.now(),
    )
    job.store.artifacts.save(receipt, text.encode())
    return _used(job, "refund", text)


def _exit_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def main() -> None:
    """Starts work when its settings come on standard input, which keeps a password out of `ps`."""
    if line := sys.stdin.readline():
        url, schema, name = json.loads(line)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        store = create_database_store(connect(url), schema=schema)
        Worker(store, {AGENT: support}, name=name, lease=LEASE, poll=timedelta(milliseconds=50)).serve()


if __name__ == "__main__":
    main()
