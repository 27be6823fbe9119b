"""A Chat Completions body as a `Request`."""

from typing import Annotated, Literal

from msgspec import Meta

from proxy.api.body import convert, invalid, unused
from proxy.api.chat.history import Message, conversation
from proxy.api.chat.tools import ChoiceObject, Tools, tool_choice
from proxy.api.history import answerable
from proxy.api.openai import Budget, Effort, harmless, thinking
from proxy.api.operation import Incoming
from proxy.api.sampling import Alternatives, Count, SharedBody
from proxy.config.mcp import Activity
from proxy.core.request import Json, Mcp, Request, new_request

_BUDGET = "thinking_token_budget"


class ChatBody(SharedBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: tuple[Json, ...] = ()
    tool_choice: Literal["none", "auto", "required"] | ChoiceObject = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = None
    separate_reasoning: bool = True
    include_reasoning: bool = True
    return_token_ids: bool = False
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    mcp_activity: Activity | None = None


def decode(body: ChatBody, incoming: Incoming, tools: Tools, warnings: list[str]) -> Request:
    extra = unused(incoming.body, ChatBody)
    for old, new in ("functions", "tools"), ("function_call", "tool_choice"):
        if old in extra:
            raise invalid(old, f"This older field is not supported; use {new}.")
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "It needs logprobs to be true.")
    if body.continue_final_message and body.messages[-1].role != "assistant":
        raise invalid("continue_final_message", "The last message must be the assistant's.")
    if body.add_generation_prompt == body.continue_final_message:
        raise invalid("add_generation_prompt", "It must be the opposite of continue_final_message.")
    items = conversation(body.messages, warnings)
    if not body.continue_final_message and not (items := answerable(items, "messages", warnings)):
        raise invalid("messages", "There is nothing to answer.")
    separate = body.separate_reasoning or not body.include_reasoning
    if body.return_token_ids and not body.include_reasoning:
        warnings.append("token ids are not returned without the reasoning, which they would spell")
    # It stays among the extra fields too, since a chat upstream may know it.
    budget = convert(extra[_BUDGET], Budget, _BUDGET) if _BUDGET in extra else None
    return new_request(
        id=incoming.id,
        model=body.model,
        items=items,
        tools=tuple(tools.offered),
        tool_choice=tool_choice(body.tool_choice, body.parallel_tool_calls),
        constraint=body.constraint(),
        sampling=body.sampling(
            body.max_completion_tokens or body.max_tokens,
            body.top_logprobs if body.logprobs else None,
        ),
        n=body.n,
        thinking=thinking(body.reasoning_effort, budget, separate),
        prefill=body.continue_final_message,
        template_args=body.chat_template_kwargs,
        mcp=Mcp(tuple(tools.sources)) if tools.sources else Request.mcp,
        caller=incoming.caller,
        serving=body.serving(incoming),
        extra=extra,
        tally=body.tally,
        token_ids=body.return_token_ids and body.include_reasoning,
        harmless=harmless(extra) | {_BUDGET} if extra else Request.harmless,
    )
