"""The fault benchmark. All its servers are real processes on loopback. Linux only."""
