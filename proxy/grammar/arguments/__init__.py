"""A tool's arguments in a format's syntax, as a piece of a tag.

The piece is built from the format's own literals, not with one of xgrammar's styles. So it serves
declared formats and older workers, and its framing is exactly what the scanner strips.
"""

from proxy.formats import ElementSyntax, GemmaSyntax, ParameterSyntax, PythonSyntax, ToolFormat
from proxy.formats.syntax import JsonSyntax
from proxy.grammar import tags
from proxy.grammar.arguments.elements import Elements
from proxy.grammar.arguments.literals import literals
from proxy.grammar.arguments.parameters import parameters
from proxy.grammar.parts import roots
from proxy.schema.fit import Fitted


def expressible(tool: ToolFormat) -> bool:
    """A plugin may bring a syntax of its own."""
    known = JsonSyntax | ParameterSyntax | PythonSyntax | GemmaSyntax | ElementSyntax
    return isinstance(tool.syntax, known)


def arguments(tool: ToolFormat, schema: Fitted) -> tags.Piece:
    match tool.syntax:
        case ParameterSyntax() as syntax:
            return tags.either(parameters(syntax, schema, node) for node in roots(schema))
        case PythonSyntax() | GemmaSyntax() as syntax:
            return literals(syntax, schema)
        case ElementSyntax() as syntax:
            elements, closer = Elements(syntax, schema), (tool.tail + tool.block[1]) or tool.closing
            return tags.either(elements.members(node, closer) for node in roots(schema))
    return tags.json_value(schema.document())
