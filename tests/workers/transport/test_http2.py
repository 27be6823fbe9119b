"""What HTTP/2 asks of a reader, against grpcio's server and against frames that it never sends."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import hpack
import pytest
from hyperframe import frame

from proxy.config.connection import ConnectionSettings
from proxy.core.errors import Unavailable, WorkerFailed
from proxy.workers.transport.endpoint import Endpoint
from proxy.workers.transport.rpc import GrpcTransport

both = pytest.mark.parametrize("reader", ["grpcio", "lean"])


@asynccontextmanager
async def transport_to(port, reader):
    endpoint = Endpoint(f"grpc://127.0.0.1:{port}", ConnectionSettings(reader=reader))
    transport = GrpcTransport(endpoint)
    try:
        yield lambda request=b"", **headers: transport.stream("/Test/Run", request, headers)
    finally:
        await transport.aclose()


@asynccontextmanager
async def serving(reader, handler, **options):
    options = {"max_receive_message_length": -1, "max_metadata_size": 1 << 20} | options
    server = grpc.aio.server(options=[(f"grpc.{key}", value) for key, value in options.items()])
    method = {"Run": grpc.unary_stream_rpc_method_handler(handler)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", method)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with transport_to(port, reader) as call:
            yield call
    finally:
        await server.stop(None)


async def answers(call):
    found = []
    while (message := await call.read()) is not None:
        found.append(message)
    return found


@both
async def test_large_messages_and_headers_cross_both_windows(reader):
    async def echo(request, context):
        yield request
        yield b""
        yield dict(context.invocation_metadata())["tracestate"].encode()

    requests = [bytes([n]) * (n * 1_500_000 + 1) for n in range(4)]
    async with serving(reader, echo) as call:
        found = await asyncio.gather(*(answers(call(r, tracestate="t" * 40_000)) for r in requests))
    assert found == [[request, b"", b"t" * 40_000] for request in requests]


@both
async def test_an_unread_stream_holds_back_its_worker_and_no_other(reader):
    written = {}

    async def flood(request, _):
        for written[request] in range(1, 3001):
            yield b"x" * 10_000

    async with serving(reader, flood) as call:
        stalled = call(b"stalled")
        await stalled.read()
        assert len(await answers(call(b"read"))) == 3000
        assert written[b"stalled"] < (20 if reader == "lean" else 3000)
        assert len(await answers(stalled)) == 2999


@both
async def test_a_resting_reader_does_not_hold_back_its_worker(reader):
    async def flood(*_):
        for _ in range(300):
            yield b"x" * 1000

    async with serving(reader, flood) as start:
        call, count = start(), 0
        while await call.read():
            count += 1
            if not call.waiting:
                await call.rest(3600)
    assert count == 300


@both
async def test_calls_wait_for_the_servers_limit_on_streams(reader):
    active = set()

    async def count(request, _):
        active.add(request)
        await asyncio.sleep(0.01)
        yield b"%d" % len(active)
        active.remove(request)

    async with serving(reader, count, max_concurrent_streams=2) as call:
        calls = [call(b"%d" % n) for n in range(40)]
        calls.pop().cancel()
        assert {each for [each] in await asyncio.gather(*map(answers, calls))} <= {b"1", b"2"}


@both
async def test_more_clients_than_the_server_has_streams_are_all_served(reader):
    async def lingering(request, _):
        yield request
        await asyncio.sleep(60)

    async def client(name):
        for _ in range(4):
            stream = call(name)
            assert await stream.read() == name
            stream.cancel()  # The server clears it a moment later, and refuses others till then.

    async with serving(reader, lingering, max_concurrent_streams=20) as call:
        await asyncio.gather(*(client(b"%d" % n) for n in range(30)))


@both
async def test_a_new_call_is_heard_while_the_others_rest(reader):
    async def drip(request, _):
        for _ in range(3 if request else 9000):
            yield b"x"
            await asyncio.sleep(0.002)

    async def rest(stream):
        while not done:
            await stream.rest(0.02)
            await asyncio.sleep(0)

    done = False
    async with serving(reader, drip) as call, asyncio.timeout(60):
        resting = [call() for _ in range(12)]
        await asyncio.gather(*(each.read() for each in resting))
        rests = [asyncio.create_task(rest(each)) for each in resting]
        for _ in range(5):
            await asyncio.sleep(0.05)
            assert await answers(call(b"short")) == [b"x"] * 3
        done = True
        await asyncio.gather(*rests)
        assert all(len(each.waiting) > 1 for each in resting)
        for each in resting:
            each.cancel()


@both
async def test_goaway_spares_open_streams_and_moves_new_ones(reader):
    peers, release = set(), asyncio.Event()

    async def hold(request, context):
        peers.add(context.peer())
        yield b"first"
        if request:
            await release.wait()
            yield b"last"

    async with serving(reader, hold, max_connection_age_ms=200) as call:
        held = call(b"hold")
        await held.read()
        while len(peers) < 3:
            assert await answers(call()) == [b"first"]
            await asyncio.sleep(0.02)
        release.set()
        assert await answers(held) == [b"last"]


def message(text):
    return b"\0" + len(text).to_bytes(4, "big") + text


def headers(stream, pairs, *flags, **options):
    block = hpack.Encoder().encode(hpack.NeverIndexedHeaderTuple(*pair) for pair in pairs.items())
    return frame.HeadersFrame(stream, block, flags=["END_HEADERS", *flags], **options)


def answer(stream, *middle):
    head = headers(stream, {":status": "200", "content-type": "application/grpc"})
    return [head, *middle, headers(stream, {"grpc-status": "0"}, "END_STREAM")]


@asynccontextmanager
async def framing(reader, respond):
    """A server that answers each frame with those that `respond` gives, a byte at a time."""

    sinks = []

    async def serve(source, sink):
        sinks.append(sink)
        sink.write(frame.SettingsFrame().serialize())
        try:
            await source.readexactly(24)
            while True:
                got, size = frame.Frame.parse_frame_header(memoryview(await source.readexactly(9)))
                got.parse_body(memoryview(await source.readexactly(size)))
                if isinstance(got, frame.SettingsFrame) and "ACK" not in got.flags:
                    sink.write(frame.SettingsFrame(flags=["ACK"]).serialize())
                for byte in b"".join(each.serialize() for each in respond(got) or ()):
                    if not sink.is_closing():
                        sink.write(bytes([byte]))
                        await asyncio.sleep(0)
        except (asyncio.IncompleteReadError, ConnectionError):
            sink.close()

    async with (
        await asyncio.start_server(serve, "127.0.0.1", 0) as server,
        transport_to(server.sockets[0].getsockname()[1], reader) as call,
    ):
        try:
            yield call
        finally:
            for sink in sinks:  # From Python 3.12 on, a server waits for its connections to close.
                sink.close()


def ends_request(got):
    return isinstance(got, frame.DataFrame) and "END_STREAM" in got.flags


@both
async def test_a_ping_is_answered_and_frames_may_be_cut_anywhere(reader):
    def respond(got):
        if ends_request(got):
            return [frame.PingFrame(opaque_data=b"12345678")]
        if isinstance(got, frame.PingFrame) and got.opaque_data == b"12345678":
            data = message(b"one") + message(b"two")
            pieces = frame.DataFrame(1, data[:3]), frame.DataFrame(1, data[3:])
            return answer(1, *pieces)
        return None

    async with framing(reader, respond) as call:
        assert await answers(call()) == [b"one", b"two"]


@pytest.mark.parametrize(
    "ending",
    [
        [frame.RstStreamFrame(1, error_code=2)],
        [frame.RstStreamFrame(1, error_code=0)],
        [SimpleNamespace(serialize=lambda: bytes.fromhex("000001 03 00 00000001 02"))],
        [frame.DataFrame(1, b"", flags=["END_STREAM"])],
        [headers(1, {"grpc-status": "13", "grpc-message": "out%20of%20memory"}, "END_STREAM")],
    ],
    ids=["reset", "quiet reset", "short reset", "no trailers", "status"],
)
@both
async def test_a_stream_that_ends_badly_is_an_error(reader, ending):
    def respond(got):
        return [*answer(1, frame.DataFrame(1, message(b"one")))[:2], *ending] * ends_request(got)

    async with framing(reader, respond) as call:
        with pytest.raises((Unavailable, WorkerFailed)) as failure:
            await answers(call())
    assert "%20" not in failure.value.message


async def test_a_server_may_allow_no_header_table():
    decoder, paths = hpack.Decoder(), []
    decoder.max_allowed_table_size = 0

    def respond(got):
        if isinstance(got, frame.HeadersFrame):
            paths.append(dict(decoder.decode(got.data))[":path"])
        return answer(1) * ends_request(got)

    async with framing("lean", respond) as call, asyncio.timeout(30):
        assert await answers(call()) == []
    assert paths == ["/Test/Run"]


@both
async def test_a_load_balancers_own_error_page(reader):
    def respond(got):
        return [headers(1, {":status": "503"}, "END_STREAM")] * ends_request(got)

    async with framing(reader, respond) as call:
        with pytest.raises(Unavailable):
            await answers(call())


@pytest.mark.parametrize("refusal", ["reset", "goaway"])
@both
async def test_a_call_that_was_not_processed_is_sent_again_but_not_for_ever(reader, refusal):
    ours = reader == "lean" or refusal == "reset"  # After a GOAWAY, grpcio resends by itself.
    verdicts = [*[False] * (3 if ours else 1), True]

    def respond(got):
        if not ends_request(got):
            return None
        stream = got.stream_id
        if verdicts and verdicts.pop(0):
            # grpcio reads no padding.
            padding = {"flags": ["PADDED"], "pad_length": 9} if reader == "lean" else {}
            return answer(stream, frame.DataFrame(stream, got.data, **padding))
        if refusal == "reset":
            return [frame.RstStreamFrame(stream, error_code=7)]
        return [frame.GoAwayFrame(last_stream_id=max(stream - 2, 0))]

    async with framing(reader, respond) as call:
        assert await answers(call(b"again")) == [b"again"]
        words = "turned the call away" if ours else None
        with pytest.raises(Unavailable, match=words):
            await answers(call())
    assert verdicts == []
