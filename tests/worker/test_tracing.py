"""Spans and logs."""

import logging

import pytest
from opentelemetry import trace

from chamvi_store_db import Usage
from chamvi_store_db.worker import tracing
from chamvi_store_db.worker.runtime import complete
from tests.worker.rig import fail

sdk = pytest.importorskip("opentelemetry.sdk.trace")
export = pytest.importorskip("opentelemetry.sdk.trace.export")
in_memory = pytest.importorskip("opentelemetry.sdk.trace.export.in_memory_span_exporter")


def test_attempts_and_steps_are_spans_of_the_submitters_trace_and_hold_no_content(rig, monkeypatch, caplog):
    provider, exporter = sdk.TracerProvider(), in_memory.InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    monkeypatch.setattr(
        tracing, "_tracer", provider.get_tracer("worker")
    )  # the global one can be set only once
    caplog.set_level(logging.DEBUG, "chamvi_store_db")

    @rig.agent()
    async def child(job, payload):
        return payload

    @rig.agent()
    async def agent(job, secret):
        await job.step("think", lambda: job.add_usage(Usage(3, 4)) or secret, kind="llm")
        await job.step("act", lambda: rig.calls or fail(rig.did(secret)))
        return await job.call("child", secret)

    async def submit():
        with provider.get_tracer("app").start_as_current_span("request"):
            return (await rig.result(rig.real_store.queue.submit("agent", "my secret"))).run_id

    id = rig.wait(submit()) if rig.is_async else complete(submit())
    rig.work()
    assert rig.later(rig.run(id)).output == "my secret"

    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    assert len({span.context.trace_id for span in spans}) == 1
    assert sorted((span.name, names[span.parent.span_id]) for span in spans[1:]) == [
        *[("run agent", "request")] * 3,
        ("run child", "run agent"),
        *[("step act", "run agent")] * 2,
        ("step think", "run agent"),
    ]
    think, act = spans[1:3]
    assert (think.attributes["chamvi.run.id"], think.attributes["gen_ai.usage.output_tokens"]) == (id, 4)
    assert (act.status.status_code, act.attributes["error.type"]) == (trace.StatusCode.ERROR, "ValueError")
    assert id in caplog.text
    assert "rig.py" in caplog.text
    assert "my secret" not in caplog.text + "".join(span.to_json() for span in spans)
