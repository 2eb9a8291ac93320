"""Speculative decoding: proposing draft tokens for one step to verify together."""
