"""A conversation, as the messages that one template renders whole.

A conversation that the template takes as it is stays as it is, so its prompt is the one that
transformers gives. Otherwise the least is changed that keeps every text, call and result in the
prompt. Everything that a caller wrote is escaped.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import msgspec

from proxy.core.errors import InvalidRequest
from proxy.core.items import Call, Item, Result, Text, Turn, turns
from proxy.core.request import Json
from proxy.formats import Formats
from proxy.formats.syntax.base import dump
from proxy.model.escape import Escaper, new_mark
from proxy.model.template.images import Placeholder, marked
from proxy.model.template.probe import say, tool_call
from proxy.model.template.quirks import THOUGHT_PART, Quirks, with_thought
from proxy.model.template.tools import write_calls

# What a template cannot take is replaced by a numbered mark, and put back after rendering.
_RAW, _BEFORE = new_mark(), new_mark()
_RAW_MARK = re.compile(rf'\{{\s*"arguments":\s*"{_RAW}(\d{{9}})"\s*\}}|{_RAW}(\d{{9}})')
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_MOST_BRACKETS = 50_000
"""Decoding and writing more lists and objects would hold the GIL for too long."""
NO_PLACE = "this model is served as text only, since its chat template has no place for images"


class Conversation:
    """The messages of one request. Pass what they render to through `restore`."""

    def __init__(
        self,
        quirks: Quirks,
        formats: Formats,
        escaper: Escaper,
        own: re.Pattern[str],
        placeholder: Callable[[], Placeholder | None],
    ) -> None:
        """`own` splits at the markers that an assistant's text may hold."""
        self._quirks = quirks
        self._formats = formats
        self._escaper = escaper
        self._own = own
        self._placeholder = placeholder
        self._images: Placeholder | None = None
        """Set once an image has been met."""
        self._held: list[str] = []
        self._calls: dict[str, Call] = {}
        """By the client's id, the latest call as the template got it."""
        self._count = 0

    def messages(self, items: Iterable[Item], preamble: str = "") -> list[Json]:
        """`preamble` is escaped text to add to the system message."""
        grouped, answered = _in_order(items)
        messages: list[Json] = []
        for index, (entry, results) in enumerate(grouped):
            if isinstance(entry, Text):
                role = "user" if entry.role == "user" else "system"
                messages.append(say(role, self._text(entry)))
                if entry.name:
                    messages[-1]["name"] = self._escaper.data(entry.name)
            elif isinstance(entry, Turn):
                messages += self._turn(entry, results, index < answered)
            else:
                messages.append(self._result(entry, self._quirks.stray_results))
        messages = self._take_turns(self._place_system(messages, preamble))
        if self._quirks.thought == THOUGHT_PART:
            for message in messages:
                if thought := message.pop(THOUGHT_PART, None):
                    message["content"] = with_thought(thought, message["content"])
        return [*map(self._images.as_parts, messages)] if self._images else messages

    def restore(self, text: str) -> str:
        if self._images:
            text = self._images.restore(text)
        if not self._held:
            return text
        first, *rest = text.split(_BEFORE)
        parts = [first]
        for part in rest:
            index = int(part[:9])
            before, start, lead = parts[-1].rpartition(self._quirks.call_start or " ")
            parts[-1] = before + self._held[index] + start + lead
            self._held[index] = ""  # a result may repeat the call's name, and with it the mark
            parts.append(part[9:])
        return _RAW_MARK.sub(lambda mark: self._held[int(mark[1] or mark[2])], "".join(parts))

    def own_text(self, text: str) -> str:
        """Escape an assistant's text, but for the markup that the model itself writes."""
        if len(parts := self._own.split(text)) == 1:
            return self._escaper.text(text)
        parts[::2] = map(self._escaper.text, parts[::2])
        return "".join(parts)

    def _text(self, item: Text | Result) -> str:
        if not item.media:
            return self._escaper.text(item.text)
        self._images = self._placeholder()
        if self._images is None:
            raise InvalidRequest(NO_PLACE, param="items", code="unsupported_content")
        return marked(item, self._escaper)

    def _turn(self, turn: Turn, results: list[Result], old: bool) -> Iterator[Json]:
        quirks = self._quirks
        text, thought = self.own_text(turn.text), turn.thought and self._escaper.text(turn.thought)
        calls = [*map(self._call, turn.calls)]
        if not calls or not quirks.calls:
            if calls:
                dumped = [replace(call, arguments=dump(arguments)) for call, arguments in calls]
                text = _join(text, write_calls(dumped, self._formats), separator="\n")
            yield self._assistant(text or quirks.silence, thought)
            yield from map(self._result, results)
            return

        written = [
            tool_call(call.id, call.name, args if quirks.calls == "object" else dump(args))
            for call, args in calls
        ]
        if text and not quirks.text_with_calls and quirks.call_start:
            written[0]["function"]["name"] = self._hold(_BEFORE, text) + calls[0][0].name
            text = ""
        elif text and not (quirks.text_with_old_calls if old else quirks.text_with_calls):
            yield self._assistant(text, "")
            text = ""
        elif text and thought and not quirks.thought_with_text:
            text, thought = _join(thought, text), ""
        opening = self._assistant(text, thought)
        if quirks.parallel:
            yield opening | {"tool_calls": written}
            yield from map(self._result, results)
            return
        waiting = list(reversed(results))
        for index, (call, one) in enumerate(zip(turn.calls, written, strict=True)):
            yield (say("assistant", "") if index else opening) | {"tool_calls": [one]}
            if waiting and waiting[-1].call_id == call.id:
                yield self._result(waiting.pop())
        yield from map(self._result, reversed(waiting))

    def _assistant(self, text: str, thought: str) -> Json:
        key = self._quirks.thought
        message = say("assistant", text)
        return message | {key: thought} if key and thought else message

    def _call(self, call: Call) -> tuple[Call, Json]:
        id = self._formats.history_id(call, self._count)
        if not self._quirks.long_ids and not _SHORT_ID.fullmatch(id):
            id = hashlib.sha256(ascii(id).encode()).hexdigest()[:9]
        self._count += 1
        escaped = Call(self._escaper.text(id), self._escaper.data(call.name), "")
        self._calls[call.id] = escaped
        try:
            arguments = self._escaper.data(_decoded(call.arguments))
        except (ValueError, RecursionError):
            arguments = call.arguments
        if not isinstance(arguments, dict | None):
            arguments = {"arguments": self._hold(_RAW, self._escaper.text(call.arguments))}
        return escaped, arguments or {}

    def _result(self, result: Result, native: bool = True) -> Json:
        text, call = self._text(result), self._calls.get(result.call_id)
        if not (native and self._quirks.results):
            return say("user", f"<tool_response>\n{text}\n</tool_response>")
        call = call or Call(self._escaper.text(result.call_id), "", "")
        message = say("tool", text, tool_call_id=call.id)
        return message | {"name": call.name} if self._quirks.result_needs_name else message

    def _hold(self, mark: str, text: str) -> str:
        self._held.append(text)
        return f"{mark}{len(self._held) - 1:09}"

    def _place_system(self, messages: list[Json], preamble: str) -> list[Json]:
        quirks = self._quirks
        count = 0
        while count < len(messages) and messages[count]["role"] == "system":
            count += 1
        head, body = messages[:count], messages[count:]
        if not quirks.late_system:
            body = [m | {"role": "user"} if m["role"] == "system" else m for m in body]
        if not quirks.without_user and all(message["role"] != "user" for message in body):
            body.insert(0, say("user", ""))
        ends_with_user = bool(body) and body[-1]["role"] == "user"
        kept = quirks.system and (ends_with_user or quirks.system_before_others)
        if kept and not preamble and (count < 2 or quirks.second_system):
            return head + body
        text = _join(*(message["content"] for message in head), preamble)
        if kept or not text:
            return [say("system", text), *body] if text else body
        if body and body[0]["role"] == "user":
            return [body[0] | {"content": _join(text, body[0]["content"])}, *body[1:]]
        return [say("user", text), *body]

    def _take_turns(self, messages: list[Json]) -> list[Json]:
        quirks = self._quirks
        if quirks.repeats and quirks.assistant_first and quirks.user_after_calls:
            return messages
        taken: list[Json] = []
        for message in messages:
            role, last = message["role"], taken[-1] if taken else say("system", "")
            speaks = role in ("user", "assistant")
            if speaks and role == last["role"] and not quirks.repeats and "tool_calls" not in last:
                taken[-1] = last | message | {"content": _join(last["content"], message["content"])}
                continue
            first = role == "assistant" and all(m["role"] == "system" for m in taken)
            after_calls = last["role"] == "tool" or "tool_calls" in last
            if first and not quirks.assistant_first:
                taken.append(say("user", ""))
            elif role == "user" and not quirks.user_after_calls and after_calls:
                taken.append(say("assistant", quirks.silence))
            taken.append(message)
        return taken


def _decoded(arguments: str) -> object:
    """Raises `ValueError` for what must stay text."""
    if arguments.count("[") + arguments.count("{") > _MOST_BRACKETS:
        raise ValueError
    return msgspec.json.decode(arguments.strip() or "{}")


def _in_order(items: Iterable[Item]) -> tuple[list[tuple[Text | Result | Turn, list[Result]]], int]:
    """Give each turn its results in the order of its calls, since most templates show no ids.
    Also gives the place of the last turn without calls, or -1."""
    entries: list[tuple[Text | Result | Turn, list[Result]]] = []
    waiting: dict[str, list[Result]] = {}
    answered = -1
    for entry in turns(items):
        if isinstance(entry, Result) and entry.call_id in waiting:
            waiting[entry.call_id].append(entry)
            continue
        results: list[Result] = []
        entries.append((entry, results))
        if isinstance(entry, Turn):
            answered = answered if entry.calls else len(entries) - 1
            for call in entry.calls:
                waiting[call.id] = results
    for entry, results in entries:
        if len(results) > 1 and isinstance(entry, Turn):
            places = {call.id: at for at, call in reversed([*enumerate(entry.calls)])}
            results.sort(key=lambda result: places[result.call_id])
    return entries, answered


def images_of(items: Iterable[Item]) -> Iterator[str]:
    """The URLs, in the order of the prompt."""
    for entry, results in _in_order(items)[0]:
        for item in results if isinstance(entry, Turn) else [entry]:
            for media in item.media:
                match media.part:
                    case {"type": "image_url", "image_url": {"url": str(url)}}:
                        yield url


def _join(*texts: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))
