"""What the three services in smg-grpc-proto share."""

import asyncio
import hashlib
import io
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from smg_grpc_proto.generated import common_pb2

from proxy.core.errors import WorkerFailed
from proxy.workers.adapter import Chunk, TokenLogprob
from proxy.workers.engines import fields
from proxy.workers.engines.endpoint import NoSuchRoute
from proxy.workers.engines.rpc import GrpcTransport

_MAX_TOKENIZER = 256 << 20


async def fetch_tokenizer(transport: GrpcTransport, service: str, folder: Path) -> bool:
    messages = transport.stream(f"{service}/GetTokenizer", b"", {})
    archive, digest = bytearray(), ""
    try:
        while (message := await messages.read()) is not None:
            piece = common_pb2.GetTokenizerChunk.FromString(message)
            archive += piece.data
            digest = piece.sha256
            if len(archive) > _MAX_TOKENIZER:
                raise WorkerFailed("The worker's tokenizer is too large.")
        await asyncio.to_thread(_unpack, archive, digest, folder)
    except NoSuchRoute:
        return False
    except (DecodeError, zipfile.BadZipFile, zlib.error):
        raise WorkerFailed("The worker's tokenizer arrived damaged.") from None
    finally:
        messages.cancel()
    return True


def _unpack(archive: bytearray, digest: str, folder: Path) -> None:
    if digest and hashlib.sha256(archive).hexdigest() != digest.lower():
        raise zipfile.BadZipFile
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        if sum(file.file_size for file in files.infolist()) > _MAX_TOKENIZER:
            raise WorkerFailed("The worker's tokenizer is too large.")
        # This drops `..` and leading slashes from names, and makes no links.
        files.extractall(folder)


def decoder(
    parse: Callable[[bytes], Any], logprobs: Callable[[Any], list[TokenLogprob]] | None
) -> Callable[[bytes], Chunk | None]:
    """Read `GenerateResponse` messages. `logprobs` reads a chunk's, if they were asked for."""

    def decode(data: bytes) -> Chunk | None:
        message = parse(data)
        chunk = message.chunk
        if ids := chunk.token_ids[:]:
            return Chunk(ids, None, logprobs(chunk) if logprobs else (), chunk.cached_tokens)
        if not message.HasField("complete"):
            return None
        # Its ids repeat the last chunk, or all of them, by engine.
        end = message.complete
        return Chunk(cached_tokens=end.cached_tokens, finish=fields.finish(end.finish_reason))

    return decode


def output_logprobs(chunk: Any) -> list[TokenLogprob]:
    message = chunk.output_logprobs
    tops = [list(zip(top.token_ids, top.values, strict=True)) for top in message.top_logprobs]
    chosen = zip(message.token_ids, message.token_logprobs, strict=True)
    return [
        TokenLogprob(token, logprob, tops[at] if at < len(tops) else ())
        for at, (token, logprob) in enumerate(chosen)
    ]
