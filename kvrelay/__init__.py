"""An LLM inference server whose KV cache outlives its workers."""
