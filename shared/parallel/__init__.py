"""Tensor parallelism. Rank 0 is the worker's own process, and the followers repeat its steps and copies."""
