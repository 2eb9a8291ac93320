"""KV pages: their names, their format, and the tiers that hold them."""
