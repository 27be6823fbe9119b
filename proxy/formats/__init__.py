"""Model families as data, and the scanner that reads their output."""

from proxy.formats.definition import Envelope, ReasoningFormat, State, ToolFormat, Wrapper
from proxy.formats.formats import Formats
from proxy.formats.opaque import OpaqueFormat, Parser
from proxy.formats.registry import Registry
from proxy.formats.response_template import from_response_template
from proxy.formats.scanner import Scanner
from proxy.formats.syntax import (
    ElementSyntax,
    GemmaSyntax,
    JsonSyntax,
    ParameterSyntax,
    PythonSyntax,
)

__all__ = [
    "ElementSyntax",
    "Envelope",
    "Formats",
    "GemmaSyntax",
    "JsonSyntax",
    "OpaqueFormat",
    "ParameterSyntax",
    "Parser",
    "PythonSyntax",
    "ReasoningFormat",
    "Registry",
    "Scanner",
    "State",
    "ToolFormat",
    "Wrapper",
    "from_response_template",
]
