"""How a worker reaches the cache store: the connection, the shared arena, and gRPC frames."""
