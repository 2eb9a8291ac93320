"""Admin calls: status, flushing, warming, pinning and profiles."""
