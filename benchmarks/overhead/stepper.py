"""A gRPC worker that outruns any server in front of it, which one on grpcio does not.

Like an engine, it gives every running request a token at each step. Its messages are made once,
and are too few to fill a stream's window, so it frames them itself.
"""

import asyncio
import struct
from collections.abc import Iterator, Mapping
from typing import Any, cast

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from benchmarks.overhead.work import PACED, SCRIPTS

_HEADERS = [(":status", "200"), ("content-type", "application/grpc")]
_UNIMPLEMENTED = "12"
_SERVICE = "/vllm.grpc.engine.VllmEngine/"
"""SMG finds out which engine it has by trying the service of each."""


def framed(message: Any) -> bytes:
    return struct.pack(">xI", message.ByteSize()) + message.SerializeToString()


def generation(ids: list[int]) -> list[bytes]:
    counts = {"prompt_tokens": 20, "completion_tokens": 1}
    end = {"output_ids": ids[-1:], "finish_reason": "stop", **counts}
    chunks = [pb.GenerateResponse(chunk={"token_ids": [token], **counts}) for token in ids]
    return [*map(framed, chunks), framed(pb.GenerateResponse(complete=end))]


class _Patient(H2Connection):
    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[Any]]:
        """SMG says goodbye right after a request, and h2 would then refuse to answer it."""
        return [], []


class Stepper(asyncio.Protocol):
    def __init__(self, answers: Mapping[str, bytes], scripts: Mapping[int, list[bytes]]) -> None:
        """`answers` are those of the other methods, by name."""
        self._answers, self._scripts = answers, scripts
        self._h2 = _Patient(H2Configuration(client_side=False, header_encoding="utf-8"))
        self._arriving: dict[int, tuple[str, bytearray]] = {}
        self._running: dict[int, Iterator[bytes]] = {}
        self._out = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._h2.local_settings[SettingCodes.MAX_CONCURRENT_STREAMS] = 1 << 16
        self._h2.local_settings.acknowledge()
        self._h2.initiate_connection()
        self._step()

    def data_received(self, data: bytes) -> None:
        for event in self._h2.receive_data(data):
            match event:
                case events.RequestReceived(stream_id=stream, headers=headers):
                    self._arriving[stream] = str(dict(headers)[":path"]), bytearray()
                case events.DataReceived(stream_id=stream, data=part):
                    self._arriving[stream][1].extend(part)
                    self._h2.acknowledge_received_data(event.flow_controlled_length, stream)
                case events.StreamEnded(stream_id=stream):
                    self._answer(stream, *self._arriving.pop(stream))
                case events.StreamReset(stream_id=stream):
                    self._running.pop(stream, None)
        self._write()

    def _answer(self, stream: int, path: str, body: bytearray) -> None:
        self._h2.send_headers(stream, _HEADERS)
        self._out += self._h2.data_to_send()
        if (method := path.removeprefix(_SERVICE)) == "Generate":
            seed = pb.GenerateRequest.FromString(bytes(body[5:])).sampling_params.seed
            if SCRIPTS[seed].pace:
                self._running[stream] = iter(self._scripts[seed])
                return
            messages = self._scripts[seed]
        else:
            messages = [self._answers[method]] if method in self._answers else []
        for message in messages:
            self._send(stream, message)
        self._end(stream, "0" if messages else _UNIMPLEMENTED)

    def _step(self) -> None:
        if self._transport.is_closing():
            return
        loop = asyncio.get_running_loop()
        loop.call_later(PACED.pace - (loop.time() + 0.002) % PACED.pace + 0.002, self._step)
        for stream, messages in list(self._running.items()):
            if self._h2.outbound_flow_control_window < 100:
                break
            if message := next(messages, None):
                self._send(stream, message)
            else:
                del self._running[stream]
                self._end(stream, "0")
        self._write()

    def _send(self, stream: int, message: bytes) -> None:
        self._h2.outbound_flow_control_window -= len(message)
        self._out += struct.pack(">xHxxI", len(message), stream) + message

    def _end(self, stream: int, status: str) -> None:
        self._h2.send_headers(stream, [("grpc-status", status)], end_stream=True)

    def _write(self) -> None:
        self._transport.write(bytes(self._out) + self._h2.data_to_send())
        self._out.clear()
