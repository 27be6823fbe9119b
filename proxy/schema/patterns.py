"""Regular expressions as grammar compilers take them: with no lookaround, and on whole strings."""

import re
from dataclasses import replace
from math import inf

from proxy.schema.regex import TOKEN, Regex, Term, chars, has, parse, walk, write

ANYTHING = r"[\s\S]"
_IRREGULAR = re.compile(r"\(\?.*[=!]|\\[1-9bBkAzZG]|\x00")
_UNICODE_CLASS = re.compile(r"(?<!\\)(?:\\\\)*+\\[pP]")
_OF_ONE_DIALECT = re.compile(r"\(\?[a-z-]+[):]|\[.*\[:[a-z]+:\]|\[\^?\]")
"""A flag, a POSIX class, or brackets with nothing in them."""
_ESCAPED_IN_JSON = re.compile(r'["\n\r\t]|\\["\\nrt]')
_FALSE_RANGE = re.compile(r"(?<!\\)((?:\\\\)*+\\[dswDSW])-")
_MAX_DEPTH = 50
"""Of groups. Rewriting adds a few."""
_MAX_COUNT = 256


def portable(pattern: str) -> str:
    r"""JavaScript takes the hyphen in `[\w-.]` for itself, where others see a bad range."""
    return _FALSE_RANGE.sub(r"\1\\-", pattern)


def obstacle(pattern: str, *, unicode_classes: bool) -> str | None:
    """The piece of `pattern` that a compiler would skip, refuse or get wrong, if there is one."""
    for match in TOKEN.finditer(pattern):
        if _IRREGULAR.fullmatch(match[0]):
            return repr(match[0])
        if not unicode_classes and _UNICODE_CLASS.search(match[0]):
            return "a Unicode class"
    return None


def obstacle_to_rewriting(pattern: str, *, escapes: bool) -> str | None:
    """Likewise for `anchored`. Without `escapes`, a literal that JSON escapes is one too."""
    for match in TOKEN.finditer(pattern):
        token = match[0]
        if _OF_ONE_DIALECT.fullmatch(token) or (not escapes and _ESCAPED_IN_JSON.fullmatch(token)):
            return repr(token)
    if piece := obstacle(pattern, unicode_classes=False):
        return piece
    try:
        parse(pattern, _MAX_DEPTH)
    except ValueError as error:
        return f"a misplaced {str(error)!r}"
    return None


def anchored(pattern: str, filler: str = ANYTHING) -> str:
    """A schema's pattern matches anywhere. Taken whole, `^https://` would allow just one string."""

    def padded(regex: Regex, anchor: str, end: int) -> Regex:
        branches = []
        for terms in map(list, regex):
            edge = terms[end] if terms else Term("")
            if isinstance(edge.part, list) and edge.least and Term(anchor) in walk(edge.part):
                if edge.most == 1:
                    terms[end] = Term(padded(edge.part, anchor, end))
            elif edge != Term(anchor):
                terms.insert(len(terms) if end else 0, Term(filler, 0, None))
            branches.append(terms)
        return branches

    return _whole(padded(padded(parse(pattern), "^", 0), "$", -1))


def _whole(regex: Regex) -> str:
    def bare(regex: Regex) -> Regex:
        return [
            [
                x if isinstance(x.part, str) else replace(x, part=bare(x.part))
                for x in terms
                if x.part not in ("^", "$")
            ]
            for terms in regex
        ]

    return f"^{write(bare(regex if len(regex) == 1 else [[Term(regex)]]))}$"


def lengths(pattern: str) -> tuple[float, float]:
    """The fewest and the most characters that an anchored pattern takes."""
    return _lengths(parse(pattern))


def _lengths(regex: Regex) -> tuple[float, float]:
    def span(term: Term) -> tuple[float, float]:
        if term.part in ("^", "$") or term.most == 0:
            return 0, 0
        least, most = (1.0, 1.0) if isinstance(term.part, str) else _lengths(term.part)
        return term.least and least * term.least, most and most * (term.most or inf)

    spans = [list(map(span, terms)) for terms in regex]
    return min(sum(x[0] for x in y) for y in spans), max(sum(x[1] for x in y) for y in spans)


def within(pattern: str, least: int, most: float) -> str:
    """An anchored pattern with these lengths in it, if all that varies is one atom's count.

    Not a long count, nor one of an atom that takes prose: either costs the compiler seconds.
    """
    [terms] = parse(pattern)
    spans = [_lengths([[term]]) for term in terms]
    varying = [at for at, (low, high) in enumerate(spans) if low != high]
    if len(varying) != 1 or not isinstance(atom := terms[at := varying[0]].part, str):
        return pattern
    fixed = sum(low for low, _ in spans) - spans[at][0]
    low, high = max(spans[at][0], least - fixed), min(spans[at][1], most - fixed)
    high = high if high <= _MAX_COUNT else spans[at][1]
    if low > min(high, _MAX_COUNT) or (has(chars(atom), '"') and (low > 1 or high < inf)):
        return pattern
    terms[at] = Term(atom, int(low), None if high == inf else int(high))
    return write([terms])


def escape(text: str) -> str:
    """Unlike `re.escape`, it leaves alone the characters whose escapes other dialects refuse."""
    return re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text)
