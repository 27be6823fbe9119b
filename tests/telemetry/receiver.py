"""An OTLP receiver, over gRPC or HTTP."""

from contextlib import asynccontextmanager

import grpc
from aiohttp import web
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Signal:
    def __init__(self, request, response):
        self.request, self.response = request, response
        self.exports, self.headers = [], {}

    async def Export(self, request, context):
        self.exports.append(request)
        self.headers = dict(context.invocation_metadata())
        return self.response()

    async def post(self, request):
        self.exports.append(self.request.FromString(await request.read()))
        self.headers = request.headers
        return web.Response(content_type="application/x-protobuf")


class Receiver:
    def __init__(self):
        traces, metrics = trace_service_pb2, metrics_service_pb2
        self.traces = Signal(traces.ExportTraceServiceRequest, traces.ExportTraceServiceResponse)
        self.metrics = Signal(
            metrics.ExportMetricsServiceRequest, metrics.ExportMetricsServiceResponse
        )

    def spans(self):
        resources = [each for export in self.traces.exports for each in export.resource_spans]
        return [span for each in resources for scope in each.scope_spans for span in scope.spans]

    def last_metrics(self):
        [scope] = self.metrics.exports[-1].resource_metrics[0].scope_metrics
        return {metric.name: metric for metric in scope.metrics}


def attributes(item):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in item.attributes}


@asynccontextmanager
async def receiving(protocol):
    receiver = Receiver()
    if protocol == "grpc":
        server = grpc.aio.server()
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver.traces, server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(receiver.metrics, server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
    else:
        app = web.Application()
        app.router.add_post("/v1/traces", receiver.traces.post)
        app.router.add_post("/v1/metrics", receiver.metrics.post)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        port = runner.addresses[0][1]
    receiver.url = f"http://127.0.0.1:{port}"
    try:
        yield receiver
    finally:
        await (server.stop(None) if protocol == "grpc" else runner.cleanup())
