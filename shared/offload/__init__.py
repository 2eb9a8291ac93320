"""Moves KV pages between a worker's pool and the store, and decides which pages move and when."""
