"""The prefill worker: computes a prompt's pages and writes them to the store."""
