"""What the three services in smg-grpc-proto share."""

import asyncio
import hashlib
import io
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from google.protobuf.message import DecodeError
from smg_grpc_proto.generated import common_pb2

from proxy.core.errors import InvalidRequest, WorkerFailed
from proxy.workers.adapter import Chunk, Job, TokenLogprob, WorkerInfo
from proxy.workers.engines import fields
from proxy.workers.engines.base import DecodedChunks, GrpcEngine, Judge, Rejudged, counting
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.protobuf import ids_field

_MAX_TOKENIZER = 256 << 20
_LEFT_OUT = ("tekken.json", "additional_chat_templates/*.jinja")
"""The files of a model that the servicers do not send."""


class SmgEngine(GrpcEngine):
    pb: ClassVar[Any]
    """The service's generated module."""
    _folder = ""
    """Where the worker has its tokenizer."""

    async def fetch_tokenizer(self, folder: Path) -> bool:
        messages = self._transport.stream(f"/{self.service}/GetTokenizer", b"", {})
        archive, digest = bytearray(), ""
        try:
            while (message := await messages.read()) is not None:
                piece = common_pb2.GetTokenizerChunk.FromString(message)
                archive += piece.data
                digest = piece.sha256
                if len(archive) > _MAX_TOKENIZER:
                    raise WorkerFailed("The worker's tokenizer is too large.")
            await asyncio.to_thread(_unpack, archive, digest, folder)
            await asyncio.to_thread(_complete, folder, Path(self._folder))
        except (WorkerFailed, InvalidRequest):
            if archive:
                raise
            # vLLM fails the call for good when it was started with a hub id, not a folder.
            return False
        except (DecodeError, zipfile.BadZipFile, zlib.error):
            raise WorkerFailed("The worker's tokenizer arrived damaged.") from None
        finally:
            messages.cancel()
        return True

    async def _model(self) -> Any:
        return await self._stated(self.pb.GetModelInfoResponse, "GetModelInfo")

    def _info(self, protocol: str, model: Any) -> WorkerInfo:
        """What vLLM's and SGLang's answers to `GetModelInfo` have in common."""
        self._folder = model.tokenizer_path or model.model_path
        return WorkerInfo(
            protocol,
            model=model.served_model_name or model.model_path or None,
            tokenizer=self._folder or None,
            context_length=model.max_context_length or None,
            vocab_size=model.vocab_size or None,
            eos_ids=tuple(model.eos_token_ids),
            sampling=fields.defaults(model.default_sampling_params_json),
            grammars=fields.ALL_GRAMMARS,
        )

    async def _health(self) -> Any:
        """The answer to `HealthCheck`, or None from a worker that has none and is up."""
        with suppress(NoSuchRoute):
            return await self._ask("HealthCheck", answer=self.pb.HealthCheckResponse)
        await self._ask("GetModelInfo")
        return None

    def _send(self, job: Job, request: Any, judge: Judge | None = None) -> DecodedChunks:
        """Send a `GenerateRequest` that lacks only the prompt."""
        parse, logprobs = self.pb.GenerateResponse.FromString, self._logprobs
        count = job.sampling.logprobs

        def decode(data: bytes) -> Chunk | None:
            message = parse(data)
            chunk = message.chunk
            if ids := chunk.token_ids[:]:
                odds = () if count is None else logprobs(chunk, count)
                return Chunk(ids, None, odds, chunk.cached_tokens)
            if not message.HasField("complete"):
                return None
            # Its ids repeat the last chunk or all of them, and its count differs by engine too.
            end = message.complete
            return Chunk(cached_tokens=end.cached_tokens, finish=fields.finish(end.finish_reason))

        body = request.SerializeToString() + ids_field(job.prompt.ids, 2, 2)
        # Merged chunks keep all their ids, but their lists of logprobs could fall out of step.
        joinable = self._chunk_start(job) if count is None else b""
        messages = self._transport.stream(f"/{self.service}/Generate", body, job.headers, joinable)
        read = counting(job, decode, lambda data: parse(data).chunk.prompt_tokens)
        return Rejudged(messages, read, judge) if judge else DecodedChunks(messages, read)

    def _chunk_start(self, job: Job) -> bytes:
        """The bytes that an answer starts with if it is a chunk, up to the chunk's length."""
        return bytes(self.pb.GenerateResponse(request_id=job.id, chunk={}).SerializeToString()[:-1])

    @staticmethod
    def _logprobs(chunk: Any, count: int) -> list[TokenLogprob]:
        odds = chunk.output_logprobs
        tops = (zip(top.token_ids, top.values, strict=True) for top in odds.top_logprobs)
        chosen = zip(odds.token_ids, odds.token_logprobs, strict=True)
        return [fields.logprob(token, value, next(tops, ()), count) for token, value in chosen]


def _unpack(archive: bytearray, digest: str, folder: Path) -> None:
    if digest and hashlib.sha256(archive).hexdigest() != digest.lower():
        raise zipfile.BadZipFile
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        if sum(file.file_size for file in files.infolist()) > _MAX_TOKENIZER:
            raise WorkerFailed("The worker's tokenizer is too large.")
        # This drops `..` and leading slashes from names, and makes no links.
        files.extractall(folder)


def _complete(folder: Path, original: Path) -> None:
    """Add what was left out, if the worker's own folder can be read here."""
    with suppress(OSError):
        for pattern in _LEFT_OUT if original.name else ():
            for path in original.glob(pattern):
                copy = folder / path.relative_to(original)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
