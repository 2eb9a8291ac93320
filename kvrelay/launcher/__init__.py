"""`kvrelay up`: runs and supervises all services on one machine."""
