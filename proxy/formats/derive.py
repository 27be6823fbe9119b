"""Makes a definition from what a chat template writes, for a family that none describes.

The template is given calls and a thought whose every part is a word found nowhere else. What stands
between those words is the markup. The result is a guess, which is used only if it reads back.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from proxy.core.items import Call
from proxy.formats.definition import Envelope, ReasoningFormat, ToolFormat, Wrapper
from proxy.formats.probes import PROBE_ANSWER, PROBE_CALL, PROBE_THOUGHT, PROBE_VALUE
from proxy.formats.syntax import GemmaSyntax, JsonSyntax, ParameterSyntax, PythonSyntax, Syntax

NAME = "derived"
_TAG = re.compile(r"<[^<>\s{}]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{_TAG.pattern}|\{{\w+\}}|\w+|.", re.DOTALL)
"""What is compared as a whole: a tag, a slot, a word, or else a character."""
_LITERALS: dict[str, Callable[[re.Match[str]], Syntax]] = {
    rf'\{{\s*"zkey"\s*:\s*"{PROBE_VALUE}"\s*\}}': lambda _: JsonSyntax(),
    rf"\{{'zkey': '{PROBE_VALUE}'\}}": lambda _: PythonSyntax(keywords=False),
    rf"""\(zkey=["']?{PROBE_VALUE}["']?\)""": lambda _: PythonSyntax(),
    rf"\{{zkey:(\S+?){PROBE_VALUE}\1\}}": lambda found: GemmaSyntax(found[1]),
}
_ENVELOPE = re.compile(r'\{\s*(?:"(\w+)":\s*"\{index\}",\s*)?"(\w+)":\s*"\{name\}",\s*"(\w+)":\s*$')
_NUMBER = re.compile(r"\b[012]\b")
_TWO_KEYS = replace(PROBE_CALL, arguments=json.dumps({"zkey": PROBE_VALUE, "zmore": "Zmore"}))
_SECOND = replace(PROBE_CALL, id="b2C3d4E5f")


def derive_tool(
    output: str, called: Callable[..., Sequence[str]], plain: str, ends: Collection[str]
) -> ToolFormat | None:
    """`output` is the probe call as the model writes it, and `plain` a turn that only answers.

    `ends` are the tokens that end a turn.
    """
    syntax, arguments = _syntax(output, called)
    if not (syntax and arguments in output):
        return None
    first, _, after = output.partition(arguments)
    before = _slotted(first := _own(first, plain.partition(PROBE_ANSWER)[0]))
    for end in ends:
        after = after.partition(end)[0]
    pairs = (x.split(arguments) for x in called(PROBE_CALL, _SECOND))
    between = next((_slotted(x[1]) for x in pairs if len(x) == 3), None)
    head, tail, separator = before, _slotted(after), "\n"
    # What two calls repeat belongs to each, and the rest goes around them all.
    if between is not None:
        head = _shared_end(before, between).lstrip("\n")
        tail = _shared_start(tail, between.removesuffix(head)).rstrip()
        separator = between.removesuffix(head).removeprefix(tail)
    opening = before.removesuffix(head).lstrip()
    closing = _slotted(after).removeprefix(tail).rstrip()
    listed = opening.rstrip().endswith("[") and closing.lstrip().startswith("]")
    if listed:
        opening, closing = opening.rstrip()[:-1], closing.lstrip()[1:]
    if "{name}" not in head or "{" in opening:
        return None
    if opening or listed or _TAG.match(head.lstrip()):
        head = head.lstrip()
    number = _NUMBER.search(first)
    form = ToolFormat(
        name=NAME,
        syntax=syntax,
        section=(opening, closing if opening else ""),  # Alone, a closer is the turn's.
        listed=listed,
        head=head.lstrip("\n"),
        tail=tail.rstrip(),
        separator=separator,
        first_index=int(number[0]) if number else 0,
    )
    return _with_structure(form)


def _own(text: str, lead: str) -> str:
    """`text` without the end of what comes before any answer too, such as an empty thought."""
    atoms = _visible(text)
    words, others = [atom[0] for atom in atoms], [atom[0] for atom in _visible(lead)]
    shared = (n for n in range(len(words), 0, -1) if words[:n] == others[-n:])
    return text[atoms[count - 1].end() :] if (count := next(shared, 0)) else text


def _syntax(output: str, called: Callable[[Call], Sequence[str]]) -> tuple[Syntax | None, str]:
    """The syntax of the arguments, and their text in `output`."""
    for regex, syntax in _LITERALS.items():
        if found := re.search(regex, output):
            return syntax(found), found[0]
    two = re.compile(rf"(.*)zkey(.+?){PROBE_VALUE}(.+?)zmore\2Zmore", re.DOTALL)
    if not (found := next(filter(None, map(two.match, called(_TWO_KEYS))), None)):
        return None, ""
    lead, middle, between = found.groups()
    start = _shared_end(lead, between).lstrip()
    # The tags of a call and of a parameter may both end in the same bracket.
    start = start[start.index("<") :] if "<" in start else start
    close = between.removesuffix(start)
    typed = '"true"' in middle
    opener = start + "{key}" + middle.replace('"true"', '"{type}"')
    after = close[len(close.rstrip()) :]
    tags = ParameterSyntax(opener, close.rstrip(), after, ("true", "false") if typed else None)
    written = tags.write(json.loads(PROBE_CALL.arguments))
    return tags if tags.close else None, written if written in output else written.rstrip()


def _with_structure(form: ToolFormat) -> ToolFormat:
    """Tell the envelope and the block from the rest, since reading forgives more in those."""
    if isinstance(form.syntax, JsonSyntax) and (keys := _ENVELOPE.search(form.head)):
        envelope = Envelope(keys[2], keys[3], keys[1])
        tail = form.tail.partition("}")[2] if "{id}" not in form.tail else form.tail.split("}")[-1]
        form = replace(form, envelope=envelope, head=form.head[: keys.start()], tail=tail)
    opener = re.match(rf"(?:{_TAG.pattern})\s*", form.head)
    closer = re.search(rf"\s*(?:{_TAG.pattern})$", form.tail)
    if opener and closer:
        head, tail = form.head[opener.end() :], form.tail[: closer.start()]
        form = replace(form, block=(opener[0], closer[0]), head=head, tail=tail)
    start = form.section[0] + form.block[0] + form.head
    return replace(form, marked=bool(re.match(r"\s*[^{\s]", start)))


def derive_reasoning(
    header: str, thinking: str, plain: str, ends: Collection[str]
) -> ReasoningFormat | None:
    """Each text follows the user's: the start of a turn, a turn with a thought, and one without."""
    found = re.match(f"(.*){PROBE_THOUGHT}(.*?){PROBE_ANSWER}(.*)", thinking, re.DOTALL)
    if not found or PROBE_ANSWER not in plain:
        return None
    before, between, after = found.groups()
    unthought = plain.partition(PROBE_ANSWER)[0]
    opener = max(past(before, unthought), past(before, header), key=len)
    # Otherwise only the prompt has it, or else all three have.
    opener = opener or past(header, unthought) or "".join(_TAG.findall(before)[-1:])
    answer = max(past(unthought, before), past(unthought, header), key=len)
    closer, wrapper = between.strip(), None
    if answer and closer.endswith(answer.strip()) and closer != answer.strip():
        closer = closer.removesuffix(answer.strip()).strip()
        # Where a thought is a message of its own, the start of a turn comes again after it.
        first = _TAG.match(closer)
        again = closer[first.end() :].strip() if first else ""
        closer = closer.removesuffix(again)
        last = _TAG.findall(after)
        closed = last and (again or (last[1:] and last[0] not in ends))
        wrapper = Wrapper(answer, last[0] if closed else "", again)
    if not (opener.strip() and closer.strip()):
        return None
    return ReasoningFormat(name=NAME, open=opener, close=closer.strip(), wrapper=wrapper)


def past(text: str, other: str) -> str:
    """What is left of `text` from where it first differs from `other` in more than whitespace."""
    others = (atom[0] for atom in _visible(other))
    return next((text[x.start() :] for x in _visible(text) if x[0] != next(others, None)), "")


def _visible(text: str) -> list[re.Match[str]]:
    return [atom for atom in _ATOM.finditer(text) if not atom[0].isspace()]


def _slotted(text: str) -> str:
    text = re.sub(f"{PROBE_CALL.id}|{_SECOND.id}", "{id}", text.replace(PROBE_CALL.name, "{name}"))
    return _NUMBER.sub("{index}", text)


def _shared_start(one: str, other: str) -> str:
    return "".join(_shared(_ATOM.findall(one), _ATOM.findall(other)))


def _shared_end(one: str, other: str) -> str:
    return "".join(_shared(_ATOM.findall(one)[::-1], _ATOM.findall(other)[::-1])[::-1])


def _shared(atoms: list[str], others: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(atoms, others, strict=False))
    return [atom for atom, _ in pairs]
