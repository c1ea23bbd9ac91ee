"""Optional OpenTelemetry traces, from the producer's span to each step. Nothing here imports it unasked."""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from headrace.model.errors import ConfigError
from headrace.model.logs import log
from headrace.model.records import TRACEPARENT, Headers

_API = "opentelemetry.trace"
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_FLUSH_MS = 2000


def trace_headers() -> Headers | None:
    """The headers that make a message part of the current span's trace, if there is one."""
    if _API not in sys.modules:
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return {TRACEPARENT: carrier[TRACEPARENT].encode()} if carrier else None


def traced(function: Callable[..., Any], traceparent: str, fields: Mapping[str, object]) -> Callable[..., Any]:
    """Wrap a step's function in a span under `traceparent`. `fields` name the workspace, run, step and attempt."""
    if _API not in sys.modules:
        return function

    async def finish(*arguments: object) -> object:
        with _span(traceparent, fields):
            return await function(*arguments)

    def call(*arguments: object) -> object:
        with _span(traceparent, fields):
            return function(*arguments)

    return finish if inspect.iscoroutinefunction(function) else call


def export_traces() -> None:
    """Send spans by OTLP over HTTP if the environment names an endpoint, unless the app has set a provider."""
    if not any(map(os.environ.get, _ENDPOINTS)):
        return
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        # Platforms set the variable on every pod, so it must not stop a worker.
        log.warning("traces.not_exported", remedy="install headrace[otel]")
        return
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        provider = TracerProvider()
        try:
            provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except ValueError as error:
            raise ConfigError(f"An OTEL_ variable is not valid: {error}") from None
        trace.set_tracer_provider(provider)


def flush_traces() -> None:
    """Send the last spans and errors. Their libraries would do that in exit handlers, and a worker exits without."""
    if (sentry := sys.modules.get("sentry_sdk")) is not None:
        sentry.flush(_FLUSH_MS / 1000)
    if _API in sys.modules and (flush := getattr(sys.modules[_API].get_tracer_provider(), "force_flush", None)):
        # The SDK ignores the timeout, and a collector that is down must not hold up a drain.
        flushing = threading.Thread(target=flush, args=(_FLUSH_MS,), daemon=True)
        flushing.start()
        flushing.join(_FLUSH_MS / 1000)


@contextmanager
def _span(traceparent: str, fields: Mapping[str, Any]) -> Iterator[None]:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    with trace.get_tracer("headrace").start_as_current_span(
        f"step {fields['step']}",
        context=TraceContextTextMapPropagator().extract({TRACEPARENT: traceparent}),
        kind=trace.SpanKind.CONSUMER,
        attributes={f"headrace.{name}": value for name, value in fields.items()},
        # An exception's text may quote a payload.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        except BaseException as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise
