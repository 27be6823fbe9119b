"""Structural tags: from what a request asks of its reply to the grammar that a worker enforces."""
