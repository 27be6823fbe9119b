"""The stages of the chain. Configuration decides which are in it; none asks if it is enabled."""
