"""`kvrelay generate`."""
