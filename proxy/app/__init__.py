"""What stands behind the APIs: the gateway, its models, their chains, and plugin loading."""
