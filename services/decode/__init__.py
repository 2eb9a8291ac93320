"""The decode worker: pulls what the store has, computes the rest, and generates."""
