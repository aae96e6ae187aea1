"""The contract suite, on each store and through each face.

To run it against another server or through a pooler, subclass a database class and override the class-scoped
fixture `url`, and `engine_options` if need be.
"""

from typing import ClassVar

import pytest
from psycopg import errors
from sqlalchemy import event
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from chamvi_store_db import asyncio as aio
from chamvi_store_db import create_database_store, create_memory_store, create_store_engine, migrate_store
from chamvi_store_db.database.execution import batches
from chamvi_store_db.testing import SerialStoreContract, StoreContract
from tests.conftest import clone
from tests.support.faces import Blocking, empty, loop_thread


@pytest.fixture(scope="class")
def wait():
    with loop_thread() as wait:
        yield wait


class TestMemory(StoreContract):
    @pytest.fixture
    def store(self, clock):
        return create_memory_store(clock=clock)


class TestAsyncMemory(StoreContract):
    @pytest.fixture
    def store(self, clock, wait):
        return Blocking(aio.create_memory_store(clock=clock), wait)


class OnDatabase:
    """One database for the class, emptied before each case."""

    schema = None
    engine_options: ClassVar = {}

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, postgres):
        with clone(postgres, "empty") as url:
            yield url

    @pytest.fixture(scope="class")
    @classmethod
    def shared_engine(cls, url):
        engine = create_store_engine(url, **cls.engine_options)
        migrate_store(engine, schema=cls.schema)
        yield engine
        engine.dispose()

    @pytest.fixture
    def engine(self, shared_engine):
        empty(shared_engine, self.schema or "public")
        yield shared_engine
        assert shared_engine.pool.checkedout() == 0

    @pytest.fixture
    def database_store(self, engine, clock):
        return create_database_store(engine, clock=clock, schema=self.schema)

    @pytest.fixture
    def store(self, database_store):
        return database_store


class OnAsyncDatabase(OnDatabase):
    @pytest.fixture(scope="class")
    @classmethod
    def async_engine(cls, url, wait):
        engine = aio.create_store_engine(url, **cls.engine_options)
        yield engine
        wait(engine.dispose())

    @pytest.fixture
    def database_store(self, engine, async_engine, clock):
        yield aio.create_database_store(async_engine, clock=clock, schema=self.schema)
        assert async_engine.pool.checkedout() == 0

    @pytest.fixture
    def store(self, database_store, wait):
        return Blocking(database_store, wait)


class TestDatabase(OnDatabase, StoreContract):
    pass


class TestAsyncDatabase(OnAsyncDatabase, StoreContract):
    pass


class TestTenantSchema(OnDatabase, StoreContract):
    """The database has no tables in `public`, so a statement that forgets the schema fails."""

    schema = "Tenant-A"


class TestBatchesOfOne(OnAsyncDatabase, StoreContract):
    """Each call that can be in a batch goes by a batch's statement, which may fail only by losing a race."""

    @pytest.fixture(autouse=True)
    def always_batched(self, monkeypatch):
        races = errors.UniqueViolation | errors.LockNotAvailable
        monkeypatch.setattr(batches, "_LEAST_CALLS", 1)
        monkeypatch.setattr(batches, "_is_refusal", lambda error: isinstance(error.orig, races))


class TestObservedSerializableEngine(OnDatabase, StoreContract):
    """An engine with a listener takes another path through the store. Its sessions are in Tokyo, too."""

    engine_options: ClassVar = {
        "isolation_level": "SERIALIZABLE",
        "connect_args": {"options": "-c default_transaction_isolation=serializable -c timezone=Asia/Tokyo"},
    }

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def listener(cls, shared_engine):
        event.listen(shared_engine, "before_cursor_execute", lambda *arguments: None)


# Below, a case is one transaction. Its reads after a refusal show that the transaction is still usable.


class TestUsingConnection(OnDatabase, SerialStoreContract):
    @pytest.fixture
    def store(self, database_store, engine):
        with engine.begin() as connection:
            yield database_store.using(connection)


class TestUsingSession(OnDatabase, SerialStoreContract):
    @pytest.fixture
    def store(self, database_store, engine):
        with Session(engine) as session:
            yield database_store.using(session)


class TestUsingAsyncConnection(OnAsyncDatabase, SerialStoreContract):
    @pytest.fixture
    def store(self, database_store, async_engine, wait):
        connection = wait(async_engine.connect())
        yield Blocking(database_store.using(connection), wait)
        wait(connection.close())


class TestUsingAsyncSession(OnAsyncDatabase, SerialStoreContract):
    @pytest.fixture
    def store(self, database_store, async_engine, wait):
        session = AsyncSession(async_engine)
        yield Blocking(database_store.using(session), wait)
        wait(session.close())
