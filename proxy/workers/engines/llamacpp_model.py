"""What llama.cpp tells of its model, so that the proxy needs no other files.

The vocabulary is read from the GGUF file where the proxy can see it. No route lists it, but the
odds of one generated token do: they can be asked for every id, and come with its bytes.
"""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import msgspec

from proxy.core.errors import InvalidRequest, WorkerFailed
from proxy.core.request import Json
from proxy.model.gguf.recover import RECOVERED, markers, recover
from proxy.model.sample import Sample, sample_text
from proxy.workers.adapter import Launch
from proxy.workers.engines.base import stated
from proxy.workers.transport.http import HttpTransport

_FALLBACK = "{{-'<|im_start|>'+message.role+''+message.content+'<|im_end|>'-}}"
"""Without its spaces, the line of the template that llama.cpp gives a model that has none."""
_FALLBACK_LENGTH = 300
_GAP = "\x1f"
_EVERY_ID = 1 << 20


class _Slot(msgspec.Struct):
    n_ctx: int = 0


class Props(msgspec.Struct):
    default_generation_settings: _Slot = msgspec.field(default_factory=_Slot)
    role: str = ""
    model_path: str = ""
    chat_template: str = ""
    chat_template_tool_use: str = ""
    bos_token: str = ""
    eos_token: str = ""
    modalities: dict[str, bool] = {}
    media_marker: str = "<__media__>"

    @property
    def template(self) -> str:
        text = self.chat_template
        return "" if len(text) < _FALLBACK_LENGTH and _FALLBACK in "".join(text.split()) else text

    @property
    def launch(self) -> Launch:
        # A flag replaces both of a file's templates, so where there are two, they are the file's.
        if self.chat_template_tool_use or not self.template:
            return Launch()
        jinja = "{" in self.template
        return Launch(template=self.template) if jinja else Launch(template_name=self.template)


class _Piece(msgspec.Struct):
    id: int
    bytes: list[int]


class _Odds(msgspec.Struct):
    top_logprobs: list[_Piece] = []


class _Event(msgspec.Struct):
    completion_probabilities: list[_Odds] = []


@dataclass(slots=True)
class RemoteModel:
    _transport: HttpTransport
    _naming: Json
    props: Props
    sample: Sample | None = None

    @classmethod
    async def ask(
        cls, transport: HttpTransport, name: str | None, props: Props | None = None
    ) -> "RemoteModel":
        """A router needs the `name`, and loads that model."""
        naming = {"model": name} if name else {}
        props = props or await stated(transport, Props, f"/props?{urlencode(naming)}")
        model = cls(transport, naming, props)
        text = sample_text(props.template + props.chat_template_tool_use + props.eos_token)
        with suppress(WorkerFailed, InvalidRequest):
            model.sample = Sample(text, tuple(await model._tokenize(text, framed=True)))
        return model

    async def write_header(self, folder: Path) -> bool:
        """False if there is no need, since the file is here, or no way to check the result."""
        props, sample = self.props, self.sample
        if not sample or await asyncio.to_thread(os.access, props.model_path, os.R_OK):
            return False
        if not (pieces := await self._pieces()):
            return False
        added = await self._spell([id for id, piece in enumerate(pieces) if not piece])
        maybe = await asyncio.to_thread(markers, pieces)
        found = await self._tokenize("\n".join(["a", *maybe.values()]), framed=False)
        added |= {id: maybe[id] for id in maybe.keys() & found}

        def write() -> None:
            named = {"bos": props.bos_token, "eos": props.eos_token}
            header = recover(pieces, added, named, sample) | {"general.name": props.model_path}
            if props.chat_template_tool_use:  # One template alone travels as `launch`.
                header["tokenizer.chat_template"] = props.template
                header["tokenizer.chat_template.tool_use"] = props.chat_template_tool_use
            (folder / RECOVERED).write_bytes(msgspec.json.encode(header))

        await asyncio.to_thread(write)
        return True

    async def _pieces(self) -> list[bytes]:
        """By id. Those of control tokens are empty."""
        # The grammar keeps the token from being part of a character, for which no odds are sent.
        body = {"prompt": "a", "n_predict": 1, "grammar": 'root ::= "a"', "n_probs": _EVERY_ID}
        events = await self._transport.stream(
            "/completion", {**body, "stream": True, **self._naming}, {}
        )
        try:
            return await asyncio.to_thread(_by_id, await events.read() or b"")
        finally:
            events.cancel()

    async def _spell(self, ids: list[int]) -> dict[int, str]:
        gap = (await self._tokenize(_GAP, framed=False))[-1]
        apart = [each for id in ids for each in (id, gap)]
        match await self._transport.post("/detokenize", {"tokens": apart, **self._naming}):
            case {"content": str(text)} if text.count(_GAP) == len(ids):
                return dict(zip(ids, text.split(_GAP), strict=False))
        raise WorkerFailed("The worker's /detokenize does not spell its control tokens.")

    async def _tokenize(self, text: str, framed: bool) -> list[int]:
        body = {"content": text, "add_special": framed, "parse_special": True, **self._naming}
        match await self._transport.post("/tokenize", body):
            case {"tokens": [_, *_] as ids} if all(type(id) is int and id >= 0 for id in ids):
                return list(ids)
        raise WorkerFailed("The worker's /tokenize gives no ids.")


def _by_id(event: bytes) -> list[bytes]:
    """Empty unless every id is there."""
    with suppress(ValueError, LookupError):
        listed = msgspec.json.decode(event, type=_Event).completion_probabilities[0].top_logprobs
        pieces = {piece.id: bytes(piece.bytes) for piece in listed}
        return [pieces[id] for id in range(len(pieces))]
    return []
