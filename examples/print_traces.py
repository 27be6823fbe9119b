"""Receive the proxy's traces over OTLP/HTTP, and print each request as a tree of spans.

python examples/print_traces.py --port 4318

It is for a first look. A real collector, such as Jaeger, keeps traces and shows every attribute.
"""

import argparse
from collections import deque
from collections.abc import Iterator

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

SHOWN = {
    "gen_ai.usage.input_tokens": "in",
    "gen_ai.usage.cache_read.input_tokens": "cached",
    "gen_ai.usage.output_tokens": "out",
    "error.type": "error",
}

# A span is sent when it ends, so children arrive before their parents and wait here.
recent: deque[Span] = deque(maxlen=10_000)


def tree(span: Span, branch: str = "", indent: str = "") -> Iterator[str]:
    values = {a.key: a.value.string_value or a.value.int_value for a in span.attributes}
    notes = "".join(f"  {label}={values[key]}" for key, label in SHOWN.items() if key in values)
    milliseconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6
    yield f"{branch + span.name:<48}{milliseconds:>9.1f} ms{notes}"
    children = [each for each in recent if each.parent_span_id == span.span_id]
    children.sort(key=lambda each: each.start_time_unix_nano)
    for child in children:
        fork, stem = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
        yield from tree(child, indent + fork, indent + stem)


async def traces(request: web.Request) -> web.Response:
    export = ExportTraceServiceRequest.FromString(await request.read())
    spans = [s for each in export.resource_spans for scope in each.scope_spans for s in scope.spans]
    recent.extend(spans)
    for span in spans:
        if span.kind == Span.SPAN_KIND_SERVER:
            print(*tree(span), "", sep="\n", flush=True)
    return web.Response(content_type="application/x-protobuf")


async def metrics(request: web.Request) -> web.Response:
    """The proxy sends its metrics to the same address. They are not shown."""
    return web.Response(content_type="application/x-protobuf")


parser = argparse.ArgumentParser(description="Print the proxy's traces as trees.")
parser.add_argument("--port", type=int, default=4318)
port = parser.parse_args().port

app = web.Application(client_max_size=64 << 20)
app.add_routes([web.post("/v1/traces", traces), web.post("/v1/metrics", metrics)])
ready = f"Waiting for traces on http://127.0.0.1:{port}\n"
web.run_app(app, host="127.0.0.1", port=port, print=lambda _: print(ready, flush=True))
