"""The README's agent, with a scripted shop, bank and model. As a module, it is one of the demo's workers."""

import json
import os
import sys
import threading
import uuid
from datetime import timedelta
from typing import Any, Final

from sqlalchemy import Engine

from chamvi_store_db import (
    Artifact,
    Job,
    Run,
    Usage,
    Worker,
    create_database_store,
    create_store_engine,
    current_job,
)

AGENT: Final = "support"
LEASE: Final = timedelta(seconds=1)
DOOMED: Final = "worker-1"
"""Its model never answers, so it is killed after the refund and before the reply."""


def connect(url: str) -> Engine:
    return create_store_engine(url, connect_args={"prepare_threshold": None})  # so that any pooler works


def support(job: Job, ticket: dict[str, int]) -> Any:
    order = job.step("find order", find_order, ticket["order"])
    if job.ask(f"Refund {order['total']} EUR?", options=["yes", "no"]) != "yes":
        return "Declined"
    payment = job.step("refund", lambda: pay(order, idempotency_key=job.step_key))
    return job.step("reply", write_reply, payment, kind="llm")


def find_order(number: int) -> dict[str, int]:
    _log_call("find order")
    return {"number": number, "total": 42}


def pay(order: dict[str, int], idempotency_key: str) -> str:
    """This bank ignores the key, so a second call would show as a second payment."""
    job, id = current_job(), f"pay-{uuid.uuid4().hex[:6]}"
    _log_call("refund", id=id, amount=f"{order['total']} EUR")
    text = f"Refunded {order['total']} EUR as {id}".encode()
    receipt = Artifact(
        id=f"{id}-receipt",
        run_id=job.run.id,
        agent=AGENT,
        media_type="text/plain",
        filename="receipt.txt",
        size=len(text),
        created_at=job.store.clock.now(),
    )
    job.store.artifacts.save(receipt, text)
    return id


def write_reply(payment: str) -> str:
    job, text = current_job(), f"Your refund {payment} is on its way."
    _log_call("reply")
    if worker_of(job.run) == DOOMED:
        threading.Event().wait()
    job.add_usage(Usage(len(payment.split()), len(text.split())))
    return text


def worker_of(run: Run) -> str:
    return run.claim.owner.partition("#")[0] if run.claim else "nobody"


def _log_call(step: str, **facts: str) -> None:
    """The outside world's own record of each call, whether or not its step is then stored."""
    job = current_job()
    call = {**facts, "by": worker_of(job.run)}
    job.store.state.upsert_document("world", step, f"{call['by']} {uuid.uuid4()}", call)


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
        worker = Worker(store, name=name, lease=LEASE)
        worker.agent(AGENT)(support)
        worker.run()


if __name__ == "__main__":
    main()
