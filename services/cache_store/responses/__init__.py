"""Stored responses, which share the store's process with pages and nothing else."""
