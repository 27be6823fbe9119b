"""`/v1/completions`: the prompt goes to the model as it is, and its output comes back unparsed."""

from proxy.api.body import convert, invalid, unused
from proxy.api.chunks import ChunkEncoder
from proxy.api.ids import with_ids
from proxy.api.logprobs import members, scored
from proxy.api.openai import error_body, harmless
from proxy.api.operation import Exchange, Incoming, Operation
from proxy.api.sampling import Alternatives, Length, SharedBody, TokenId
from proxy.app.gateway import Gateway
from proxy.core.aside import aside
from proxy.core.events import Event, Finish, Logprob, Logprobs, TextDelta
from proxy.core.request import Json, Request

_Prompt = str | tuple[int, ...]


class _Body(SharedBody, kw_only=True):
    prompt: str | list[str | TokenId | tuple[TokenId, ...]]
    max_tokens: Length = 16  # As OpenAI documents it for this route.
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""
    return_token_ids: bool = False


def operations(_: Gateway) -> list[Operation]:
    fields = {"raw": "prompt", "items": "prompt", "constraint": "structured_outputs"}
    return [Operation("POST", "/v1/completions", lambda x: aside(_create, x), error_body, fields)]


def _create(incoming: Incoming) -> Exchange:
    body = convert(incoming.body, _Body)
    prompts = _prompts(body)
    if body.suffix:
        raise invalid("suffix", "It is not supported; write the model's own markers in the prompt.")
    if body.best_of not in (None, body.n):
        raise invalid("best_of", "It is not supported; use n.")
    if body.echo and (body.logprobs is not None or not isinstance(prompts[0], str)):
        raise invalid("echo", "It works with a text prompt and without logprobs.")
    sampling = body.sampling(body.max_tokens, body.logprobs)
    constraint, extra = body.constraint(), unused(incoming.body, _Body)
    hints = harmless(extra)
    requests = [
        Request(
            incoming.id,
            body.model,
            raw=prompt,
            constraint=constraint,
            sampling=sampling,
            n=body.n,
            caller=incoming.caller,
            serving=body.serving(incoming),
            extra=extra,
            harmless=hints,
            tally=body.tally,
            token_ids=body.return_token_ids,
        )
        for prompt in prompts
    ]
    echoes = [str(prompt) if body.echo else "" for prompt in prompts]
    first = requests[0]
    encoder = ChunkEncoder(
        first, lambda i: with_ids(first, _Writer(echoes[i // body.n])), body.include_usage
    )
    return Exchange(requests, encoder, body.stream, copies=int(not body.stream))


def _prompts(body: _Body) -> list[_Prompt]:
    if isinstance(body.prompt, str):
        prompts: list[_Prompt] = [body.prompt]
    elif len({type(member) for member in body.prompt}) != 1:
        raise invalid("prompt", "Give a string, strings, token ids, or lists of token ids.")
    else:
        ids = tuple(member for member in body.prompt if isinstance(member, int))
        prompts = [ids] if ids else [p for p in body.prompt if not isinstance(p, int)]
    if not all(prompts):
        raise invalid("prompt", "It must not be empty.")
    if len(prompts) > 1024:
        raise invalid("prompt", "There are too many prompts (limits.n).")
    return prompts


class _Writer:
    def __init__(self, echo: str) -> None:
        self._echo = echo
        self._offset = 0

    def pieces(self, event: Event) -> list[Json]:
        piece: Json = {"text": self._echo, "logprobs": None, "finish_reason": None}
        if type(event) is TextDelta:
            piece["text"] += event.text
        elif type(event) is Logprobs:
            piece["logprobs"] = self._logprobs(event.tokens)
        elif type(event) is Finish:
            piece["finish_reason"] = event.reason
        else:
            return []
        self._echo = ""
        return [piece]

    def _logprobs(self, tokens: list[Logprob]) -> Json:
        chosen, offsets = [scored(token) for token in tokens], []
        for text, _ in chosen:
            offsets.append(self._offset)
            self._offset += len(text)
        return {
            "tokens": [text for text, _ in chosen],
            "token_logprobs": [logprob for _, logprob in chosen],
            "top_logprobs": members([dict(map(scored, (*x.top, x))) for x in tokens]),
            "text_offset": offsets,
        }

    def whole(self, choice: Json) -> Json:
        return choice
