"""Pulling pages from other stores' arenas, and serving them this one's. docs/peers.md describes it."""
