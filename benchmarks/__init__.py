"""The benchmarks behind the figures in docs/performance.md. Run them from the repository's root."""
