"""Partial and broken stores. `test_contract_suite.py` runs this file in a pytest process of its own."""

import time
from dataclasses import replace
from functools import partial
from typing import get_type_hints

import pytest

from chamvi_store_db import (
    Claim,
    Effect,
    EffectRepository,
    Store,
    create_memory_store,
)
from chamvi_store_db.testing import StoreContract
from chamvi_store_db.testing.contract.samples import TICK

PROTOCOLS = {role: hint for role, hint in get_type_hints(Store).items() if role != "conversations"}


@pytest.fixture
def memory(clock):
    return create_memory_store(clock=clock)


def narrowed(repository, protocol):
    """A subclass of `protocol` that has only its methods, and inherits the twins."""
    names = [name for name in vars(protocol) if not name.startswith("_") and not name.endswith("_or_fail")]
    methods = {name: staticmethod(getattr(repository, name)) for name in names}
    if protocol is EffectRepository:
        methods["save"] = lambda self, key, result: repository.save(key, result)
    return type("Narrowed", (protocol,), methods)()


def assemble(memory, **others):
    return Store(**{role: narrowed(getattr(memory, role), hint) for role, hint in PROTOCOLS.items()} | others)


class Spy:
    """Reports each call of a store that the nine required protocols do not offer."""

    def __init__(self, target, report, role=None):
        self._target, self._report, self._role = target, report, role

    def __getattr__(self, name):
        part = getattr(self._target, name)
        return partial(self._call, name, part) if callable(part) else Spy(part, self._report, name)

    def _call(self, name, method, /, *args, **kwargs):
        if self._role == "conversations" or name == "erase_conversation":
            self._report("chat", True)
        elif not hasattr(PROTOCOLS.get(self._role), name):
            self._report("extra", True)
        return method(*args, **kwargs)


class TestSpied(StoreContract):
    @pytest.fixture
    def store(self, memory, record_property):
        return Spy(memory, record_property)


class TestProtocolOnly(StoreContract):
    @pytest.fixture
    def store(self, memory):
        return assemble(memory)


class TestWithoutConversations(StoreContract):
    @pytest.fixture
    def store(self, memory):
        return replace(memory, conversations=None)


class TestLateExpiry(StoreContract):
    @pytest.fixture
    def store(self, memory):
        store = assemble(memory)
        store.locks.acquire = lambda key, owner, ttl: memory.locks.acquire(key, owner, ttl + TICK)
        return store


class TestAliasing(StoreContract):
    @pytest.fixture
    def store(self, memory):
        results = {}

        class SharedEffects(EffectRepository):
            def save(self, key, result):
                results[key] = Effect(result)

            def find_one(self, key):
                return results.get(key)

        return assemble(memory, effects=SharedEffects())


class TestClaimInTwoSteps(StoreContract):
    @pytest.fixture
    def store(self, memory, clock):
        def claim(id, owner, ttl):
            run = memory.runs.find_one(id)
            if run is None or (run.claim and clock.now() < run.claim.expires_at):
                return False
            time.sleep(0.002)  # a round trip
            memory.runs.update(id, claim=Claim(owner, clock.now() + ttl), updated_at=run.updated_at)
            return True

        store = assemble(memory)
        store.runs.claim = claim
        return store
