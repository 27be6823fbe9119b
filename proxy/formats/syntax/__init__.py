"""The ways that models write arguments. Each reads to JSON as the text arrives, and writes back."""

from proxy.formats.syntax.base import Bounds, Syntax
from proxy.formats.syntax.elements import ElementSyntax
from proxy.formats.syntax.json import JsonSyntax
from proxy.formats.syntax.literals import GemmaSyntax, PythonSyntax
from proxy.formats.syntax.parameters import ParameterSyntax

__all__ = [
    "Bounds",
    "ElementSyntax",
    "GemmaSyntax",
    "JsonSyntax",
    "ParameterSyntax",
    "PythonSyntax",
    "Syntax",
]
