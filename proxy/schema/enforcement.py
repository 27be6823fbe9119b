"""What becomes of a keyword that a backend cannot enforce, and the bound on the work of fitting."""

from collections.abc import Callable
from dataclasses import dataclass, field

from proxy.core.request import Json
from proxy.schema import patterns
from proxy.schema.compilers import XGRAMMAR, Compiler
from proxy.schema.document import SchemaError

MAX_STEPS = 50_000
_MAX_WARNINGS = 8
_MAX_WARNING = 400


@dataclass(slots=True)
class Budget:
    """The work left for one request, and the warnings that it has earned."""

    steps: int = MAX_STEPS
    """Joining branches can multiply a small schema."""
    warnings: dict[str, None] = field(default_factory=dict)

    def warn(self, subject: str, what: str) -> None:
        if len(self.warnings) < _MAX_WARNINGS:
            self.warnings[f"{subject} {what}"[:_MAX_WARNING]] = None

    def spend(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise SchemaError(f"takes the request past {MAX_STEPS} subschemas, once expanded")


class Enforcement:
    def __init__(
        self, backend: Compiler, budget: Budget, strict: bool, warn: Callable[[str], None] | None
    ) -> None:
        """Give `warn` only if strict output will be checked. Its words complete "The schema"."""
        self.backend = backend
        self.budget = budget
        self.strict = strict
        self._warn = warn
        self.checked = strict and warn is not None
        self.lenient = self.checked or not strict
        """The grammar may let through a value that the schema does not."""

    def cannot(self, what: str, path: str) -> None:
        if self.strict:
            raise SchemaError(f"uses {what} at {path}, which {self.backend.name} cannot enforce")

    def defer(self, what: str, path: str) -> None:
        """Leave something to the final check, if there is one."""
        if not self.checked:
            self.cannot(what, path)
        self.note(what, path)

    def note(self, what: str, path: str, enforcer: str = "only the final check") -> None:
        if self.strict and self._warn:
            self._warn(f"uses {what} at {path}, which {enforcer} enforces")

    def drop(self, node: Json, key: str, path: str, where: str = "") -> bool:
        if key not in node:
            return False
        self.cannot(f"`{key}`{where}", path)
        del node[key]
        return True

    def drop_unknown(self, node: Json, keys: tuple[str, ...], path: str) -> None:
        for key in keys:
            if f"{node['type']}.{key}" not in self.backend.keywords:
                self.drop(node, key, path)

    def anchored(self, pattern: str) -> str:
        """Only for xgrammar is a pattern later spelled with JSON's escapes."""
        self.budget.spend(len(pattern) // 50 + sum(map(pattern.count, ".[\\")) // 4)
        filler = patterns.ANYTHING if self.backend is XGRAMMAR else r'[^"\\\n]'
        return patterns.anchored(pattern, filler)
