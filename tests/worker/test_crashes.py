"""Generated agents, with a crash at each point: before and after each write, and inside each step."""

import itertools
import logging
import random
import threading

import pytest

from chamvi_store_db import TERMINAL, FatalError, InvalidRunStateError, StepError, Usage
from tests.worker.rig import HOUR, fail

WRITES = {"queue.record_progress", "queue.finish", "queue.pause", "queue.pause_for", "queue.release"}
WRITES |= {"queue.submit", "effects.save"}
LEAVES = ["step", "step", "flaky", "ask", "sleep"]
PARENTS = ["sequence", "parallel", "parallel", "nested", "caught", "call", "start"]


def generate(choose, depth=3, may_be_flaky=True):
    """A tree of (kind, name, children). What is caught must fail each time, or a crash could mend it."""
    kind = choose.choice(PARENTS if depth == 3 else PARENTS + LEAVES if depth else LEAVES)
    if kind in LEAVES:
        return "step" if kind == "flaky" and not may_be_flaky else kind, choose.choice("ab"), []
    count = 2 if kind in ("sequence", "parallel") else 1
    children = [generate(choose, depth - 1, may_be_flaky and kind != "caught") for _ in range(count)]
    return kind, choose.choice("ab"), children


def kinds(node):
    return {node[0]}.union(*map(kinds, node[2]))


class Trial:
    """Runs one tree to its end. From the chosen point on, the first worker reaches the store no more."""

    def __init__(self, rig, crash_at=None):
        self.rig, self.crash_at = rig, crash_at
        self.points = 0
        self.is_dead = False
        self.ran, self.faults, self.keys = [], [], {}
        self._lock = threading.Lock()
        rig.agent("agent")(self.agent)

    def point(self):
        with self._lock:
            self.is_dead |= self.points == self.crash_at
            self.points += 1
        if self.is_dead:
            raise InvalidRunStateError("crashed")

    async def around(self, name, call):
        if name in WRITES or self.is_dead:
            self.point()
        result = await call()
        if name in WRITES:
            self.point()
        return result

    async def work(self, job, path, failures=0):
        """The function of each step that has no steps of its own."""
        steps = await self.rig.result(job.store.steps.find(job.run.id))
        if any(step.output == path for step in steps):
            self.faults.append(f"{path} ran after it was stored")
        if f"{path}/fallback" in self.ran:
            self.faults.append(f"{path} ran after its fallback")
        if self.keys.setdefault(path, job.step_key) != job.step_key:
            self.faults.append(f"{path} has had two keys")
        self.ran.append(path)
        await self.rig.nap(random.choice([0, 0, 0.001]))
        self.point()
        if self.ran.count(path) <= failures:
            fail(path)
        job.add_usage(Usage(1, 0))
        return path

    async def agent(self, job, payload):
        result = await self.play(job, payload["tree"], payload["path"], "")
        if payload.get("fails"):
            raise FatalError(str(result))
        return result

    async def play(self, job, node, path, branch):
        kind, letter, children = node
        name = letter + branch

        async def work(path, failures=0):
            return await self.work(job, path, failures)

        def below(n=0, branch=branch):
            return self.play(job, children[n], f"{path}/{n}", branch)

        async def nested(_):
            return [await below()]

        async def doomed(_):
            await below()
            return await work(path, failures=99)

        match kind:
            case "step" | "flaky":
                return await job.step(name, work, path, int(kind == "flaky"))
            case "ask":
                return await job.ask(name, body=path)
            case "sleep":
                return await job.sleep(HOUR if self.rig.is_async or not branch else 0 * HOUR)
            case "sequence":
                return [await below(0), await below(1)]
            case "parallel":  # threads race, so each needs names of its own
                return await self.rig.gather(
                    *(below(n, "" if self.rig.is_async else f"{path}/{n}") for n in (0, 1))
                )
            case "nested":
                return await job.step(name, nested, path)
            case "caught":
                try:
                    return await job.step(name, doomed, path)
                except StepError as error:
                    return [error.error.message, await job.step(name, work, f"{path}/fallback")]
        if branch:  # a child is named by its agent, so a thread starts it inside a step

            async def inside():
                return await self.play(job, node, path, "")

            return await job.step(name, inside)
        payload = {"tree": children[0], "path": f"{path}/0", "fails": letter == "b"}
        if kind == "start":
            (child,) = await job.wait(await job.start("agent", payload))
            return [child.status, child.output]
        try:
            return await job.call("agent", payload)
        except StepError as error:
            return error.error.message

    def outcome(self, payload):
        rig = self.rig
        id = rig.submit("agent", payload)
        for _ in range(100):
            try:
                rig.work(around=self.around)
            except InvalidRunStateError:
                assert self.is_dead
            if self.is_dead:
                self.is_dead, self.crash_at = False, None
            runs = rig.store.runs.find().data
            if all(run.status in TERMINAL for run in runs):
                break
            for run in runs:
                if run.status == "waiting" and run.waiting and run.waiting.kind == "approval":
                    rig.store.queue.resume(run.id, run.waiting.approval_id, f"yes to {run.waiting.body}")
            rig.clock.advance(HOUR)
        assert self.faults == []
        assert len(set(self.keys.values())) == len(self.keys)
        run = rig.run(id)
        return run.status, run.output, run.error, len(runs), sum(run.usage.input_tokens for run in runs)


def tree_of(seed):
    return generate(random.Random(seed))


def check(new_rig, clock, seed):
    payload = {"tree": tree_of(seed), "path": "", "fails": seed % 5 == 0}
    expected = Trial(new_rig(clock=clock)).outcome(payload)
    assert expected[0] == ("failed" if payload["fails"] else "completed"), expected
    for point in itertools.count():
        trial = Trial(new_rig(clock=clock), crash_at=point)
        assert trial.outcome(payload) == expected, f"after a crash at point {point} of {payload}"
        if trial.crash_at is not None:  # the run has fewer points
            break
    return point


SEEDS = {"memory": (1, 2, 3, 4, 5, 9, 12, 14, 19, 22), "database": (13, 19)}


def test_the_seeds_have_every_kind_of_call():
    assert set().union(*(kinds(tree_of(seed)) for seed in SEEDS["memory"])) == {*LEAVES, *PARENTS}


@pytest.mark.parametrize(
    ("new_rig", "seed"),
    [(store, seed) for store, seeds in SEEDS.items() for seed in seeds],
    indirect=["new_rig"],
)
def test_a_crash_at_any_point_changes_no_output_and_repeats_no_stored_step(new_rig, clock, seed, caplog):
    caplog.set_level(logging.ERROR, "chamvi_store_db.worker")
    assert check(new_rig, clock, seed) > 3
