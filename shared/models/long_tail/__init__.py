"""Decoders that have no family here. transformers' own class runs them, and calls kvrelay's paged attention."""
