"""A tool parser in a package of its own. It reads calls that take one line each:

    <|run|>get_tide#7 port=Cork note="high water"

Install the package beside the proxy and set `tool_format = "lines"`. A compiled parser plugs in the
same way: `feed` and `finish` call into it, and wrap what it returns.
"""

import json
import shlex
from collections.abc import Iterator, Sequence

from proxy.core.events import CallDelta, CallStart, TextDelta
from proxy.core.request import Tool
from proxy.formats import OpaqueFormat

MARKER = "<|run|>"


class LineParser:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._line = ""
        """The start of a line that is, or may become, a call."""
        self._in_text = False

    def feed(self, text: str) -> Iterator[TextDelta | CallStart | CallDelta]:
        for part in text.splitlines(keepends=True):
            self._line += part
            self._in_text |= not MARKER.startswith(self._line[: len(MARKER)])
            if self._in_text or part.endswith("\n"):
                yield from self.finish()
            self._in_text &= not part.endswith("\n")

    def finish(self) -> Iterator[TextDelta | CallStart | CallDelta]:
        line, self._line = self._line, ""
        if self._in_text or not line.startswith(MARKER):
            yield TextDelta(line)
            return
        # This raises on a malformed line, which the proxy then passes on as content.
        head, *pairs = shlex.split(line.removeprefix(MARKER))
        arguments = dict(pair.split("=", 1) for pair in pairs)
        name, _, written_id = head.partition("#")
        yield CallStart(written_id, name)
        yield CallDelta(json.dumps(arguments))


FORMAT = OpaqueFormat(name="lines", parser=LineParser, markers=(MARKER,), used_by="an example")
