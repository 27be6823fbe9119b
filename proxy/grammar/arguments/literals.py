"""Arguments as Python's literals, or Gemma's."""

from typing import Any

from proxy.core.request import Json
from proxy.formats.syntax import GemmaSyntax, PythonSyntax
from proxy.formats.syntax.base import dump
from proxy.grammar.ebnf import Rules
from proxy.grammar.parts import branches, raw_pattern
from proxy.grammar.values import Keys, Values
from proxy.schema.fit import Fitted
from proxy.schema.spelling import spelled

_APOSTROPHES = r"""'[^'\\\n]*(\\['"\\nrt][^'\\\n]*)*'"""


def literals(syntax: PythonSyntax | GemmaSyntax, schema: Fitted) -> Json:
    rules = Rules()
    if isinstance(syntax, GemmaSyntax):
        return rules.piece(_Gemma(rules, schema, syntax).value(schema.root))
    python = _Python(rules, schema)
    if not syntax.keywords:
        return rules.piece(python.value(schema.root))
    calls: list[str] = []
    for node in branches(schema, schema.root):
        calls += [dump(syntax.write(x)) for x in node.get("enum", ())] or [python.call(node)]
    return rules.piece(rules.either(calls))


class _Python(Values):
    comma = ", "
    keys = Keys(": ", ("'", '"'), r"""[^'"\\\n]""")

    def __init__(self, rules: Rules, schema: Fitted) -> None:
        super().__init__(rules, schema.definition, schema.budget)
        self._lenient = schema.lenient

    def call(self, node: Json) -> str:
        return self._bracketed("(", self._members(node, Keys("=", ("",), r"[\w$@.-]")), ")")

    def _constant(self, value: Any) -> list[str]:
        return [repr(value), dump(value)]

    def _string(self, node: Json) -> str:
        """Between double quotes, Python's escapes are JSON's."""
        as_json = spelled(node, self._lenient)
        assert isinstance(as_json, dict)
        options = list(map(super()._string, as_json.get("anyOf", [as_json])))
        if node.keys() == {"type"}:
            options.append(self._rules.pattern(_APOSTROPHES))
        return self._rules.either(options)


class _Gemma(Values):
    keys = Keys(":", ("",), r"[\w$@.-]")

    def __init__(self, rules: Rules, schema: Fitted, syntax: GemmaSyntax) -> None:
        super().__init__(rules, schema.definition, schema.budget)
        self._syntax = syntax

    def _constant(self, value: Any) -> list[str]:
        return [self._syntax.write(value)]

    def _string(self, node: Json) -> str:
        rules, quote = self._rules, self._syntax.quote
        if "pattern" in node:
            rest = f"{rules.pattern(raw_pattern(node['pattern'], quote))} {dump(quote)}"
        else:
            rest = rules.text([quote], quote, node.get("minLength", 0), node.get("maxLength"))
        return rules.rule(f"{dump(quote)} {rest}")

    def _orders(self, names: list[str]) -> list[list[str]]:
        """Gemma's template sorts keys. A model held to another order would have to skip some."""
        return [names, sorted(names, key=str.lower)]
