"""The server around an engine. Prefill and decode workers are this, with a role."""
