"""Counts the output that departs from its format. docs/models.md explains each recovery."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from proxy.telemetry.metrics import PARSE_FAILURES, PARSE_RECOVERIES

Recovery: TypeAlias = Literal[
    "other_spelling",
    "other_syntax",
    "other_key",
    "extra_key",
    "extra_brace",
    "wrong_separator",
    "missing_opener",
    "missing_closer",
    "missing_name",
    "missing_arguments",
    "arguments_first",
    "arguments_in_string",
    "wrapped_arguments",
    "wrong_type",
    "control_character",
    "unclosed_value",
    "unclosed_thought",
    "repeated_opener",
    "garbled_header",
]


@dataclass(slots=True)
class Drift:
    noted: set[Recovery] = field(default_factory=set)
    """What the calls that are being read have needed. It counts only if they prove to be calls."""
    excused: bool = False
    """The output is read for nobody, or the model was stopped, which is no fault of its own."""

    def note(self, recovery: Recovery, needed: object = True) -> None:
        if needed:
            self.noted.add(recovery)

    def count(self, format: str, *recoveries: Recovery) -> None:
        for recovery in () if self.excused else recoveries:
            PARSE_RECOVERIES.labels(format, recovery).inc()

    def count_failure(self, format: str) -> None:
        if not self.excused:
            PARSE_FAILURES.labels(format).inc()
