"""The page store: a shared-memory arena in front of files or Redis."""
