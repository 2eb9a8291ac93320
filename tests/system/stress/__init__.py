"""Costly and malformed requests beside an ordinary stream: `python -m tests.system.stress`."""
