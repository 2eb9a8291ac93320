"""`kvrelay status`."""
