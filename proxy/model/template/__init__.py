"""A chat template, probed once and then made to render any conversation."""
