"""Tool search: finding tools, and the text that tells a model of them in mid-conversation."""
