"""A model's files: its tokenizer, its vocabulary and its chat template."""

from proxy.model.model import Model, load_model
from proxy.model.tokenizer import Tokenizer

__all__ = ["Model", "Tokenizer", "load_model"]
