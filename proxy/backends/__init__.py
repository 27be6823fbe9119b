"""The bottom of the chain: a request becomes a round on a worker, and its output events."""
