"""Any `/v1/chat/completions` upstream as a worker. It renders and parses; we need no tokenizer."""
