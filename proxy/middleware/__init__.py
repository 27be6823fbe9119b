"""The five built-in middleware. They use only the contract that a plugin has."""
