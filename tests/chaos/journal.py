"""A process's journal, and a store that writes in it all that its callers are told."""

import hashlib
import inspect
import json
import os
import time
from contextlib import contextmanager
from functools import cache, wraps

from sqlalchemy.exc import DBAPIError, TimeoutError

from chamvi_store_db import InvalidRunStateError

OUTAGES = DBAPIError, TimeoutError
_REPOSITORIES = "queue", "runs", "steps", "checkpoints", "effects", "conversations", "state"


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def fingerprint(step):
    return digest([step.index, step.name, step.output])


def holder(run):
    return {"run": run.id, "owner": run.claim.owner}


class Journal:
    def __init__(self, folder):
        self.file = os.open(folder / f"{os.getpid()}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.open_calls = {}
        """When each call of the store that has not ended was sent."""

    def note(self, event, **facts):
        """Unbuffered, so that it outlives SIGKILL. All processes share the monotonic clock."""
        os.write(self.file, f"{json.dumps({'event': event, 'at': time.monotonic(), **facts})}\n".encode())

    def pulse(self, task):
        """Shows that one of the process's loops goes round, and how many calls wait, and since when."""
        calls = self.open_calls.copy().values()
        self.note("pulse", pid=os.getpid(), task=task, calls=len(calls), oldest=min(calls, default=None))

    @contextmanager
    def call(self, name, args, options):
        """Gives a list, for the call's result."""
        results, sent, wall = [], time.monotonic(), time.time()
        if name in ("claim_next", "renew"):
            self.pulse("worker")
        elif name == "resume":  # one round answers any number of questions
            self.pulse("approver")
        elif name == "finish":
            self.note("finishing", **holder(args[0]))
        self.open_calls[id(results)] = sent
        try:
            yield results
        except InvalidRunStateError:
            self.note("answered late" if name == "resume" else "refused")
            raise
        except OUTAGES:
            self.note("failed")
            raise
        except Exception as error:  # the worker would take it for an outage, and go on
            self.note("surprised", call=name, error=repr(error))
            raise
        finally:
            del self.open_calls[id(results)]
        self._heard(name, args, options, results[0], sent, wall)

    def _heard(self, name, args, options, result, sent, wall):
        match name:
            case "claim_next":
                for run in result:
                    start = (run.claim.expires_at - args[1]).timestamp()
                    self.note("leased", start=start, within=[wall, time.time()])
                    key = run.concurrency_key and f"{run.agent} {run.concurrency_key}"
                    self.note("claimed", key=key, sent=sent, **holder(run))
            case "submit":
                self.note("enqueued", key=options.get("key") or str(options["id"]), run=result.run_id)
            case "record_progress":
                steps = [fingerprint(step) for step in options.get("steps", ())]
                self.note("recorded", steps=steps, sent=sent, **holder(args[0]))
            case "pause" | "pause_for" | "release":
                self.note("handed back", sent=sent, **holder(args[0]))
            case "finish":
                self.note("finished", output=options.get("output"), sent=sent, **holder(args[0]))
            case "resume":
                self.note("answered", run=args[0], answer=args[2])


class Overheard:
    """A store, sync or async, or one of its repositories."""

    def __init__(self, target, journal):
        self._target, self._journal = target, journal
        self._part = cache(self._wrapped)  # the worker compares methods

    def __getattr__(self, name):
        return self._part(name)

    def _wrapped(self, name):
        part, journal = getattr(self._target, name), self._journal
        if not inspect.isroutine(part):
            return Overheard(part, journal) if name in _REPOSITORIES else part

        def plain(*args, **options):
            with journal.call(name, args, options) as results:
                results.append(part(*args, **options))
            return results[0]

        async def awaited(*args, **options):
            with journal.call(name, args, options) as results:
                results.append(await part(*args, **options))
            return results[0]

        return wraps(part)(awaited if inspect.iscoroutinefunction(part) else plain)
