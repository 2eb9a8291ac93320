"""The kernels of `--deterministic`: a token's results are the same bits whatever else is in its step."""
