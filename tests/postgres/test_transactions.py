"""`using` and `transaction`, and a schema for each tenant. Each test runs on the sync and the async face."""

import asyncio
import inspect
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest
from sqlalchemy import create_engine, insert, orm, text
from sqlalchemy.exc import DBAPIError, InvalidRequestError, OperationalError
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio

import chamvi_store_db as db
from chamvi_store_db import asyncio as aio
from chamvi_store_db.testing.contract import samples
from chamvi_store_db.testing.contract.samples import AGENT, TTL, make_identity, make_run
from tests.support.operators import sql

pytestmark = pytest.mark.anyio
KINDS = ["connection", "session", "scoped session", "session with binds", "session on a connection"]


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


async def done(result):
    return await result if inspect.isawaitable(result) else result


@asynccontextmanager
async def entered(manager):
    async with AsyncExitStack() as stack:
        is_async = hasattr(manager, "__aenter__")
        yield await done((stack.enter_async_context if is_async else stack.enter_context)(manager))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sync", "async"])
def face(request):
    if request.param == "sync":
        return SimpleNamespace(api=db, sessions=orm.sessionmaker, scoped=orm.scoped_session)
    return SimpleNamespace(
        api=aio,
        sessions=sqlalchemy_asyncio.async_sessionmaker,
        scoped=sqlalchemy_asyncio.async_scoped_session,
    )


@pytest.fixture
async def cleanup():
    async with AsyncExitStack() as stack:
        yield lambda function: stack.push_async_callback(lambda: done(function()))


@pytest.fixture
def make_app(face, database_url, engine, clock, cleanup):
    """An application with an engine and a table of its own. The fixture `store` looks on from outside."""
    Base.metadata.create_all(engine)

    def make_app(**options):
        own = face.api.create_store_engine(database_url, **options)
        cleanup(own.dispose)
        return SimpleNamespace(engine=own, store=face.api.create_database_store(own, clock=clock))

    return make_app


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def connect(face, cleanup):
    async def connect(engine, kind="connection"):
        if kind == "connection":
            target = await done(engine.connect())
        elif kind == "session":
            target = face.sessions(engine)()
        elif kind == "scoped session":
            target = face.scoped(face.sessions(engine), scopefunc=lambda: "request")
        elif kind == "session with binds":
            target = face.sessions(binds={Base: engine})()
        else:
            target = face.sessions(await connect(engine))()
        cleanup(target.close)
        return target

    return connect


@pytest.fixture
def stored(database_url):
    """The ids of the orders and of the runs that are committed."""
    return lambda: tuple(
        [id for (id,) in sql(database_url, f"SELECT id FROM {table} ORDER BY 1")]
        for table in ("orders", "chamvi_runs")
    )


async def place_order(target, id=1):
    if hasattr(target, "add"):
        target.add(Order(id=id))
        await done(target.flush())
    else:
        await done(target.execute(insert(Order).values(id=id)))


@pytest.mark.parametrize("kind", KINDS)
async def test_the_applications_row_and_its_run_commit_together_or_not_at_all(app, connect, stored, kind):
    target = await connect(app.engine, kind)
    view = app.store.using(target)
    for end, expected in ((target.rollback, ([], [])), (target.commit, ([1], ["run"]))):
        assert (await done(view.queue.enqueue(make_run(), key="order-1"))).created
        await place_order(target)
        assert stored() == ([], [])
        await done(end())
        assert stored() == expected


@pytest.mark.parametrize("kind", KINDS)
async def test_the_store_shares_the_callers_one_connection(make_app, connect, stored, kind):
    app = make_app(pool_size=1, pool_timeout=1)
    target = await connect(app.engine, kind)
    await place_order(target)
    await done(app.store.using(target).runs.insert(make_run()))
    await done(target.commit())
    assert stored() == ([1], ["run"])


async def test_one_view_of_a_scoped_session_follows_the_scope(app, face, stored):
    scope = "first"
    sessions = face.scoped(face.sessions(app.engine), scopefunc=lambda: scope)
    view = app.store.using(sessions)
    for scope in ("first", "second"):
        await done(view.runs.insert(make_run(scope)))
    await done(sessions.commit())
    await done(sessions.remove())
    scope = "first"
    await done(sessions.remove())
    assert stored() == ([], ["second"])


@pytest.mark.parametrize("kind", ["connection", "session"])
async def test_every_refusal_leaves_the_transaction_usable(app, connect, stored, kind):
    target = await connect(app.engine, kind)
    view = app.store.using(target)
    await place_order(target)
    await done(view.queue.enqueue(make_run()))
    await done(view.artifacts.insert(samples.make_artifact(), b"data"))
    scope = await done(view.conversations.resolve(make_identity()))
    unknown = db.ConversationBinding(db.create_memory_store().conversations.resolve(make_identity("x")), "hi")
    refusals = [
        (db.RunNotFoundError, lambda: view.steps.insert(samples.make_step("absent"))),
        (db.RunNotFoundError, lambda: view.checkpoints.save(samples.make_checkpoint("absent"))),
        (db.RunNotFoundError, lambda: view.conversations.begin_turn(scope, "absent", "hi")),
        (db.ArtifactNotFoundError, lambda: view.artifacts.find_one_or_fail("absent")),
        (db.RepositoryNotFoundError, lambda: view.effects.find_one_or_fail("absent")),
        (db.InvalidRunStateError, lambda: view.queue.resume("run", "approval", "yes")),
        (db.InvalidRunStateError, lambda: view.artifacts.save(samples.make_artifact(run_id="other"), b"")),
        (db.InvalidRunStateError, lambda: view.retention.delete_run("run")),
        (db.ValidationError, lambda: view.queue.enqueue(make_run("bound", conversation=unknown), key="k")),
        (db.ValidationError, lambda: view.runs.update("run", conversation=unknown)),
        (db.ValidationError, lambda: view.state.set(AGENT, "k\0", 1)),
    ]
    for error, call in refusals:
        with pytest.raises(error):
            await done(call())
    await place_order(target, 2)
    await done(target.commit())
    assert stored() == ([1, 2], ["run"])


async def test_losing_a_race_for_a_run_id_leaves_the_transaction_usable(app, connect, store, stored):
    """At REPEATABLE READ the winner's row stays out of sight, so the primary key has to refuse the loser."""
    target = await connect(app.engine.execution_options(isolation_level="REPEATABLE READ"))
    await place_order(target)
    store.queue.enqueue(make_run())
    assert not (await done(app.store.using(target).queue.enqueue(make_run(), key="k"))).created
    await done(target.commit())
    assert stored() == ([1], ["run"])


@pytest.mark.parametrize("kind", KINDS)
async def test_autocommit_is_refused_with_nothing_written(make_app, connect, stored, kind):
    app = make_app(isolation_level="AUTOCOMMIT")
    target = await connect(app.engine, kind)
    with pytest.raises(db.ValidationError, match="autocommit"):
        await done(app.store.using(target).runs.insert(make_run()))
    assert stored() == ([], [])


async def test_what_cannot_be_joined_is_refused_by_name(app, face, database_url):
    other_face = sqlalchemy_asyncio.AsyncSession() if face.api is db else orm.Session()
    for wrong in (app.engine, None, database_url, other_face):
        with pytest.raises(db.ValidationError, match=f"Connection or .*not {type(wrong).__name__}"):
            app.store.using(wrong)


def test_another_kind_of_database_is_refused(store):
    with (
        create_engine("sqlite://").connect() as connection,
        pytest.raises(db.ValidationError, match="psycopg"),
    ):
        store.using(connection)


@pytest.mark.parametrize("kind", ["connection", "session"])
async def test_the_callers_isolation_level_stands_and_its_conflicts_pass_through(
    make_app, connect, store, kind
):
    app = make_app(isolation_level="REPEATABLE READ")
    view = app.store.using(await connect(app.engine, kind))
    store.runs.insert(make_run())
    before = await done(view.runs.find_one("run"))
    store.runs.update("run", output="changed")
    assert await done(view.runs.find_one("run")) == before
    with pytest.raises(OperationalError) as failure:
        await done(view.queue.cancel("run"))
    assert failure.value.orig.sqlstate == "40001"


async def test_the_batches_of_a_purge_roll_back_with_the_caller(app, connect, store, stored):
    store.runs.insert(make_run(status="completed"))
    store.locks.acquire("key", "owner", TTL)
    target = await connect(app.engine)
    view, later = app.store.using(target), samples.at(99)
    assert (
        (await done(view.purge_expired(later))).locks == await done(view.retention.purge_finished(later)) == 1
    )
    await done(target.rollback())
    assert (stored(), store.purge_expired(later).locks) == (([], ["run"]), 1)


@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE", "AUTOCOMMIT"])
async def test_a_transaction_is_whole_and_read_committed_whatever_the_engines_level(
    make_app, store, stored, level
):
    app = make_app(isolation_level=level, pool_size=1)

    async def abandon(parent):
        async with entered(parent.transaction()) as view:
            await done(view.runs.insert(make_run("abandoned")))
            raise KeyError

    with pytest.raises(KeyError):
        await abandon(app.store)
    async with entered(app.store.transaction()) as outer:
        await done(outer.runs.insert(make_run("a")))
        with pytest.raises(KeyError):
            await abandon(outer)
        async with entered(outer.transaction()) as inner:
            await done(inner.runs.insert(make_run("b")))
        assert stored() == ([], [])
        store.state.set(AGENT, "key", "meanwhile")
        assert await done(outer.state.find_one(AGENT, "key")) == "meanwhile"
    assert stored() == ([], ["a", "b"])
    assert app.engine.pool.checkedout() == 0


@pytest.mark.parametrize("kind", ["connection", "session"])
async def test_a_transaction_inside_the_callers_is_a_savepoint_that_commits_nothing(
    app, connect, stored, kind
):
    target = await connect(app.engine, kind)
    async with entered(app.store.using(target).transaction()) as view:
        await done(view.runs.insert(make_run("kept")))
    with pytest.raises(db.RunNotFoundError):  # noqa: PT012
        async with entered(app.store.using(target).transaction()) as view:
            await done(view.runs.insert(make_run("undone")))
            await done(view.queue.cancel("absent"))
    assert stored() == ([], [])
    await done(target.commit())
    assert stored() == ([], ["kept"])


async def test_the_callers_own_savepoint_covers_the_store(app, connect, stored):
    session = await connect(app.engine, "session")
    view = app.store.using(session)
    await done(view.runs.insert(make_run("kept")))
    savepoint = await done(session.begin_nested())
    await done(view.runs.insert(make_run("undone")))
    await done(savepoint.rollback())
    await done(session.commit())
    assert stored() == ([], ["kept"])


async def test_a_checkpoint_that_was_rolled_back_does_not_spoil_the_next(app, connect, store):
    store.runs.insert(make_run())
    target = await connect(app.engine)
    await done(app.store.checkpoints.save(samples.make_checkpoint(messages=["a"])))
    await done(
        app.store.using(target).checkpoints.save(samples.make_checkpoint("run", 1, messages=["a", "b"]))
    )
    await done(target.rollback())
    await done(app.store.checkpoints.save(samples.make_checkpoint("run", 2, messages=["a", "b", "c"])))
    assert store.checkpoints.find_one("run").messages == ["a", "b", "c"]


async def test_a_block_that_swallows_a_database_error_does_not_pass_for_committed(app, database_url, stored):
    sql(database_url, "ALTER TABLE chamvi_locks ADD CHECK (false)")
    with pytest.raises(InvalidRequestError, match="nothing was committed"):  # noqa: PT012
        async with entered(app.store.transaction()) as view:
            await done(view.runs.insert(make_run()))
            with pytest.raises(DBAPIError):
                await done(view.locks.acquire("key", "owner", TTL))
    assert stored() == ([], [])


@pytest.mark.parametrize("block", ["transaction", "connection"])
async def test_a_view_that_is_used_after_its_block_is_refused(app, stored, block):
    async with entered(app.store.transaction() if block == "transaction" else app.engine.begin()) as given:
        view = given if block == "transaction" else app.store.using(given)
    with pytest.raises(db.ValidationError, match="transaction is over"):
        await done(view.runs.insert(make_run()))
    assert stored() == ([], [])


async def test_a_view_of_a_closed_session_joins_its_next_transaction(app, face, stored):
    async with entered(face.sessions(app.engine)()) as session:
        view = app.store.using(session)
    await done(view.runs.insert(make_run()))
    assert stored() == ([], [])
    await done(session.commit())
    assert stored() == ([], ["run"])


async def test_tenants_share_an_engine_and_a_transaction_whatever_the_search_path(
    make_app, face, connect, store
):
    app = make_app(pool_size=1, connect_args={"options": "-c search_path=b,public"})
    tenants = {name: face.api.create_database_store(app.engine, schema=name) for name in ("Tenant-A", "b")}
    await asyncio.gather(*(done(face.api.migrate_store(app.engine, schema=name)) for name in tenants))
    target = await connect(app.engine)
    for name, tenant in tenants.items():
        assert (await done(tenant.using(target).queue.enqueue(make_run(name), key="same"))).created
    assert await done(target.scalar(text("SHOW search_path"))) == "b,public"
    await done(target.commit())
    await done(target.close())
    for name, tenant in tenants.items():
        async with entered(tenant.transaction()) as view:
            assert [run.id for run in await done(view.queue.claim_next("worker", TTL, limit=9))] == [name]
    assert store.runs.find().total == 0
