"""OpenTelemetry spans. They hold ids, names and usage, and never the text of an exception."""

from contextlib import AbstractContextManager, nullcontext
from typing import Final

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import Attributes

from chamvi_store_db.records.runs import Run, Usage

_tracer: Final = trace.get_tracer("chamvi_store_db.worker")
_NO_SPAN: Final = nullcontext(trace.INVALID_SPAN)


def attempt_span(run: Run) -> AbstractContextManager[Span]:
    traceparent = run.trigger.traceparent
    if traceparent is None and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return _NO_SPAN
    context = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""}, Context())
    attributes: Attributes = {
        "chamvi.run.id": run.id,
        "chamvi.agent": run.agent,
        "chamvi.run.attempts": run.attempts,
    }
    return _span(f"run {run.agent}", context, SpanKind.CONSUMER, attributes)


def step_span(attempt: Span, run: Run, name: str, kind: str) -> AbstractContextManager[Span]:
    if not attempt.is_recording():
        return _NO_SPAN
    attributes: Attributes = {"chamvi.run.id": run.id, "chamvi.step.name": name, "chamvi.step.kind": kind}
    return _span(f"step {name}", None, SpanKind.INTERNAL, attributes)


def report(span: Span, error: BaseException | None, usage: Usage | None = None) -> None:
    if usage is not None:
        span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
    if error is not None:
        span.set_attribute("error.type", type(error).__name__)
        span.set_status(StatusCode.ERROR)


def _span(
    name: str, context: Context | None, kind: SpanKind, attributes: Attributes
) -> AbstractContextManager[Span]:
    return _tracer.start_as_current_span(
        name, context, kind, attributes, record_exception=False, set_status_on_exception=False
    )
