"""Formats from the `response_template` that a model ships in its tokenizer's configuration."""

from proxy.core.errors import ConfigError
from proxy.formats.formats import Formats


def from_response_template(template: object) -> Formats:
    raise ConfigError("the model's response_template cannot be read yet")
