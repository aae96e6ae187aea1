"""Both stores take the same random calls, and must give the same results and the same errors."""

import os
import re
from dataclasses import replace
from datetime import timedelta
from functools import partial
from operator import attrgetter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from chamvi_store_db import ChamviError, create_database_store, create_memory_store
from chamvi_store_db.testing import ManualClock
from chamvi_store_db.testing.contract.samples import START, TTL
from tests.store import calls
from tests.support.faces import empty
from tests.support.strategies import SEEDED

RANDOM = re.compile(r"#\w{24}\.\d+|\w{8}-\w{4}-7\w{3}-\w{4}-\w{12}")


class Side:
    """One store, and the runs that its queue has handed out."""

    def __init__(self, store):
        self.store, self.claimed, self.numbers = store, [], {}

    def outcome(self, call):
        """The result or the error as text, with each random owner and id replaced by its number."""
        try:
            args, kwargs = (
                self._fill(call.args),
                dict(zip(call.kwargs, self._fill(call.kwargs.values()), strict=True)),
            )
            method = partial(call.path, self) if callable(call.path) else attrgetter(call.path)(self.store)
            result = method(*args, **kwargs)
        except (ChamviError, TimeoutError) as error:
            result = type(error), str(error), vars(error)
        else:
            self.claimed += result if call.path == "queue.claim_next" else []
        return RANDOM.sub(
            lambda found: str(self.numbers.setdefault(found[0], len(self.numbers))), repr(result)
        )

    def _fill(self, arguments):
        return [
            argument.make(self) if isinstance(argument, calls.Live) else argument for argument in arguments
        ]


class BothStores(RuleBasedStateMachine):
    def __init__(self, engine, choices):
        super().__init__()
        empty(engine)
        self.clock, self.choices = ManualClock(START), choices
        stores = create_memory_store(clock=self.clock), create_database_store(engine, clock=self.clock)
        self.sides = [Side(store) for store in stores]

    def compare(self, call):
        memory, database = (side.outcome(call) for side in self.sides)
        assert memory == database, call

    @initialize(runs=st.tuples(*[calls.queued_runs] * 4))
    def start(self, runs):
        """Begins in mid-work: few random sequences get there from an empty store."""
        for identity in calls.IDENTITIES:
            self.compare(calls.Call("conversations.resolve", (identity,), {}))
        for id, run in zip(calls.RUN_IDS, runs, strict=False):
            self.compare(calls.Call("queue.enqueue", (replace(run, id=id),), {"key": id, "ttl": TTL / 10}))
        self.compare(calls.Call("queue.claim_next", ("w1", TTL), {"limit": 2}))
        self.compare(calls.Call("conversations.begin_turn", (calls.SCOPES[0], "a", "hi"), {}))

    # One rule, because Hypothesis turns rules off at random, and the interesting states need many of them.
    @rule(data=st.data(), seconds=st.sampled_from([0, 0, 0, 0, 1, 2]))
    def call(self, data, seconds):
        self.clock.advance(timedelta(seconds=seconds))
        self.compare(data.draw(self.choices))

    @invariant()
    def hold_the_same_runs(self):
        self.compare(calls.Call("runs.find", (), {}))

    def teardown(self):
        for call in calls.READ_EVERYTHING:
            self.compare(call)


TOPICS = {
    "everything": calls.RUNS + calls.QUEUE + calls.DATA + calls.CHATS + calls.STREAMS + calls.RETENTION,
    "queue": calls.RUNS + calls.QUEUE * 3 + calls.RETENTION,
    "conversations": calls.CHATS * 2 + calls.RETENTION + calls.ENDINGS,
    "streams": calls.STREAMS * 2 + calls.RETENTION + calls.ENDINGS,
    "data": calls.DATA + calls.RETENTION + calls.ENDINGS,
}


@pytest.mark.parametrize("topic", TOPICS)
def test_the_two_stores_cannot_be_told_apart(engine, topic):
    choices = st.sampled_from(TOPICS[topic]).flatmap(lambda strategy: strategy)
    examples = int(os.environ.get("CHAMVI_EXAMPLES", 15))
    options = settings(SEEDED, max_examples=examples, stateful_step_count=60)
    run_state_machine_as_test(lambda: BothStores(engine, choices), settings=options)
