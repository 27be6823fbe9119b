"""`proxy.toml` as typed settings: one module for each table, and the loader."""
