"""A scripted vision model behind vLLM's gRPC service."""

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from proxy.testing import ScriptedWorker, write_model
from proxy.testing.model import TEMPLATE
from proxy.testing.script import Failure

PAD = "<|pad|>"
PLACE = f"<|see|>{PAD}"
IMAGE_TOKENS = 300
_CONTENT = (
    "{%- if message.content is string -%}{{- message.content -}}{%- else -%}"
    "{%- for part in message.content or [] -%}"
    f"{{{{- part.text if part.type == 'text' else '{PLACE}' -}}}}"
    "{%- endfor -%}{%- endif -%}"
)
_SERVICE = "vllm.grpc.engine.VllmEngine/"


def vision_model(folder, **options):
    """As most do, its template takes parts in a user's message, and not in a tool's result."""
    template = TEMPLATE.replace("{{- message.content or '' -}}", _CONTENT)
    return write_model(folder, template=template, special=("<|see|>", PAD), **options)


class SeeingWorker(ScriptedWorker):
    """It records the expanded prompt. `images` has each request's, refused or not."""

    processor, most = "inprocess", 999

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.images, self.unreadable = [], set()

    def handlers(self):
        plain = super().handlers()

        async def model_info(*arguments):
            info = await plain[f"{_SERVICE}GetModelInfo"](*arguments)
            info.supports_vision = True
            return info

        async def server_info(*arguments):
            info = await plain[f"{_SERVICE}GetServerInfo"](*arguments)
            info.mm_processor, info.mm_item_limits = self.processor, f"image={self.most}"
            return info

        async def generate(data, context):
            await plain[f"{_SERVICE}Generate"](self._expanded(data), context)

        own = {"GetModelInfo": model_info, "GetServerInfo": server_info, "Generate": generate}
        return plain | {_SERVICE + name: handler for name, handler in own.items()}

    def _expanded(self, data):
        request, (pad,) = pb.GenerateRequest.FromString(data), self.encode(PAD)
        urls, ids = [each.url for each in request.media_refs.items], [*request.tokenized.input_ids]
        self.images.append(urls)
        if urls:
            assert self.processor and len(urls) == ids.count(pad) <= self.most
            if self.unreadable.intersection(urls):
                raise Failure(400, "Failed to load image: cannot identify image file")
            ids = [each for id in ids for each in [id] * (IMAGE_TOKENS if id == pad else 1)]
        if len(ids) >= self.context_length:
            words = f"The prompt (length {len(ids)}) is longer than the maximum model length"
            raise Failure(400, f"{words} of {self.context_length}.")
        request.tokenized.input_ids[:] = ids
        return request.SerializeToString()

    @property
    def prompt(self):
        """The last one, as the proxy sent it."""
        return self.requests[-1].text.replace(PAD * IMAGE_TOKENS, PAD)
