"""Traces, metrics and logs. Nothing here runs for each token."""
