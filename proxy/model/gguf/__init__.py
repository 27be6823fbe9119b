"""A GGUF file in the place of a model's folder."""
