"""The protocols that clients speak. Each turns its messages into jobs, and deltas back into messages."""
