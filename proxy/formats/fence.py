"""Keeps a malformed call from running on into the next one.

A quote or a bracket that is left open would take in all that follows. But a value may also quote
calls. So where arguments reach the end of one call and the start of another, they are read to their
end on trial, and stop here only if that gives no whole call.
"""

from collections.abc import Callable, Container

from proxy.formats.definition import ToolFormat
from proxy.formats.pattern import exact
from proxy.formats.reader import Reader, Sink, Step
from proxy.formats.syntax.base import load_object

_PIECE = 1024


class Fence:
    """Stands in a `Reader` while the arguments of one call are read."""

    def __init__(
        self,
        reader: Reader,
        form: ToolFormat,
        tools: Container[str],
        read: Callable[[Reader, Sink], Step[None]],
        claimed: list[str],
    ) -> None:
        """`read` reads the arguments. `claimed` gets their text as the reader gives it up."""
        self._reader, self._tools, self._read, self._claimed = reader, tools, read, claimed
        self._seam = exact(form.seam)
        self.search = self._seam.search
        self._start, self._explored, self._before = reader.offset, reader.explored, len(claimed)
        self.held = False
        """The arguments are known to be malformed."""
        self.tried = 0
        """How many characters the trial read."""

    def holds(self) -> Step[bool]:
        found = yield from self._reader.look(self._seam)
        if not found or found.groupdict().get("name", "").strip() not in self._tools:
            return False
        self.held = self.held or not (yield from self._is_sound())
        if not self.held:
            self._reader.fence = None
        return self.held

    def _is_sound(self) -> Step[bool]:
        reader, trial, here = self._reader, Reader(), self._reader.offset
        trial.explored = self._explored - self._start
        parts: list[str] = []
        steps = self._read(trial, parts.append)
        text = "".join(self._claimed[self._before :])
        trial.add(text + reader.since(self._start + len(text)))
        for _ in steps:
            if not (yield from reader.peek()):
                trial.ended, trial.cut = True, reader.cut
            trial.add(reader.step(_PIECE))
        reader.seek(here)
        self.tried = trial.offset
        if trial.cut and trial.ran_out:
            return True  # It may have been quoting, and a quoted call must never be run.
        return load_object("".join(parts)) is not None and not trial.unpaired
