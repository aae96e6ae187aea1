"""The real Sentry and OpenTelemetry SDKs. Each runs in a process of its own, since it patches SQLAlchemy."""

import asyncio
import inspect
from concurrent.futures import ProcessPoolExecutor

import pytest
from sqlalchemy.exc import DBAPIError

import chamvi_store_db
from chamvi_store_db import asyncio as aio
from chamvi_store_db.testing.contract.samples import AGENT, make_identity
from tests.support.operators import sql
from tests.support.processes import context
from tests.support.tour import SECRET, TEXT, VALUE


def work(url):
    """A write, a call of several statements, and a write that the server refuses, on both faces."""

    async def done(result):
        return await result if inspect.isawaitable(result) else result

    async def on(face):
        engine = face.create_store_engine(url, hide_parameters=False)
        store = face.create_database_store(engine)
        await done(store.state.set(AGENT, TEXT, VALUE))
        await done(store.conversations.reset(make_identity(TEXT), keep_notes=True))
        with pytest.raises(DBAPIError):
            await done(store.effects.save(TEXT, VALUE))
        await done(engine.dispose())

    for face in (chamvi_store_db, aio):
        asyncio.run(on(face))


def sent_to_sentry(url):
    import sentry_sdk
    from sentry_sdk.integrations.sqlalchemy import SqlalchemyIntegration
    from sentry_sdk.transport import Transport

    sent = []

    class Memory(Transport):
        def capture_envelope(self, envelope):
            sent.append(envelope.serialize().decode())

    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",
        transport=Memory,
        server_name="test",
        release="test",
        traces_sample_rate=1,
        default_integrations=False,
        auto_enabling_integrations=False,
        integrations=[SqlalchemyIntegration()],
    )
    with sentry_sdk.start_span(name="request"):
        work(url)
    sentry_sdk.capture_message("something else")
    sentry_sdk.flush()
    return "".join(sent)


def exported_spans(url):
    from opentelemetry.instrumentation.sqlalchemy import SQLAlchemyInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    SQLAlchemyInstrumentor().instrument(tracer_provider=provider)
    work(url)
    return [(span.name, span.status.is_ok, span.to_json()) for span in exporter.get_finished_spans()]


@pytest.fixture
def elsewhere(database_url):
    sql(database_url, "ALTER TABLE chamvi_effects ADD CHECK (false)")
    with ProcessPoolExecutor(1, context) as process:
        yield lambda function: process.submit(function, database_url).result()


def test_sentry_gets_the_statements_and_no_content(elsewhere):
    sent = elsewhere(sent_to_sentry)
    assert "chamvi state.set */ INSERT INTO chamvi_kv" in sent
    assert SECRET not in sent


def test_opentelemetry_gets_a_span_for_each_statement_that_names_its_call_and_holds_no_content(elsewhere):
    spans = elsewhere(exported_spans)

    def of(call):
        return [(name.split()[0], is_ok) for name, is_ok, text in spans if f"chamvi {call} " in text]

    assert of("state.set") == [("INSERT", True)] * 2
    assert len(of("conversations.reset")) >= 4
    assert [is_ok for _, is_ok in of("effects.save")] == [False] * 2
    assert SECRET not in repr(spans)
