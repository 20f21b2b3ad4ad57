"""Generation on the training weights, with a paged KV cache and continuous batching."""
