"""The front door over gRPC."""
