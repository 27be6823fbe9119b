"""JSON Schemas: reading them safely, validating against them, and fitting them to a compiler."""
