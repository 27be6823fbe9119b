"""The vocabulary that every layer shares: requests, events, streams and errors."""
