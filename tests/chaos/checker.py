"""Compares the workers' journals with the database. A call that raised may or may not have happened."""

import itertools
import json
import math
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

from chamvi_store_db import create_database_store, create_store_engine
from chamvi_store_db.testing.contract.samples import make_identity
from tests.chaos.worker import TIMEOUT, TURNS, digest, transcript

STUCK = 6 * TIMEOUT.total_seconds()
Told = dict[str, list[SimpleNamespace]]
"""The journals' entries by event, in order of time."""


class Stored(NamedTuple):
    """Each by run id."""

    runs: dict
    steps: dict
    """The index and the writer of each step."""
    checkpoints: dict
    effects: dict
    items: set
    """The run id and the role of each conversation item."""


def read_journals(folder):
    # What follows the last line break was cut short by a kill.
    lines = (line for file in folder.iterdir() for line in file.read_text().split("\n")[:-1])
    entries = sorted((SimpleNamespace(**json.loads(line)) for line in lines), key=lambda entry: entry.at)
    return _grouped((entry.event, entry) for entry in entries)


def read_store(url):
    engine = create_store_engine(url)
    store = create_database_store(engine)
    runs = {run.id: run for run in store.runs.find().data}
    chats = {run.address for run in runs.values() if run.address}
    scopes = [store.conversations.resolve(make_identity(chat)) for chat in chats]
    pages = [store.conversations.find_items(scope, limit=2 * len(runs)) for scope in scopes]
    stored = Stored(
        runs,
        {id: [(step.index, step.name) for step in store.steps.find(id)] for id in runs},
        {id: checkpoint for id in runs if (checkpoint := store.checkpoints.find_one(id))},
        {id: effect.result for id in runs if (effect := store.effects.find_one(id))},
        {(item.run_id, item.role) for page in pages for item in page.data},
    )
    engine.dispose()
    return stored


def violations(told, stored):
    """For each guarantee, what broke it."""
    return {check.__name__.replace("_", " "): list(check(told, stored)) for check in _CHECKS}


def acknowledged_writes_lost(told, stored):
    outputs = {id: run.output for id, run in stored.runs.items() if run.status == "completed"}
    kept = {
        "enqueued": lambda entry: entry.run in stored.runs,
        "recorded": lambda entry: (entry.index, entry.owner) in stored.steps.get(entry.run, ()),
        "marked": lambda entry: stored.effects.get(entry.run) == entry.owner,
        "admitted": lambda entry: (entry.run, "user") in stored.items,
        "replied": lambda entry: (entry.run, "assistant") in stored.items,
        "finished": lambda entry: outputs.get(entry.run) == entry.owner,
    }
    return (entry for event, is_kept in kept.items() for entry in told[event] if not is_kept(entry))


def steps_doubled_or_missing(told, stored):
    for id, steps in stored.steps.items():
        indexes = [index for index, _ in steps]
        # A run that arrived as the workers were stopped need not have all its steps.
        if indexes != list(range(TURNS if stored.runs[id].status == "completed" else len(steps))):
            yield id, indexes


def writes_of_replaced_owners(told, stored):
    """An owner surely held the run from the answer to its claim until it sent its last accepted write."""
    last = {entry.owner: entry.sent for entry in told["recorded"] + told["finished"]}
    return _overlaps(
        (entry.run, entry.at, last.get(entry.owner, 0), entry.owner) for entry in told["claimed"]
    )


def checkpoints_torn(told, stored):
    """Each checkpoint that a worker loaded, and each last one, is the transcript of the stored steps."""
    loaded = [(entry.run, entry.index, entry.digest) for entry in told["loaded"]]
    for id, steps in stored.steps.items():
        if steps:
            last = stored.checkpoints.get(id)
            loaded.append((id, len(steps) - 1, last and digest(last.messages)))
    for id, index, found in loaded:
        if found != digest(transcript([owner for _, owner in stored.steps.get(id, ())][: index + 1])):
            yield id, index


def deliveries_run_twice(told, stored):
    runs = _grouped((entry.key, entry.run) for entry in told["enqueued"])
    return (key for key, ids in runs.items() if len(set(ids)) > 1)


def keys_held_twice(told, stored):
    return _overlaps(_tenures(told["claimed"], "key", told["finishing"]))


def turns_held_twice(told, stored):
    return _overlaps(_tenures(told["admitted"], "chat", told["leaving"]))


def leases_by_a_wrong_clock(told, stored):
    """Hosts are wrong by a minute or more. What is left of that is the delay of the network."""
    return (entry for entry in told["leased"] if not entry.within[0] - 5 < entry.start < entry.within[1] + 5)


def workers_stuck(told, stored):
    """Unless its process is frozen, a task writes to its journal every few calls, until it is killed."""
    entries = itertools.chain.from_iterable(told.values())
    times = _grouped(((entry.pid, entry.task), entry.at) for entry in entries if hasattr(entry, "task"))
    ends = {entry.pid: entry.at for entry in told["killed"]}
    freezes = _grouped((entry.pid, entry) for entry in told["thawed"])
    for (pid, task), moments in times.items():
        for start, end in itertools.pairwise(sorted([*moments, ends[pid]])):
            frozen = sum(max(0, min(end, each.at) - max(start, each.since)) for each in freezes[pid])
            if end - start - frozen > STUCK:
                yield pid, task, round(end - start - frozen, 1)


_CHECKS = (
    acknowledged_writes_lost,
    steps_doubled_or_missing,
    writes_of_replaced_owners,
    checkpoints_torn,
    deliveries_run_twice,
    keys_held_twice,
    turns_held_twice,
    leases_by_a_wrong_clock,
    workers_stuck,
)


def _tenures(grants, resource, ends):
    """A run surely held the resource from the first answer that granted it to the first try to free it."""
    freed = {entry.run: entry.at for entry in reversed(ends)}
    for entry in {entry.run: entry for entry in reversed(grants)}.values():
        if name := getattr(entry, resource):
            yield name, entry.at, freed.get(entry.run, math.inf), entry.run


def _overlaps(tenures):
    """Of these (resource, start, end, holder), the holders that started within another's time."""
    latest = {}
    for resource, start, end, holder in sorted(tenure for tenure in tenures if tenure[1] < tenure[2]):
        until, other = latest.get(resource, (0, None))
        if start < until:
            yield resource, other, holder
        latest[resource] = max((until, other), (end, holder))


def _grouped(pairs):
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
