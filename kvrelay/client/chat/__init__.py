"""`kvrelay chat`."""
