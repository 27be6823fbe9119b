"""A finished tag, rewritten for xgrammar from 0.1.32 to 0.2.0.

0.1.32 has no `optional`, `star` or `repeat`. These versions also leave whitespace unbounded, and
get `multipleOf`, the bounds of a number and some rules for keys wrong. Their EBNF can say it all.
"""

from typing import Any

from proxy.core.request import Json
from proxy.formats.syntax.base import dump
from proxy.grammar import tags
from proxy.grammar.ebnf import Rules, uncounted
from proxy.grammar.values import Values
from proxy.schema.enforcement import MAX_STEPS, Budget

MAX_COUNT = 32
"""0.1.32 can take a second for each token to count 200 characters."""
_REPEATS = ("star", "repeat")
_PLAIN_JSON = tags.json_value({}).keys()


class Legacy:
    def __init__(self) -> None:
        self._budget = Budget(2 * MAX_STEPS)  # A tag may have two runs of calls.
        self.loosened = False
        """A length above `MAX_COUNT` was left out."""

    def piece(self, piece: Json) -> Json:
        """Raises `SchemaError`."""
        match piece["type"]:
            case "sequence" if any(x["type"] in _REPEATS for x in piece["elements"]):
                return self._grammar(piece)  # So that the first of a run shares the others' rules.
            case "sequence" | "or" if len(piece["elements"]) > 1:
                return piece | {"elements": list(map(self.piece, piece["elements"]))}
            case "or":
                own: Json = self._clients(piece)
                return own
            case "optional":
                return tags.either([self.piece(piece["content"]), ""])
            case "star" | "repeat" | "json_schema" | "grammar":
                return self._grammar(piece)
        return self._grammar(piece) if "max_chars" in piece else piece

    def _clients(self, node: Any) -> Any:
        """What a client wrote is in the dialect that it chose, but its schemas were fitted."""
        if isinstance(node, list):
            return list(map(self._clients, node))
        if not isinstance(node, dict):
            return node
        if node.get("type") == "json_schema":
            plain = node.keys() == _PLAIN_JSON and type(node["max_whitespace_cnt"]) is int
            return self._exact(node) if plain else node
        return {key: self._clients(value) for key, value in node.items()}

    def _grammar(self, piece: Json) -> Json:
        exact = self._exact(piece)
        quick = exact | {"grammar": uncounted(exact["grammar"], MAX_COUNT)}
        self.loosened |= quick != exact
        return quick

    def _exact(self, piece: Json) -> Json:
        rules = Rules()
        return rules.piece(self._expression(rules, piece))

    def _expression(self, rules: Rules, piece: Json) -> str:
        inner = [self._expression(rules, x) for x in piece.get("elements") or _content(piece)]
        match piece["type"]:
            case "const_string":
                return dump(piece["value"])
            case "sequence":
                return rules.rule(" ".join(inner))
            case "or":
                return rules.either(inner)
            case "optional":
                return rules.repeat(inner[0], 0, 1)
            case "star" | "repeat":
                most = piece.get("max", -1)
                return rules.repeat(inner[0], piece.get("min", 0), None if most < 0 else most)
            case "regex":
                return rules.pattern(piece["pattern"])
            case "grammar":
                return rules.include(piece["grammar"])
            case "any_text":
                return rules.text(piece["excludes"], "", 0, piece.get("max_chars"))
        return rules.later(dump(piece), lambda: self._json(rules, piece))

    def _json(self, rules: Rules, piece: Json) -> str:
        schema, spaces = piece["json_schema"], piece["max_whitespace_cnt"]
        defs = {f"#/$defs/{name}": body for name, body in schema.get("$defs", {}).items()}
        return Values(rules, defs.__getitem__, self._budget, spaces).value(schema)


def _content(piece: Json) -> list[Json]:
    return [piece["content"]] if "content" in piece else []
