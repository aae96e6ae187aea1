"""A short `make chaos`, and the proof that its checker can fail."""

from copy import copy, deepcopy
from dataclasses import replace
from types import SimpleNamespace

from chamvi_store_db.repositories.queue import transitions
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
    assert all(told[event] for event in ("failed", "loaded", "replied", "finished"))

    for guarantee, forge in FORGERIES.items():
        forged = deepcopy(told), stored._make(map(copy, stored))
        forge(*forged, told["finished"][0].run)
        assert guarantee in broken(*forged)


def _intrude(event):
    """Grants a resource to another run, which never frees it."""

    def forge(told, stored, id):
        entry = next(entry for entry in told[event] if getattr(entry, "key", True))
        told[event].insert(0, SimpleNamespace(**vars(entry) | {"run": "intruder", "at": 1}))

    return forge


FORGERIES = {
    "acknowledged writes lost": lambda told, stored, id: stored.effects.clear(),
    "steps doubled or missing": lambda told, stored, id: stored.steps.update({id: stored.steps[id] * 2}),
    "checkpoints torn": lambda told, stored, id: stored.checkpoints.update(
        {id: replace(stored.checkpoints[id], messages=stored.checkpoints[id].messages[1:])}
    ),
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
    # A freeze can find its worker between two runs, so there are several.
    _, told, stored = run_chaos(0, seed=1, faults=["freeze", "delay"] * 3, patch=remove_the_fence)
    assert broken(told, stored) >= {"writes of replaced owners", "steps doubled or missing"}
