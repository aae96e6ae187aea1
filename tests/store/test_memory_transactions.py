"""Who waits for a transaction of the memory store. What it undoes is in the contract suite."""

import asyncio
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass

import pytest

from chamvi_store_db import ValidationError, create_memory_store
from chamvi_store_db import asyncio as aio


def test_another_thread_waits_and_never_sees_what_is_undone():
    store = create_memory_store()
    with ThreadPoolExecutor(1) as pool:
        with suppress(KeyError), store.transaction() as view:
            view.state.set("a", "k", "undone")
            reader = pool.submit(store.state.find_one, "a", "k")
            assert not wait([reader], 0.1).done
            raise KeyError
        assert reader.result() is None


def test_another_task_waits_without_holding_up_the_loop():
    async def main():
        store = aio.create_memory_store()

        async def count():
            async with store.transaction() as view:
                seen = await view.state.find_one("a", "k", 0)
                await asyncio.sleep(0)
                await view.state.set("a", "k", seen + 1)

        await asyncio.gather(*(count() for _ in range(20)))
        return await store.state.find_one("a", "k")

    assert asyncio.run(main()) == 20


def test_the_store_inside_its_own_transaction_and_a_view_after_it_are_refused():
    store = create_memory_store()
    with store.transaction() as view, pytest.raises(ValidationError, match="its own transaction"):
        store.state.set("a", "k", 1)
    with pytest.raises(ValidationError, match="is over"):
        view.state.set("a", "k", 1)
    assert store.state.find("a") == []


def test_a_view_keeps_the_fields_of_a_stores_subclass():
    store = create_memory_store()

    @dataclass(frozen=True, kw_only=True)
    class Tenants(type(store)):
        tenant: str = "default"

    with Tenants(**vars(store), tenant="acme").transaction() as view, view.transaction() as inner:
        assert (view.tenant, inner.tenant) == ("acme", "acme")
