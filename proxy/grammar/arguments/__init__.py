"""A tool's arguments in a format's syntax, as a piece of a tag.

The piece is built from the format's own literals, not with one of xgrammar's styles. So it serves
declared formats and older workers, and its framing is exactly what the scanner strips.
"""

from proxy.formats import ElementSyntax, GemmaSyntax, ParameterSyntax, PythonSyntax, ToolFormat
from proxy.formats.syntax import JsonSyntax
from proxy.grammar import tags
from proxy.grammar.arguments.elements import Elements
from proxy.grammar.arguments.literals import Literals
from proxy.grammar.arguments.parameters import parameters
from proxy.grammar.arguments.parts import roots
from proxy.schema.fit import Fitted


def expressible(tool: ToolFormat) -> bool:
    """A plugin may bring a syntax of its own."""
    known = JsonSyntax | ParameterSyntax | PythonSyntax | GemmaSyntax | ElementSyntax
    return isinstance(tool.syntax, known)


def arguments(tool: ToolFormat, schema: Fitted) -> tags.Piece:
    match tool.syntax:
        case ParameterSyntax() as syntax:
            return tags.either(parameters(syntax, schema, node) for node in roots(schema))
        case PythonSyntax() as syntax:
            return tags.either(map(Literals(syntax, schema, sort=False).arguments, roots(schema)))
        case GemmaSyntax() as syntax:
            # Gemma's template sorts keys. A model held to another order would have to skip some.
            declared, ordered = (
                tags.either(map(Literals(syntax, schema, sort).arguments, roots(schema)))
                for sort in (False, True)
            )
            return declared if declared == ordered else tags.either([declared, ordered])
        case ElementSyntax() as syntax:
            elements, closer = Elements(syntax, schema), (tool.tail + tool.block[1]) or tool.closing
            return tags.either(elements.members(node, closer) for node in roots(schema))
    return tags.json_value(schema.document())
