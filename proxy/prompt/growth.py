"""Prompts only grow: a history that holds a known reply gets that reply's exact tokens, and then
what is new. Anything else is a miss, which costs a fresh render and is counted under its cause."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import Struct, structs

from proxy.core.errors import InvalidRequest
from proxy.core.events import Finish
from proxy.core.items import Item, Result, Text, Thought, Turn, has_media, is_assistants
from proxy.core.request import Prompt, Request, amended
from proxy.model.model import Model
from proxy.model.template.kept import drops_thoughts
from proxy.model.template.messages import images_of
from proxy.prompt.encoder import Segment, prompt_of
from proxy.prompt.extend import extension
from proxy.prompt.frame import Frame, Miss
from proxy.prompt.ids import TokenIds
from proxy.prompt.images import has_places
from proxy.prompt.replies import Link, Recalled, Replies, as_turn, owner


class Grown(Struct):
    prompt: Prompt
    recalled: Recalled
    link: Link
    reused: int = 0
    """The tokens that a worker has seen or written."""
    miss: Miss | None = None


class Growth:
    def __init__(
        self,
        model: Model,
        max_bytes: int,
        finished: Callable[[Request], Request],
        fresh: Callable[[Request], tuple[Prompt, list[Segment]]],
        encode: Callable[[str], TokenIds],
    ) -> None:
        """`finished` adds what goes at a prompt's end, and `fresh` renders a whole one."""
        self._model, self._finished, self._fresh, self._encode = model, finished, fresh, encode
        self._replies = Replies(max_bytes)
        self.recall = self._replies.recall

    def grow(self, request: Request, recalled: Recalled) -> Grown:
        if recalled.restored:
            request = amended(request, items=tuple(recalled.items))
        finished = self._finished(request)
        dated = self._model.template.choose(request.tools).dated
        frame = Frame.of(request, dated, shows_schema=finished is not request)
        stranger = recalled.stranger
        miss = self._unknown(request, as_turn(stranger), recalled, frame) if stranger else None
        if chain := self._replies.chain(recalled.link):
            grown = self._extend(request, finished, recalled, frame, chain)
            if isinstance(grown, Grown) and self._add_images(grown, request):
                grown.miss = miss
                return grown
            miss = "template" if isinstance(grown, Grown) else grown
        elif recalled.link is not None:
            miss = miss or "unknown_reply"
        prompt, segments = self._fresh(finished)
        grown = Grown(prompt, recalled, Link(None, segments, frame), miss=miss)
        if not self._add_images(grown, request):
            message = "the model's chat template does not write every image"
            raise InvalidRequest(message, param="items", code="unsupported_content")
        return grown

    def _add_images(self, grown: Grown, request: Request) -> bool:
        """False if they do not fit the prompt's placeholders."""
        if not has_media(request.items):
            return True
        grown.prompt = replace(grown.prompt, images=tuple(images_of(request.items)))
        placeholder = self._model.template.choose(request.tools).placeholder()
        return placeholder is not None and has_places(self._model, placeholder, grown.prompt)

    def remember(self, grown: Grown, finish: Finish) -> None:
        """Keep a reply, unless its tokens would not do as a turn of a history."""
        if not (round := finish.generation) or finish.reason not in ("stop", "tool_calls"):
            return
        request, reply = round.request, round.reply
        edited = request.prompt is not grown.prompt
        # Bare JSON in the place of its own calls would teach the model to write more of that.
        foreign = request.grammar is not None and request.grammar.tool_format is not None
        sampling, last = request.sampling, round.ids[-1] if round.ids else None
        stopped = last in sampling.stop_token_ids and last not in self._model.eos_ids
        cut = sampling.ignore_eos or stopped
        useless = edited or foreign or cut or request.round.aside
        if reply and (reply.text.strip() or reply.calls) and not useless:
            self._replies.remember(owner(request), grown.recalled, grown.link, round.ids, reply)

    def _unknown(self, request: Request, reply: Turn, recalled: Recalled, frame: Frame) -> Miss:
        """Why the history's last reply is not known."""
        if earlier := self._replies.frame_of(owner(request), reply):
            return frame.differs(earlier, request) or "edited_item"
        return "edited_item" if recalled.answered else "unknown_reply"

    def _extend(
        self,
        request: Request,
        finished: Request,
        recalled: Recalled,
        frame: Frame,
        chain: list[Link],
    ) -> Grown | Miss:
        last, end = chain[-1], recalled.span[1]
        if miss := frame.differs(last.frame, request):
            return miss
        if request.round.index and not request.round.previous:
            return "edited_item"  # That is how a plugin asks for a fresh render.
        same_turn = all(isinstance(x, Result) or is_assistants(x) for x in request.items[end:])
        if same_turn and frame.schema != last.frame.schema:
            return "schema"
        request = request if same_turn else finished  # The turn's schema is shown already.
        model = self._model
        keeps = same_turn or request.thinking.keep or request.round.aside
        at_risk = not keeps and self._has_thought(request.items[:end])
        if at_risk and drops_thoughts(model.template.choose(request.tools), request, end):
            return "dropped_thoughts"
        more = extension(model, request, recalled.span, last.output, bool(last.frame.tools))
        if more is None:
            return "template"
        ids = TokenIds.join([TokenIds.of(more.output), self._encode(more.rest)])
        added = Segment(model.tokenizer.decode(more.output) + more.rest, ids)
        link = Link(last.serial, [added], structs.replace(frame, tools=last.frame.tools))
        prompt = prompt_of([x for each in (*chain, link) for x in each.added], more.opening)
        return Grown(prompt, recalled, link, len(prompt.ids) - len(ids) + len(more.output))

    def _has_thought(self, items: Sequence[Item]) -> bool:
        """Since the user last spoke. It is in the text if the client asked for it there."""
        closers = reasoning.closers if (reasoning := self._model.formats.reasoning) else ()
        for item in reversed(items):
            if isinstance(item, Thought) and item.text.strip():
                return True
            if isinstance(item, Text) and item.role == "user":
                return False
            if isinstance(item, Text) and any(closer in item.text for closer in closers):
                return True
        return False
