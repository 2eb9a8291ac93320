"""From hidden states and logits to tokens, logprobs and embeddings."""
