"""A short `make chaos`, and the proof that its checker can fail."""

import math
from copy import copy
from dataclasses import replace
from types import SimpleNamespace

from chamvi_store_db.repositories.queue import transitions
from tests.chaos.agents import QUESTION
from tests.chaos.checker import violations
from tests.chaos.cluster import FAULTS, run_chaos


def broken(told, stored):
    return {guarantee for guarantee, cases in violations(told, stored).items() if cases}


def remove_the_fence():
    transitions.owned_by = lambda owner: ()


def test_no_guarantee_breaks_under_any_fault_and_the_checker_notices_each_forgery():
    faults, told, stored = run_chaos(100, seed=1)
    assert {name: cases for name, cases in violations(told, stored).items() if cases} == {}
    assert faults.keys() == set(FAULTS)
    assert all(told[event] for event in ("failed", "refused", "loaded", "replied", "answered", "finished"))
    assert any(entry.served > 1 for entry in told["batch"])

    assert FORGERIES.keys() == violations(told, stored).keys()
    for guarantee, forge in FORGERIES.items():
        forged = copy(told), stored._make(map(copy, stored))
        forged[0].update({event: list(map(copy, entries)) for event, entries in told.items()})
        forge(*forged, told["answered"][0].run)
        assert guarantee in broken(*forged)


def _intrude(event):
    """Grants a resource to another run, which never frees it."""

    def forge(told, stored, id):
        entry = next(entry for entry in told[event] if getattr(entry, "key", True))
        told[event].insert(0, SimpleNamespace(**vars(entry) | {"run": "intruder", "at": 1}))

    return forge


def _run_again(told, stored, id):
    """The run's last claim runs the step that its first one stored."""
    claim = [entry for entry in told["claimed"] if entry.run == id][-1]
    told["ran"].append(SimpleNamespace(step=stored.steps[id][0].output["step"], owner=claim.owner))


def _swap_answers(told, stored, id):
    answers = [step.output for step in stored.steps[id] if step.name == QUESTION]
    stored.steps[id] = [
        replace(step, output=answers.pop()) if step.name == QUESTION else step for step in stored.steps[id]
    ]


def _double_a_child(told, stored, id):
    child = next(run for run in stored.runs.values() if run.trigger.parent)
    stored.runs["twin"], stored.steps["twin"] = replace(child, id="twin"), stored.steps[child.id]


def _tear(told, stored, id):
    id, checkpoint = stored.checkpoints.popitem()
    stored.checkpoints[id] = replace(checkpoint, messages=checkpoint.messages[1:])


FORGERIES = {
    "stored steps run again": _run_again,
    "outputs changed": lambda told, stored, id: stored.runs.update(
        {id: replace(stored.runs[id], output={"value": "another"})}
    ),
    "answers astray": _swap_answers,
    "children doubled or missing": _double_a_child,
    "writes of replaced owners": lambda told, stored, id: told["recorded"].extend(
        SimpleNamespace(**vars(entry) | {"sent": math.inf, "steps": []}) for entry in told["handed back"]
    ),
    "unknown errors": lambda told, stored, id: told["surprised"].append(SimpleNamespace()),
    "acknowledged writes lost": lambda told, stored, id: stored.effects.clear(),
    "steps doubled or missing": lambda told, stored, id: stored.steps.update({id: stored.steps[id] * 2}),
    "checkpoints torn": _tear,
    "deliveries run twice": lambda told, stored, id: told["enqueued"].append(
        SimpleNamespace(key=told["enqueued"][0].key, run="twin")
    ),
    "keys held twice": _intrude("claimed"),
    "turns held twice": _intrude("admitted"),
    "leases by a wrong clock": lambda told, stored, id: setattr(
        told["leased"][0], "start", told["leased"][0].start + 60
    ),
    "workers stuck": lambda told, stored, id: setattr(told["killed"][-1], "at", told["killed"][-1].at + 60),
}


def test_the_checker_fails_when_the_fence_is_removed():
    _, told, stored = run_chaos(
        0, seed=1, faults=["freeze_before_write"], pace=1, backlog=1, patch=remove_the_fence
    )
    assert broken(told, stored) >= {"writes of replaced owners", "steps doubled or missing"}
