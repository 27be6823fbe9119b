"""From a conversation to token ids: the chat template, the tokenizer and the token cache."""

from proxy.prompt.ids import TokenIds
from proxy.prompt.model import Model, load_model
from proxy.prompt.stage import PromptStage
from proxy.prompt.tokenizer import Detokenizer, Tokenizer

__all__ = ["Detokenizer", "Model", "PromptStage", "TokenIds", "Tokenizer", "load_model"]
