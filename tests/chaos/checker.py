"""Compares the workers' journals with the database. A call that raised may or may not have happened."""

import asyncio
import itertools
import json
import math
from collections import Counter, defaultdict
from types import SimpleNamespace
from typing import NamedTuple

from chamvi_store_db import asyncio as aio
from chamvi_store_db import create_database_store, create_store_engine
from chamvi_store_db.testing import ManualClock
from chamvi_store_db.testing.contract.samples import make_identity
from tests.chaos.agents import NAP, QUESTION, Agents, Tasks, transcript
from tests.chaos.journal import digest, fingerprint
from tests.chaos.worker import TIMEOUT

STUCK = 6 * TIMEOUT.total_seconds()
Told = dict[str, list[SimpleNamespace]]
"""The journals' entries by event, in order of time."""


class Stored(NamedTuple):
    """Each by run id."""

    runs: dict
    steps: dict
    checkpoints: dict
    effects: dict
    items: set
    """The run id and the role of each conversation item."""
    undisturbed: dict
    """The `Story` of each agent and payload, where nothing fails."""


class Story(NamedTuple):
    value: str | None
    steps: Counter
    """By name."""
    children: Counter
    """By payload."""


def stories(runs, steps):
    children = _grouped(
        (run.trigger.parent.run_id, run.trigger.payload) for run in runs.values() if run.trigger.parent
    )
    for id, run in runs.items():
        # A chat sleeps only while another run has the turn.
        names = Counter(step.name for step in steps[id] if (run.agent, step.name) != ("chat", "sleep"))
        yield run, Story(run.output and run.output["value"], names, Counter(children[id]))


async def undisturbed(runs):
    """Gives the same deliveries to one worker on a memory store, a few at a time."""
    found, deliveries = {}, [run for run in runs.values() if not run.trigger.parent]
    for first in range(0, len(deliveries), 50):
        store = aio.create_memory_store(clock=(clock := ManualClock()))
        agents, worker = Agents(Tasks, store, lambda event, **facts: None), aio.Worker(store)
        agents.register(worker)
        for run in deliveries[first : first + 50]:
            await store.queue.submit(run.agent, run.trigger.payload, address=run.address and run.id)
        for _ in range(4):  # two questions and a sleep come in between
            await worker.run_until_idle()
            await agents.approve()
            clock.advance(NAP)
        again = {run.id: run for run in (await store.runs.find()).data}
        assert all(run.status == "completed" for run in again.values())
        steps = {id: await store.steps.find(id) for id in again}
        found |= {(run.agent, run.trigger.payload): story for run, story in stories(again, steps)}
    return found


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
        {id: store.steps.find(id) for id in runs},
        {id: checkpoint for id in runs if (checkpoint := store.checkpoints.find_one(id))},
        {id: effect.result for id in runs if (effect := store.effects.find_one(id))},
        {(item.run_id, item.role) for page in pages for item in page.data},
        asyncio.run(undisturbed(runs)),
    )
    engine.dispose()
    return stored


def violations(told, stored):
    """For each guarantee, what broke it."""
    return {check.__name__.replace("_", " "): list(check(told, stored)) for check in _CHECKS}


def acknowledged_writes_lost(told, stored):
    outputs = {id: run.output for id, run in stored.runs.items() if run.status == "completed"}
    steps = {id: set(map(fingerprint, steps)) for id, steps in stored.steps.items()}
    kept = {
        "enqueued": lambda entry: entry.run in stored.runs,
        "recorded": lambda entry: steps.get(entry.run, set()).issuperset(entry.steps),
        "marked": lambda entry: stored.effects.get(entry.run) == entry.owner,
        "admitted": lambda entry: (entry.run, "user") in stored.items,
        "replied": lambda entry: (entry.run, "assistant") in stored.items,
        "finished": lambda entry: outputs.get(entry.run) == entry.output,
    }
    return (entry for event, is_kept in kept.items() for entry in told[event] if not is_kept(entry))


def steps_doubled_or_missing(told, stored):
    for id, steps in stored.steps.items():
        if (indexes := [step.index for step in steps]) != list(range(len(steps))):
            yield id, indexes
    yield from _unlike_undisturbed(stored, "steps")


def outputs_changed(told, stored):
    return _unlike_undisturbed(stored, "value")


def children_doubled_or_missing(told, stored):
    return _unlike_undisturbed(stored, "children")


def answers_astray(told, stored):
    """Each question holds an answer that was meant for it, and each answer that was accepted is held."""
    held = {
        id: [step.output for step in steps if step.name == QUESTION] for id, steps in stored.steps.items()
    }
    for id, answers in held.items():
        for number, answer in enumerate(answers):
            if not answer or answer["to"] != f"{stored.runs[id].trigger.payload} {number}":
                yield id, number
    yield from (entry for entry in told["answered"] if entry.answer not in held.get(entry.run, ()))


def stored_steps_run_again(told, stored):
    """No claim runs a step twice, and none that surely came after the claim that stored it runs it at all."""
    claims = {entry.owner: entry for entry in told["claimed"]}
    runners = _grouped((entry.step, entry.owner) for entry in told["ran"])
    yield from (step for step, owners in runners.items() if len(set(owners)) < len(owners))
    for step in itertools.chain.from_iterable(stored.steps.values()):
        if isinstance(step.output, dict) and "step" in step.output:
            began = claims[step.output["by"]].at
            if any(claims[owner].sent > began for owner in runners[step.output["step"]]):
                yield step.run_id, step.name


def writes_of_replaced_owners(told, stored):
    """An owner surely held the run from the answer to its claim until it sent its last accepted write."""
    writes = sorted(told["recorded"] + told["handed back"] + told["finished"], key=lambda entry: entry.sent)
    last = {entry.owner: entry.sent for entry in writes}
    return _overlaps(
        (entry.run, entry.at, last.get(entry.owner, 0), entry.owner) for entry in told["claimed"]
    )


def checkpoints_torn(told, stored):
    """Each checkpoint that a worker loaded, and each last one, is the transcript of the stored steps."""
    loaded = [(entry.run, entry.index, entry.digest) for entry in told["loaded"]]
    owners = {
        id: [step.output["by"] for step in steps if step.name == "turn"] for id, steps in stored.steps.items()
    }
    for id, turns in owners.items():
        if turns:
            last = stored.checkpoints.get(id)
            loaded.append((id, len(turns) - 1, last and digest(last.messages)))
    for id, index, found in loaded:
        if found != digest(transcript(owners.get(id, [])[: index + 1])):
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
    """Unless its process is frozen, each call ends and each loop goes round, until it is killed."""
    times = _grouped(((entry.pid, entry.task), entry.at) for entry in told["pulse"])
    ends = {entry.pid: entry.at for entry in told["killed"]}
    freezes = _grouped((entry.pid, entry) for entry in told["thawed"])
    waits = [(entry.pid, "a call", entry.oldest, entry.at) for entry in told["pulse"] if entry.oldest]
    for (pid, task), moments in times.items():
        waits += [(pid, task, *pair) for pair in itertools.pairwise(sorted([*moments, ends[pid]]))]
    for pid, what, start, end in waits:
        frozen = sum(max(0, min(end, each.at) - max(start, each.since)) for each in freezes[pid])
        if end - start - frozen > STUCK:
            yield pid, what, round(end - start - frozen, 1)


def unknown_errors(told, stored):
    return told["surprised"]


_CHECKS = (
    acknowledged_writes_lost,
    steps_doubled_or_missing,
    stored_steps_run_again,
    outputs_changed,
    answers_astray,
    children_doubled_or_missing,
    writes_of_replaced_owners,
    checkpoints_torn,
    deliveries_run_twice,
    keys_held_twice,
    turns_held_twice,
    leases_by_a_wrong_clock,
    workers_stuck,
    unknown_errors,
)


def _unlike_undisturbed(stored, part):
    for run, story in stories(stored.runs, stored.steps):
        expected = stored.undisturbed.get((run.agent, run.trigger.payload))
        # A run that arrived as the workers were stopped need not have ended.
        if run.finished_at and (not expected or getattr(story, part) != getattr(expected, part)):
            yield run.id, getattr(story, part)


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
