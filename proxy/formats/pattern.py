"""Markup templates, such as `<function={name}>`, compiled for matching on a stream.

A template is written as the model writes it, and matched more loosely: its whitespace is optional,
whitespace may come between two tags, and `'` may stand for `"`. Every slot has a longest match, so
the text held back for an undecided pattern is bounded.
"""

import re
from collections.abc import Iterator
from functools import cache

TAG = re.compile(r"<[^<>\s]+>")
_SPACE = r"\s{0,256}+"
_NAME = r"[\w$@][^\s<>\[\]{}()\"'`=,;|%s]{0,255}"
_SLOTS = {
    "name": _NAME % "",
    "key": r"[^\n<>]{1,256}?",
    "type": r"\w{1,32}",
    "id": r"[\w.:-]{1,64}",
    "index": r"[0-9]{1,9}",
    # The rest are for reading only.
    "word": r"[\w-]{1,32}",
    "text": r"[^\n\"']{0,256}",
    "hint": r"[^\n<>]{1,64}",
    "any": r"[^\n{]{0,96}?",
    "newline": r"\n",
    "return": r"\r",
    "breaks": r"\n\n{0,7}+",
    "untagged": "(?=[^<])",
    "noise": r"(?:(?!%s)[^\n`={]){0,64}?",
    "end": _SPACE + r"\Z",
}
_LOOSE = ("{name}", "{id}", "{index}")
"""Slots that may have whitespace between them and a tag."""
_SLOT = re.compile(r"\{(" + "|".join(_SLOTS) + r")\}")
_PART = re.compile(_SLOT.pattern + r"|\s+|.", re.DOTALL)


class Pattern:
    """Any one of some templates. With a single template, the match has a group for each slot."""

    __slots__ = ("match", "search", "undecided")

    def __init__(self, templates: list[str], spaced: bool) -> None:
        whole, begun = [], []
        for template in templates:
            parts = list(_parts(template))
            named = {slot: at for at, (slot, _) in enumerate(parts) if slot and len(templates) == 1}
            names = {at: slot for slot, at in named.items()}
            regexes = [regex for _, regex in parts]
            groups = (f"(?P<{names[at]}>{x})" if at in names else x for at, x in enumerate(regexes))
            whole.append("".join(groups))
            # More text cannot change a match that ends in a literal, but it can lengthen a slot.
            if first := regexes if parts[-1][0] not in (None, "newline") else regexes[:-1]:
                begun.append(first[0] + "".join(rf"(?:{x}|\Z)" for x in first[1:]) + r"\Z")
        space = _SPACE if spaced else ""
        self.match = re.compile(f"{space}(?:{_either(whole)})").match
        self.undecided = re.compile(space + "(?:" + _either(whole and [*begun, r"\Z"]) + ")").match
        """Matches if the text ends where more of it could change the result of `match`."""
        self.search = re.compile(_either([] if spaced else whole + begun)).search
        """Finds the next place where an `exact` pattern matches or is undecided."""


@cache
def pattern(*templates: str) -> Pattern:
    """Match after any whitespace. Templates come from definitions, which bounds the cache."""
    return Pattern([text for template in templates if (text := template.strip())], spaced=True)


@cache
def exact(*templates: str) -> Pattern:
    """Match right here."""
    return Pattern([text for template in templates if (text := template.strip())], spaced=False)


def literals(template: str) -> list[str]:
    """The text between the slots."""
    return _SLOT.split(template)[::2]


def fill(template: str, **values: str) -> str:
    return _SLOT.sub(lambda slot: values.get(slot[1], slot[0]), template)


def _either(regexes: list[str]) -> str:
    return "|".join(dict.fromkeys(regexes)) or "(?!)"


def _parts(template: str) -> Iterator[tuple[str | None, str]]:
    """Each slot and character as a regex, with the slot's name."""
    for part in _PART.finditer(template):
        text, slot = part[0], part[1]
        before, after = template[: part.start()], template[part.end() :]
        if text.isspace():
            yield None, _SPACE
            continue
        follows_tag = before.endswith((">", "]")) and text in ("<", "[", *_LOOSE)
        if follows_tag or (before.endswith(_LOOSE) and text in "<[") or before == "{":
            yield None, _SPACE
        if slot == "name":
            yield slot, _name(after[:1])
        elif slot == "noise":  # It never runs past the tag that ends the template.
            yield slot, _SLOTS[slot] % re.escape(after[after.rfind("<") :])
        elif slot:
            yield slot, _SLOTS[slot]
        else:
            yield None, "[\"']" if text == '"' else re.escape(text)


def _name(closer: str) -> str:
    """A name ends at its closer, unless that could be part of it. Enclosed, it may have spaces."""
    if closer in ('"', ">"):
        return r"[\w$@][^\n<>\"']{0,255}"
    return _NAME % re.escape(closer * (not re.match(r"[\w:.-]", closer)))
