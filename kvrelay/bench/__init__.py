"""`kvrelay bench`: measures a server as its clients meet it."""
